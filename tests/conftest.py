import inspect
import os
from pathlib import Path

import pytest
import trio.testing

SHARED = Path(__file__).parents[2] / "shared"


def _run_on_mock_time(test, *, clock, **options):
    return trio.run(test, clock=clock or trio.testing.MockClock(autojump_threshold=0), **options)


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


@pytest.fixture
def shared():
    if not SHARED.is_dir():
        pytest.skip("needs the reference data in ../shared")
    return SHARED


@pytest.fixture
def world(tmp_path):
    """A state directory, a scripted model and mock time. See `tests/world.py`."""
    from tests.world import World

    return World(tmp_path / "state")
