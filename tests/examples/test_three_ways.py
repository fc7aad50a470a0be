import pytest

from tests.examples.waiting import PATIENCE_SECONDS


@pytest.mark.examples
def test_each_way_is_run_and_reported(python):
    program = python("three_ways.py", 4, 2, 1)
    lines = program.communicate(timeout=PATIENCE_SECONDS)[0].splitlines()
    assert [line.split()[0] for line in lines] == ["trio", "asyncio", "threads"]
