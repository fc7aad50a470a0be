"""Making things happen at a chosen step of a node."""

from contextlib import contextmanager

import trio

from tests.world import hang, until
from turnkeeper import events


@contextmanager
def around_step(node, wanted, before=None, after=None):
    """Something happens just before, or just after, the first of the node's steps that fits."""
    batcher, happened = node.storage.node.batcher, []
    real = batcher.submit

    async def submit(step):
        if happened or not wanted(step):
            return await real(step)
        happened.append(step)
        if before:
            await before()
        result = await real(step)
        if after:
            await after()
        return result

    batcher.submit = submit
    yield
    del batcher.submit
    assert happened


def is_reply(step):
    return any(b'"role":"assistant"' in append.data for append in step.appends)


async def started(node, text="slow", key="main", **options):
    await trio.sleep(0.1)  # Until the last owner has let go.
    node.model.script.append(hang)
    run = await node.session(key).send(text, **options)
    await until(lambda: not node.model.script)
    return run


def endings(node):
    return [(e.run_id, e.outcome.status) for e in node.world.of_type(events.RunEnded)]
