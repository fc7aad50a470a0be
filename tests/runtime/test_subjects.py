import json
import logging
from contextlib import suppress

from tests.world import World, say
from turnkeeper.errors import ModelError, RunFailedError
from turnkeeper.server.logs import open_log
from turnkeeper.testing.model import call

logger = logging.getLogger("shop")


async def test_the_gateways_log_has_the_session_and_run_that_a_record_is_about(tmp_path):
    world = World(tmp_path / "state")  # In real time, so that the tool gets a real thread.

    async def delegate() -> str:
        with suppress(RunFailedError):
            await say(runtime.session("inner"), "hello", idempotency_key="r2")
        return "done"

    def in_thread() -> str:
        logger.warning("from a tool")
        return "done"

    world.model.script += [call("delegate"), ModelError("auth", "No."), call("in_thread"), "bye"]
    with open_log(str) as log:
        log.start(path := tmp_path / "log")
        async with world.open(tools=[delegate, in_thread]) as runtime:
            await say(runtime.session("outer"), "hello", idempotency_key="r1")
            logger.warning("of no session")
    records = [json.loads(line) for line in path.read_text().splitlines()]

    def subject(words):
        (record,) = (each for each in records if words in each["event"])
        return record.get("session_key"), record.get("run_id")

    assert subject("Run 'r2'") == ("agent:main:inner", "r2")
    assert subject("from a tool") == ("agent:main:outer", "r1")
    assert subject("of no session") == (None, None)
