"""Run Turnkeeper and its peers side by side, on a mock model, with no network. Linux only.

uv run --group bench python -m tools.bench --openclaw DIR

The peer libraries are installed in dist/peers when one is first needed.
"""

import argparse
import json
import os
import platform
import re
import resource
import shutil
import signal
import socket
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec

from tools.bench import peers, realistic
from tools.bench.report import OPENCLAWS, Results, markdown
from tools.bench.running import mock_model, run
from tools.bench.trial import ROOT, Bench, openclaw_package
from tools.bench.workloads import TARGETS, WORKLOADS

_INSIDE = "TURNKEEPER_BENCH_ISOLATED"
_NEEDS = ("unshare", "ip")


def _parser() -> argparse.ArgumentParser:
    listing = "\n".join(f"  {name:11} {work.__doc__}" for name, (work, _) in WORKLOADS.items())
    parser = argparse.ArgumentParser(
        "python -m tools.bench",
        description=__doc__,
        epilog=f"workloads:\n{listing}\n\ntargets:\n  {' '.join(TARGETS)}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("-w", "--workloads", nargs="+", choices=WORKLOADS, metavar="NAME", help="default: all")
    add("-t", "--targets", nargs="+", choices=TARGETS, metavar="NAME", help="default: all")
    add("--openclaw", type=Path, metavar="DIR", help="a folder that tools/openclaw.sh filled")
    add("--repeats", type=int, help="default: 3")
    add("--seconds", type=float, help="how long a load lasts; default: 5")
    add("--sessions", type=int, default=realistic.SESSIONS, help="in `realistic`; default: 64")
    add("--quick", action="store_true", help="tiny sizes, once: a check, not a measurement")
    add("--scratch", default="/var/tmp", metavar="DIR", help="on a real disk; default: /var/tmp")
    add("--out", type=Path, default=ROOT / "dist/bench", metavar="DIR", help="default: dist/bench")
    return parser


def _isolate() -> None:
    """Start again with loopback as the only network, and none of the caller's environment."""
    if _INSIDE not in os.environ:
        unshare, ip = (shutil.which(name, path="/usr/sbin:/sbin:/usr/bin:/bin") for name in _NEEDS)
        if not (unshare and ip):
            sys.exit("The benchmark needs Linux, with unshare and ip.")
        user = ["--map-root-user"] if os.getuid() else []
        shell = ["/bin/sh", "-c", f'{ip} link set lo up && exec "$@"', "sh"]
        again = [sys.executable, "-m", "tools.bench", *sys.argv[1:]]
        environ = {_INSIDE: "1", "PATH": os.defpath, "LANG": "C.UTF-8", "PYTHONPATH": str(ROOT)}
        os.execve(unshare, [unshare, "--net", *user, *shell, *again], environ)
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("Refusing to run: loopback is not the only network interface.")
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _installed(openclaw: Path | None) -> dict[str, str]:
    """The title of each target that can run."""
    titles = {
        "turnkeeper": "Turnkeeper",
        "turnkeeper-http": "Turnkeeper over HTTP",
        "turnkeeper-trio": "Turnkeeper in trio",
        "turnkeeper-asyncio": "Turnkeeper in asyncio",
        "turnkeeper-threads": "Turnkeeper in threads",
    }
    for target in OPENCLAWS:
        if openclaw and (manifest := openclaw_package(openclaw, target) / "package.json").exists():
            titles[target] = f"OpenClaw {json.loads(manifest.read_bytes())['version']}"
    return titles | peers.titles()


def _machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores = f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}"
    return f"{cores}, Python {platform.python_version()}, load {os.getloadavg()[0]:.1f} at start"


def main() -> None:
    parser = _parser()
    args = parser.parse_args()
    titles = _installed(args.openclaw)
    if missing := set(args.targets or ()) - set(titles):
        parser.error(f"{', '.join(sorted(missing))}: not in the folder that --openclaw names")
    if args.openclaw and titles.keys().isdisjoint(OPENCLAWS):
        parser.error(f"{args.openclaw} holds no OpenClaw; run tools/openclaw.sh on it")
    amounts = (args.repeats, args.seconds, args.sessions)
    if any(amount is not None and amount <= 0 for amount in amounts):
        parser.error("--repeats, --seconds and --sessions must be above 0")
    workloads = args.workloads or list(WORKLOADS)
    wanted = {target for name in workloads for target in WORKLOADS[name][1]}
    titles = {t: title for t, title in titles.items() if t in wanted & set(args.targets or wanted)}
    if titles.keys() & peers.PEER_LIBRARIES:
        peers.install()
    _isolate()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Leave no process or file behind.
    command = " ".join([parser.prog, *("DIR" if "/" in word else word for word in sys.argv[1:])])
    results = Results(command, _machine(), titles)
    repeats, seconds = (1, 0.5) if args.quick else (3, 5)
    args.out.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix="bench-", dir=args.scratch) as folder:
        scratch = Path(folder).resolve()
        os.environ["HOME"] = folder
        with mock_model(scratch) as urls:
            openclaw = (args.openclaw or scratch).resolve()
            bench = Bench(
                scratch, openclaw, *urls, args.seconds or seconds, args.quick, args.sessions
            )
            for _ in run(bench, workloads, args.repeats or repeats, results):
                encoded = msgspec.json.format(msgspec.json.encode(results))
                (args.out / "results.json").write_bytes(encoded)
                (args.out / "results.md").write_text(markdown(results))
        if any(figure.lead() for figure in results.figures):
            from tools.bench.chart import draw

            draw(results, chart := args.out / "performance.svg")
            if args.openclaw and not (args.quick or args.workloads or results.failures):
                shutil.copy(chart, ROOT / "docs")  # Only a whole run replaces the published chart.
    print(markdown(results))
    sys.exit(bool(results.failures))


if __name__ == "__main__":
    main()
