"""Run a real gateway through faults, back-ups or a soak, and check what it kept."""

import argparse
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import uvloop

from tools.bench.running import mock_model
from tools.bench.script import WrongAnswerError
from tools.bench.trial import Bench, Trial
from tools.endurance.backups import backups
from tools.endurance.faults import full_disk, kills
from tools.endurance.outage import outage
from tools.endurance.soak import soak


def main() -> None:
    parser = argparse.ArgumentParser("python -m tools.endurance", description=__doc__)
    parser.add_argument("--scratch", default="/var/tmp", metavar="DIR")
    runs = parser.add_subparsers(required=True)

    def add(run):
        options = runs.add_parser(run.__name__.replace("_", "-"), help=run.__doc__)
        options.set_defaults(run=run)
        return options.add_argument

    add(kills)("--cycles", type=int, default=200)
    add(full_disk)("--megabytes", type=int, default=16)
    option = add(outage)
    option("--minutes", type=float, default=10)
    option("--sessions", type=int, default=1000)
    option = add(backups)
    option("--count", type=int, default=50)
    option("--batch", type=int, default=10, help="how many are taken of one state directory")
    option = add(soak)
    option("--minutes", type=float, default=20)
    option("--sessions", type=int, default=10_000)
    option("--descriptors", type=int, help="the gateway's ulimit -n")
    options = vars(parser.parse_args())

    with TemporaryDirectory(prefix="endurance-", dir=options.pop("scratch")) as name:
        scratch = Path(name).resolve()
        (folder := scratch / "trial").mkdir()
        with mock_model(scratch) as urls:
            bench = Bench(scratch, scratch, *urls, 0, False)
            trial = Trial(bench, "turnkeeper", folder, app="one_tool")

            async def run() -> None:
                try:
                    await options.pop("run")(trial, **options)
                finally:
                    trial.kill()

            try:
                uvloop.run(run())
            except WrongAnswerError as error:
                sys.exit(f"FAILED: {error}\n{trial.log_tail()}")


main()
