"""Put three gateways on PostgreSQL through faults, and check them: python tools/cluster_chaos.py

Each round kills a gateway, freezes one past its lease, cuts one off from the database, breaks the
direct connections, restarts the pooler, crashes the database and restarts every gateway, in an
order that the seed picks. All of it is on loopback, with a server and a PgBouncer of its own from
tools/postgres.sh. Exits with 1 if a promise was broken.
"""

import argparse
import random
import sys
from functools import partial
from pathlib import Path

import trio

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.cluster.trial import FAULTS, ROUTES, run_trial


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--sessions", type=int, default=64)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument(
        "--route",
        choices=ROUTES,
        help="how all gateways reach the database (default: each in another way)",
    )
    options = parser.parse_args()
    chance = random.Random(options.seed)
    faults = [fault for _ in range(options.rounds) for fault in chance.sample(FAULTS, len(FAULTS))]
    routes = [options.route] * 3 if options.route else ROUTES
    run = partial(run_trial, sessions=options.sessions, calm_seconds=3, seed=options.seed)
    trial = trio.run(run, faults, routes)
    asked = [text for _, text in trial.model.calls if text != "tick"]
    counts = {
        "messages acknowledged": len(trial.clients.sent),
        "model calls repeated": len(asked) - len(set(asked)),
        "cron runs": len(trial.tables["cron"]),
        **trial.clients.counts,
        **{f"checks of {p.wording}": count for p, count in sorted(trial.verdict.checks.items())},
    }
    for what, count in counts.items():
        print(f"{what:56} {count:8,}")
    for what, seconds in sorted(trial.seconds.items()):
        print(f"{what:56} {min(seconds):8.1f} to {max(seconds):.1f} s")
    for violation in trial.verdict.violations[:50]:
        print(f"BROKEN {violation}")
    print(f"{len(trial.verdict.violations)} violation(s)")
    sys.exit(bool(trial.verdict.violations))


if __name__ == "__main__":
    main()
