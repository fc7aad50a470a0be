"""`turnkeeper chaos`"""

import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

import click
import trio

from turnkeeper.cli.exits import FAILED
from turnkeeper.cli.terminal import say
from turnkeeper.storage.opening import require_postgres
from turnkeeper.testing.chaos.checker.verdict import Promise, Violation
from turnkeeper.testing.chaos.handovers import run_handover_seed
from turnkeeper.testing.chaos.locks import Plan, contend_for_locks
from turnkeeper.testing.chaos.pool import run_all
from turnkeeper.testing.chaos.seeds import run_seed
from turnkeeper.testing.chaos.steps import SCENARIOS, cases_of, run_case
from turnkeeper.testing.chaos.timers import run_timers_seed
from turnkeeper.testing.chaos.trial import Report

F = TypeVar("F", bound=Callable[..., None])

DEFAULT_SEEDS = 100
_SHOWN_VIOLATIONS = 5
_POSITIVE, _COUNT = click.IntRange(min=1), click.IntRange(min=0)

_jobs_option = click.option(
    "--jobs", type=_POSITIVE, metavar="N", help="Processes to use. Default: one for each core."
)


def _seed_options(function: F) -> F:
    options = (
        click.option(
            "--seeds", type=_POSITIVE, metavar="N", help="How many. Default: 100, or 1 with --seed."
        ),
        click.option("--seed", type=_COUNT, metavar="S", help="The first seed. Default: 0."),
        click.option("--trace", is_flag=True, help="Print all that happens in one seed."),
        _jobs_option,
    )
    for option in reversed(options):
        function = option(function)
    return function


@click.group("chaos", invoke_without_command=True)
@_seed_options
@click.pass_context
def command(
    ctx: click.Context, seeds: int | None, seed: int | None, trace: bool, jobs: int | None
) -> None:
    """Crash a simulated runtime and check that nothing is lost. Exits with 1 at a violation.

    It reads no state directory, calls no provider, and writes no real file.
    """
    if ctx.invoked_subcommand:
        if trace or (seeds, seed, jobs) != (None, None, None):
            raise click.UsageError(f"Put the options of {ctx.invoked_subcommand} after its name.")
        return
    _run_seeds("chaos", run_seed, seeds, seed, trace, jobs)


@command.command()
@_seed_options
def cluster(seeds: int | None, seed: int | None, trace: bool, jobs: int | None) -> None:
    """Kill, freeze and cut off two runtimes that share a simulated database.

    It needs the postgres extra, and no server.
    """
    require_postgres()
    from turnkeeper.testing.chaos.cluster import run_cluster_seed

    _run_seeds("chaos cluster", run_cluster_seed, seeds, seed, trace, jobs)


@command.command()
@_seed_options
def timers(seeds: int | None, seed: int | None, trace: bool, jobs: int | None) -> None:
    """Crash a runtime whose jobs and heartbeats write to a chat, through a model's outage."""
    _run_seeds("chaos timers", run_timers_seed, seeds, seed, trace, jobs)


@command.command()
@_seed_options
@click.option(
    "--nodes",
    type=click.IntRange(1, 3),
    default=1,
    help="More than one share a simulated database.",
)
def handovers(
    seeds: int | None, seed: int | None, trace: bool, jobs: int | None, nodes: int
) -> None:
    """Crash runtimes whose chats have sub-agents, and colleagues who take over."""
    if nodes > 1:
        require_postgres()
    run = partial(run_handover_seed, nodes=nodes)
    _run_seeds(f"chaos handovers --nodes {nodes}", run, seeds, seed, trace, jobs)


@command.command()
@click.argument("scenarios", nargs=-1, type=click.Choice(list(SCENARIOS)), metavar="[SCENARIO]...")
@_jobs_option
def steps(scenarios: Sequence[str], jobs: int | None) -> None:
    """Crash, fail or cancel at every disk operation.

    The scenarios are tool, rotation, compact, reset, fork, rewrite and clean-up, and the queue
    modes followup, collect, steer and interrupt. Default: all.
    """
    cases = [case for scenario in scenarios or SCENARIOS for case in cases_of(scenario)]
    if _tally(run_all(run_case, cases, jobs), len(cases), "cases"):
        sys.exit(FAILED)


@command.command(context_settings={"show_default": True})
@click.option("--processes", type=click.IntRange(2, 256), default=4, help="Writers at a time.")
@click.option("--transcripts", type=_POSITIVE, default=1, help="Files that they are spread over.")
@click.option("--appends", type=_POSITIVE, default=400, help="The least that they make in all.")
@click.option("--kills", type=_COUNT, default=3, help="Holders to kill.")
@click.option("--freezes", type=_COUNT, default=3, help="Holders to freeze past staleMs.")
def locks(processes: int, transcripts: int, appends: int, kills: int, freezes: int) -> None:
    """Have real processes contend for transcripts.

    It works in a temporary directory, beside a live runtime, and signals only its own children.
    """
    if processes < 2 * transcripts:
        raise click.UsageError("Each transcript needs at least two processes.")
    plan, started = Plan(processes, transcripts, appends, kills, freezes), time.monotonic()
    with _progress(appends, "appends") as advance:
        report = trio.run(contend_for_locks, plan, advance)
    counts = {
        "appends acknowledged": report.appends,
        "turns of the runtime": report.turns,
        "holders killed": len(report.dead_holder_waits),
        "holders frozen": report.freezes,
        "locks taken from frozen holders": report.stale_takeovers,
        "holders that outstayed maxHoldMs": report.outstays,
        "appends that had to take their lock again": report.retaken,
    }
    _table(f"{processes} processes, {time.monotonic() - started:.1f} s", counts)
    say(f"Wait for the lock: {_spread(report.waits)}")
    say(f"Time to take a dead holder's lock: {_spread(report.dead_holder_waits)}")
    _show(report.verdict.violations)
    say(f"Violations: {len(report.verdict.violations):,}")
    if report.verdict.violations:
        sys.exit(FAILED)


def _run_seeds(
    name: str,
    run: Callable[[int], Report],
    seeds: int | None,
    seed: int | None,
    trace: bool,
    jobs: int | None,
) -> None:
    count = seeds or (DEFAULT_SEEDS if seed is None else 1)
    chosen = range(seed or 0, (seed or 0) + count)
    if trace and count > 1:
        raise click.UsageError("--trace takes one seed: add --seed S.")
    reports = map(run, chosen) if trace else run_all(run, chosen, jobs)
    if failed := _tally(reports, count, "seeds"):
        say(f"To see what happened, run: turnkeeper {name} --{failed[0]} --trace")
        sys.exit(FAILED)


def _tally(reports: Iterable[Report], count: int, unit: str) -> list[str]:
    """Print failures as they come, and then the counts. Returns the names of those that failed."""
    faults, checks, started = Counter[str](), Counter[Promise](), time.monotonic()
    failed = []
    with _progress(count, unit) as advance:
        for report in reports:
            for tick, line in enumerate(report.trace, 1):
                say(f"{tick:5} {line}")
            faults += report.faults
            checks += report.checks
            if report.violations:
                failed.append(report.name)
                say(f"FAILED: {report.name}")
                _show(report.violations)
            advance()
    _table("Faults injected", dict(faults.most_common()))
    _table("Promises checked", {promise.wording: checks[promise] for promise in Promise})
    outcome = f"{len(failed):,} failed" if failed else "no violation"
    unit = unit if count > 1 else unit.removesuffix("s")
    say(f"{count:,} {unit} in {time.monotonic() - started:.1f} s: {outcome}.")
    return failed


@contextmanager
def _progress(length: int, label: str) -> Iterator[Callable[[], None]]:
    """A bar on a terminal, and elsewhere a line for each tenth of a long run."""
    done, on_terminal = 0, sys.stderr.isatty()
    with click.progressbar(
        length=length,
        label=label,
        file=sys.stderr,
        show_pos=True,
        hidden=not on_terminal or length == 1,
    ) as bar:

        def advance() -> None:
            nonlocal done
            if (done := done + 1) <= length:
                bar.update(1)
                if not on_terminal and length >= DEFAULT_SEEDS and done % (length // 10) == 0:
                    click.echo(f"{done:,} of {length:,} {label}", err=True)

        yield advance


def _show(violations: Sequence[Violation]) -> None:
    for violation in violations[:_SHOWN_VIOLATIONS]:
        say(f"  {violation}")
    if len(violations) > _SHOWN_VIOLATIONS:
        say(f"  and {len(violations) - _SHOWN_VIOLATIONS:,} more")


def _table(title: str, counts: Mapping[str, int]) -> None:
    say(title)
    for name, count in counts.items():
        say(f"{count:12,}  {name}")


def _spread(seconds: Sequence[float]) -> str:
    if not (ms := sorted(each * 1000 for each in seconds)):
        return "not measured"
    median, rare = ms[len(ms) // 2], ms[len(ms) * 99 // 100]
    return f"median {median:.0f} ms, 99% {rare:.0f} ms, longest {ms[-1]:.0f} ms"
