"""A child's step is in line with all others, whichever task takes it."""

import math

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from turnkeeper.errors import UnavailableError
from turnkeeper.runtime.services.alarms import Alarms
from turnkeeper.runtime.services.mailbox import Mailbox


class Actor:
    def __init__(self, alarms):
        self.mailbox, self.log = Mailbox(alarms), []
        self.deadline, self.may_sleep_on = math.inf, True

    async def serve(self):
        try:
            while await self.mailbox.wait(self.deadline, lambda _: self.may_sleep_on):
                await self.mailbox.deliver()
                self.log.append("looked")
            self.log.append("time is up")
        except ZeroDivisionError:
            self.log.append("crashed")

    async def slow_step(self):
        await trio.sleep(10)
        self.log.append("child's step")
        return trio.lowlevel.current_task()


@pytest.fixture
async def actor(nursery):
    nursery.start_soon((alarms := Alarms()).serve)
    return Actor(alarms)


async def start(actor, nursery):
    nursery.start_soon(actor.serve)
    await wait_all_tasks_blocked()


@pytest.mark.parametrize(("may_sleep_on", "after"), [(True, []), (False, ["looked"])])
async def test_a_cancelled_child_finishes_its_step_and_wakes_the_actor_only_for_work(
    actor, nursery, autojump_clock, may_sleep_on, after
):
    actor.may_sleep_on = may_sleep_on
    await start(actor, nursery)
    with trio.move_on_after(1):
        task = await actor.mailbox.take(actor.slow_step)
    await wait_all_tasks_blocked()
    assert task is trio.lowlevel.current_task()
    assert actor.log == ["child's step", *after]


async def test_a_step_that_came_meanwhile_waits_and_then_goes_before_the_child(
    actor, nursery, autojump_clock
):
    async def abort():
        actor.log.append("abort")

    async def post_abort():
        await trio.sleep(1)
        actor.mailbox.post(abort)

    await start(actor, nursery)
    nursery.start_soon(post_abort)
    await actor.mailbox.take(actor.slow_step)
    assert [each for each in actor.log if each != "looked"] == ["child's step", "abort"]


async def test_the_actors_deadline_waits_for_the_step_and_is_not_lost(
    actor, nursery, autojump_clock
):
    actor.deadline = trio.current_time() + 1
    await start(actor, nursery)
    await actor.mailbox.take(actor.slow_step)
    await wait_all_tasks_blocked()
    assert actor.log == ["child's step", "looked", "time is up"]


async def test_a_bug_in_a_childs_step_crashes_the_actor(actor, nursery):
    async def bug():
        return 1 / 0

    await start(actor, nursery)
    with pytest.raises(UnavailableError, match="crashed"):
        await actor.mailbox.take(bug)
    assert actor.log == ["crashed"]
