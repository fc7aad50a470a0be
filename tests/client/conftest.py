import pytest
import trio.testing

from tests.client.scripted import ScriptedGateway


@pytest.fixture
def clock():
    return trio.testing.MockClock(autojump_threshold=0.02)  # Bytes have to cross the loopback.


@pytest.fixture
async def gateway(nursery):
    gateway = ScriptedGateway()
    await nursery.start(gateway.serve)
    return gateway
