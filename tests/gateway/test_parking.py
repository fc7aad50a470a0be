"""What clients are shown of a run that waits for its model."""

import trio

from tests.client.scripted import TOKEN
from tests.client.test_gateway import serving as serving_a_port
from tests.gateway.peers import serving
from tests.gateway.test_end_users import OWN, guest_of
from tests.gateway.test_metrics import scrape, values_of
from tests.world import until
from turnkeeper import ModelError
from turnkeeper.client import connect
from turnkeeper.testing import ScriptedModel

OUT = ModelError("overloaded", "Overloaded at db7.internal.", retry_after_seconds=15)


def is_parking(frame):
    return frame.get("event") == "run.parked"


async def test_the_event_the_history_and_the_row_give_the_cause_until_the_run_resumes(world):
    world.model.otherwise = OUT
    async with serving(world) as site:
        peer = await site.connect()
        await peer.call("sessions.subscribe")
        await peer.send("Hello")
        parked = (await peer.until(is_parking))["payload"]["parked"]
        history = await peer.call("chat.history", sessionKey="main")
        joined = await peer.call("sessions.messages.subscribe", key="main")
        (listed,) = (await peer.call("sessions.list"))["sessions"]
        world.model.otherwise = "Back."
        await peer.ended()
        rows = {row.get("reason"): row for row in await peer.events("sessions.changed")}
        assert [event["parked"] for event in await peer.events("run.parked")] == [parked, None]
    assert (parked["kind"], "db7.internal" in parked["cause"]) == ("overloaded", True)
    assert history["inFlightRun"]["parked"] == joined["inFlightRun"]["parked"] == parked
    assert history["sessionInfo"]["parked"] == listed["parked"] == parked
    assert (rows["parked"]["parked"], rows["resumed"]["parked"]) == (parked, None)


async def test_an_end_user_learns_of_the_wait_and_not_of_its_cause(world):
    world.model.otherwise = OUT
    async with serving(world) as site:
        _, _, guest = await guest_of(site)
        await guest.call("sessions.messages.subscribe", key=OWN)
        await guest.send("Hello", key=OWN)
        parked = (await guest.until(is_parking))["payload"]["parked"]
        history = await guest.call("chat.history", sessionKey=OWN)
        await guest.call("sessions.list")
    assert parked.keys() == {"kind", "untilMs"}
    assert history["inFlightRun"]["parked"] == history["sessionInfo"]["parked"] == parked
    assert "db7" not in str(guest.seen)


async def test_a_client_that_sends_again_is_told_again(world):
    world.model.otherwise = OUT
    async with serving(world) as site:
        await (first := await site.connect()).send("Hello")
        told = await first.until(is_parking)
        await (second := await site.connect()).send("Hello")
        assert await second.until(is_parking) == told


async def test_health_and_metrics_name_the_model_that_is_out(world):
    world.model.otherwise = OUT
    async with serving(world) as site:
        await (peer := await site.connect()).send("Hello")
        await peer.until(is_parking)
        await trio.sleep(5)
        (out,), during = (await peer.call("health"))["models"], values_of(await scrape(site))
        world.model.otherwise = "Back."
        await peer.ended()
        (back,), after = (await peer.call("health"))["models"], values_of(await scrape(site))
    assert (out["isOut"], out["parkedRuns"], out["kind"]) == (True, 1, "overloaded")
    assert (out["reason"], out["outForMs"]) == (str(OUT), 5000)
    assert back == {"model": "test/scripted", "isOut": False, "parkedRuns": 0}
    assert (during["model_up", "test/scripted"], during["parked_runs",]) == (0, 1)
    assert (after["model_up", "test/scripted"], after["parked_runs",]) == (1, 0)


async def test_the_python_client_sets_parked_on_its_own_runs_and_on_those_it_finds(tmp_path):
    async with (
        serving_a_port(tmp_path, ScriptedModel(otherwise=OUT)) as gateway,
        connect(gateway.url, token=TOKEN) as client,
        connect(gateway.url, token=TOKEN) as other,
    ):
        run = await client.send("main", "Hello")
        await until(lambda: run.parked)
        (found,) = await other.active_runs("main")
        assert found.parked == run.parked
        assert (run.parked.kind, str(OUT) in run.parked.reason) == ("overloaded", True)
        await run.abort()
        await run.outcome()
        assert run.parked is None
