"""`turnkeeper migrate`"""

import click
import msgspec
from msgspec.structs import replace

from turnkeeper.cli.options import json_option, state_dir_option
from turnkeeper.cli.progress import progress_bars
from turnkeeper.cli.settings import load_settings
from turnkeeper.cli.tables import counted
from turnkeeper.cli.terminal import one_line, print_json, say
from turnkeeper.storage.opening import require_postgres

_NAMES_SHOWN = 10


@click.command("migrate")
@click.option("--to", "to_url", metavar="URL", help="Copy the state directory to this database.")
@click.option("--from", "from_url", metavar="URL", help="Copy this database to the directory.")
@click.option("--schema", metavar="NAME", help="Of the tables. Default: storage.schema.")
@state_dir_option
@json_option
def command(
    to_url: str | None,
    from_url: str | None,
    schema: str | None,
    state_dir: str | None,
    as_json: bool,
) -> None:
    """Copy all sessions between the state directory and PostgreSQL, and verify the copy.

    Stop the gateways of both first. The source stays as it is, and the target must be empty.
    If this is interrupted, run it again.
    """
    if not (url := to_url or from_url) or (to_url and from_url):
        raise click.UsageError("Give one of --to URL and --from URL.")
    require_postgres()
    from turnkeeper.admin.migration.command import migrate_state

    config = load_settings(state_dir)
    storage = replace(config.storage, schema=schema or config.storage.schema)
    with progress_bars() as show:
        done = migrate_state(
            replace(config, storage=storage), url, to_database=bool(to_url), on_progress=show
        )
    if as_json:
        print_json(msgspec.to_builtins(done))
        return
    what = (
        f"{counted(done.sessions, 'session')}, {counted(done.transcripts, 'transcript')}, "
        f"{counted(done.notes, 'note')} and {counted(sum(done.tables.values()), 'other record')}"
    )
    if done.already_there:
        say(f"{done.target} already has the same {what}.")
    else:
        say(f"Copied and verified {what} into {done.target}.")
    if names := done.left_behind:
        say(f"Not copied, as they are not transcripts: {counted(len(names), 'file')}.")
        for name in names[:_NAMES_SHOWN]:
            say(f"  {one_line(name)}")
    if to_url and storage.schema != config.storage.schema:
        say(f"Gateways find these tables only if storage.schema is {one_line(schema or '')}.")
    if to_url and not config.storage.url:
        say("To use it, start each gateway with --database, or set storage.url in turnkeeper.json.")
    elif from_url and config.storage.url:
        say("To use the files, take storage.url out of turnkeeper.json.")
