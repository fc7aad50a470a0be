"""A real model decides to call a tool, through each API of a real llama-server."""

import pytest

import turnkeeper
from tests.model_servers import GRANITE, llama_server

pytestmark = pytest.mark.real_model


@pytest.fixture(scope="module")
def origin():
    with llama_server(2048, GRANITE) as origin:
        yield origin


@pytest.mark.parametrize("api", ["openai-completions", "openai-responses", "anthropic-messages"])
async def test_the_tool_is_called_and_the_reply_comes_from_its_result(tmp_path, origin, api):
    asked = []

    @turnkeeper.tool
    def find_order(number: str) -> str:
        """Look up one of the customer's orders."""
        asked.append(number)
        return f"Order {number} is in Oslo."

    base_url = f"{origin}/v1" if api.startswith("openai") else origin
    provider = {"baseUrl": base_url, "api": api, "models": [{"id": GRANITE, "maxTokens": 100}]}
    async with turnkeeper.open_runtime(
        tmp_path,
        config={"models": {"providers": {"llama": provider}}},
        tools=[find_order],
        instructions="You help shoppers.",
    ) as runtime:
        reply = await (await runtime.session("customer-17").send("Where is order 1042?")).reply()
    assert asked == ["1042"]
    assert "Oslo" in reply.text
