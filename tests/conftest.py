import gc
import inspect
import os
from pathlib import Path
from unittest.mock import patch

import pytest
import trio.testing

from turnkeeper.disk import Disk
from turnkeeper.testing.simulation import _in_line

SHARED = Path(__file__).parents[2] / "shared"
STORAGE_TESTS = Path(__file__).parent / "storage"

# Tests start many processes, each of which would otherwise compile all that it imports.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


def _run_on_mock_time(test, *, clock, **options):
    """Work for a thread is done in line. `tests.world.in_a_thread` gets a real one."""
    clock = clock or trio.testing.MockClock(autojump_threshold=0)
    with patch("trio.to_thread.run_sync", _in_line):
        return trio.run(test, clock=clock, **options)


def pytest_addoption(parser):
    parser.addoption(
        "--backend",
        choices=["files", "postgres"],
        default="files",
        help="With postgres, run only the tests that use `world` and are not about files, on it.",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config):
    """Spread the whole default suite over the cores. A chosen part of it runs in one process."""
    option = config.option
    is_whole_suite = (
        config.args_source != config.ArgsSource.ARGS
        and option.markexpr.startswith("not ")
        and not (option.keyword or option.usepdb or option.backend == "postgres")
    )
    may_spread = config.pluginmanager.hasplugin("xdist") and not hasattr(config, "workerinput")
    if is_whole_suite and may_spread and option.numprocesses is None:
        option.numprocesses, option.maxprocesses, option.dist = "logical", 4, "worksteal"


def pytest_collection_modifyitems(config, items):
    if config.getoption("backend") == "postgres":
        others = {
            i for i in items if "world" not in i.fixturenames or i.get_closest_marker("files")
        }
        config.hook.pytest_deselected(items=list(others))
        items[:] = [item for item in items if item not in others]


def pytest_collection_finish():
    gc.freeze()  # Or each full collection would walk every module and test that was imported.


def pytest_itemcollected(item):
    if "world" in item.fixturenames and inspect.iscoroutinefunction(item.function):
        item.add_marker(pytest.mark.trio(run=_run_on_mock_time))


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch, tmp_path):
    """No test sees the developer's keys, proxies or state directory."""
    for name in list(os.environ):
        upper = name.upper()
        if upper.startswith(("OPENCLAW_", "OLLAMA_")) or upper.endswith(
            ("_API_KEY", "_BASE_URL", "_PROXY")
        ):
            monkeypatch.delenv(name)
    monkeypatch.setenv("OPENCLAW_STATE_DIR", str(tmp_path / "default-state"))


@pytest.fixture(autouse=True)
def no_syncs(request, monkeypatch):
    """Only the storage's own tests, and the processes that tests start, wait for real syncs.

    A sync shows only after a power cut, and those are simulated. On a busy disk, syncs would be a
    third of the tests' time.
    """
    connect = Disk.connect

    def connect_without_syncs(disk, path, *, read_only=False):
        database = connect(disk, path, read_only=read_only)
        if not read_only:
            database.execute("PRAGMA synchronous=OFF")
        return database

    if not request.path.is_relative_to(STORAGE_TESTS):
        monkeypatch.setattr(Disk, "_sync", lambda disk, fd: None)
        monkeypatch.setattr(Disk, "connect", connect_without_syncs)


@pytest.fixture
def shared():
    if not SHARED.is_dir():
        pytest.skip("needs the reference data in ../shared")
    return SHARED


@pytest.fixture(scope="session")
def database_server():
    if not (url := os.environ.get("TURNKEEPER_TEST_DATABASE")):
        pytest.fail("This needs a PostgreSQL. Put `tools/postgres.sh run` before the command.")
    return url


@pytest.fixture(scope="session")
def pooler(database_server):
    """`pooler(url)` is the URL of the same database, through PgBouncer in transaction mode."""
    from tests.storage.postgres.databases import new_pooler

    with new_pooler(database_server) as through:
        yield through


@pytest.fixture(scope="session")
def _session_database(database_server):
    from tests.storage.postgres.databases import make_tables, new_database

    with new_database(database_server) as url:
        make_tables(url)
        yield url


@pytest.fixture
def database(_session_database):
    """The URL of a database whose tables are empty."""
    from tests.storage.postgres.databases import empty

    empty(_session_database)
    return _session_database


@pytest.fixture
def world(request, tmp_path, monkeypatch):
    """A state directory, a scripted model and mock time. See `tests/world.py`.

    Its backend is the test's parameter, if it is given one, or else that of `--backend`.
    """
    if getattr(request, "param", request.config.getoption("backend")) == "postgres":
        from tests.storage.postgres.databases import DatabaseWorld, poll_seldom

        poll_seldom(monkeypatch)
        return DatabaseWorld(tmp_path / "state", request.getfixturevalue("database"))
    from tests.world import World

    return World(tmp_path / "state")
