from contextlib import AsyncExitStack, asynccontextmanager

import pytest

from tests.world import World, until
from turnkeeper.testing import FakeClock


@pytest.fixture
def cluster(tmp_path, database):
    """Opens a runtime on one database for each letter of `names`."""

    @asynccontextmanager
    async def open_nodes(names="ab", **options):
        options = {"database": database, "clock": FakeClock(), "drain_seconds": 0, **options}
        async with AsyncExitStack() as stack:
            nodes = []
            for name in names:
                world = World(tmp_path / name)
                nodes.append(node := await stack.enter_async_context(world.open(**options)))
                node.world, node.model = world, world.model
            await until(lambda: len(nodes) < 2 or all(n.storage.ownership.has_peers for n in nodes))
            yield nodes

    return open_nodes
