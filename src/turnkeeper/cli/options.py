"""Options that several commands share."""

import click


def _inherit(ctx: click.Context, option: click.Parameter, value: str | None) -> str | None:
    """The value given nearest to the subcommand, at whichever level it was written."""
    if value is not None:
        if not value.strip():  # An unset shell variable must not select the default directory.
            raise click.BadParameter("it is empty.")
        ctx.meta["turnkeeper.state_dir"] = value
    return ctx.meta.get("turnkeeper.state_dir")


state_dir_option = click.option(
    "--state-dir",
    metavar="DIR",
    callback=_inherit,
    help="Where sessions and settings are. Default: $OPENCLAW_STATE_DIR, else ~/.turnkeeper.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
