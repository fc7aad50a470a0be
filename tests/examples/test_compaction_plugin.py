import pytest

import turnkeeper
from tests.examples.waiting import EXAMPLES
from turnkeeper.testing import ScriptedModel

CONFIG = {"agents": {"defaults": {"compaction": {"provider": "requests-only"}}}}


@pytest.fixture(autouse=True)
def installed(tmp_path, monkeypatch):
    """As `pip install` leaves a package that declares the entry point."""
    (record := tmp_path / "requests_only-1.dist-info").mkdir()
    (record / "METADATA").write_text("Name: requests-only\nVersion: 1\n")
    entry_points = "[turnkeeper.plugins]\nrequests-only = compaction_plugin:register\n"
    (record / "entry_points.txt").write_text(entry_points)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)


async def test_the_installed_provider_writes_the_summary_and_no_model_is_asked():
    model = ScriptedModel(otherwise="A long answer. " * 200)
    async with turnkeeper.open_runtime(config=CONFIG, models=[model]) as runtime:
        session = runtime.session()
        for text in ("I want a kettle.", "Make it blue."):
            await session.send(text)
        summary = await session.compact()
    assert summary.text.startswith("The user wrote:\nI want a kettle.\nMake it blue.")
    assert len(model.requests) == 2
