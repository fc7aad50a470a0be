import re
import subprocess
import sys
from pathlib import Path

import pytest
import trio
from prometheus_client.parser import text_string_to_metric_families

from tests.gateway.pages import fetch
from tests.gateway.peers import TOKEN, serving
from tests.world import defaults, say
from turnkeeper.errors import ModelError
from turnkeeper.testing import ScriptedModel


async def scrape(site):
    return (await fetch(site, "/metrics", Authorization=f"Bearer {TOKEN}")).text


def values_of(text):
    return {
        (sample.name.removeprefix("turnkeeper_"), *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


async def test_metrics_need_the_secret_and_guesses_are_limited(world):
    async with serving(world) as site:
        for headers in ({}, {"Authorization": "Bearer é"}, {"Authorization": f"Basic {TOKEN}"}):
            refused = await fetch(site, "/metrics", **headers)
            assert (refused.status, refused.headers["WWW-Authenticate"]) == (401, "Bearer")
        for secret in ["guess"] * 20 + [TOKEN]:
            last = await fetch(site, "/metrics", "192.0.2.1", Authorization=f"Bearer {secret}")
        assert "too many failed logins" in last.text
        assert "turnkeeper_sessions 0.0" in await scrape(site)


@pytest.mark.files
async def test_turns_tokens_fallbacks_and_compactions_are_counted_with_no_session_named(world):
    broken = ScriptedModel(otherwise=ModelError("auth", "No."), ref="down/model")
    config = defaults(model={"primary": "down/model", "fallbacks": ["test/scripted"]})
    world.model.seconds = 2
    async with serving(world, config, models=[broken, world.model]) as site:
        session = site.runtime.session("customer")
        runs = [await session.send("word " * 200) for _ in range(3)]
        await trio.sleep(1)
        during = values_of(await scrape(site))
        replies = [await run.reply() for run in runs]
        text = await scrape(site)
        await session.compact()
        later = values_of(await scrape(site))
    values = values_of(text)
    assert (during["queue_depth",], during["active_turns",], during["locks_held",]) == (2, 1, 1)
    assert (values["queue_depth",], values["active_turns",], values["locks_held",]) == (0, 0, 0)
    assert values["runs_total", "person", "reply"] == 3
    assert values["fallbacks_total", "auth", "down/model"] == 3
    assert values["tokens_total", "test/scripted", "input"] == sum(r.usage.input for r in replies)
    assert (values["turn_seconds_bucket", "1.0"], values["turn_seconds_bucket", "2.5"]) == (0, 3)
    assert round(values["queue_wait_seconds_sum",]) == 0 + 2 + 4
    assert values["transcript_sync_seconds_count",] == values["commit_seconds_count",] == 3
    assert values["lock_wait_seconds_count",] == 0
    assert later["compactions_total", "manual", "ok"] == 1
    assert "customer" not in text


async def test_the_manual_lists_every_metric(world):
    manual = (Path(__file__).parents[2] / "docs/operations.md").read_text()
    async with serving(world) as site:
        await say(site.runtime.session(), "hello")
        served = re.findall(r"# TYPE (turnkeeper_\w+)", await scrape(site))
    assert set(served) == set(re.findall(r"^\| `(turnkeeper_\w+)`", manual, re.MULTILINE))


def test_a_gateway_starts_without_importing_prometheus_client():
    code = "import sys, turnkeeper.server.server; print('prometheus_client' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code]) == b"False\n"
