"""`turnkeeper gateway call`."""

import click

from turnkeeper.cli.options import Target, json_option, target_options
from turnkeeper.cli.terminal import print_json

FINAL_SECONDS = 600


@click.command("call")
@click.argument("method")
@click.option("--params", metavar="JSON", default="{}", help="Its params, as one object.")
@click.option("--expect-final", is_flag=True, help="Wait for the second answer, as of `agent`.")
@json_option
@target_options
def command(method: str, params: str, expect_final: bool, as_json: bool, target: Target) -> None:
    """Call any method of a running gateway. The answer is always printed as JSON."""
    # `turnkeeper gateway` loads this module too, and its start should not wait for these.
    import msgspec

    from turnkeeper.cli.calling import reach_or_fail, seconds_of
    from turnkeeper.cli.running import in_trio

    try:
        decoded = msgspec.json.decode(params.encode(errors="replace"), type=dict[str, object])
    except (msgspec.DecodeError, RecursionError) as error:
        raise click.BadParameter(f"{error}.", param_hint="--params") from None
    seconds = seconds_of(target, FINAL_SECONDS) if expect_final else seconds_of(target)

    @in_trio
    async def ask() -> None:
        async with reach_or_fail(target) as client:
            print_json(
                await client.request(
                    method, decoded, timeout_seconds=seconds, expect_final=expect_final
                )
            )

    ask()
