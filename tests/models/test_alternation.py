import turnkeeper
from tests.mock_provider import Fail, MockProvider

REFUSAL = "Conversation roles must alternate user/assistant/user/assistant/..."


async def test_a_template_that_wants_roles_to_alternate_is_obliged_from_then_on(tmp_path):
    with MockProvider() as provider:
        provider.script(Fail(400, REFUSAL))
        async with turnkeeper.open_runtime(tmp_path, config=provider.config()) as runtime:
            await runtime.session().send("heard", respond=False)
            for text in ("one", "two"):
                await (await runtime.session().send(text)).reply()
    _, first, second = (request["messages"][1:] for request in provider.requests)
    assert [message["role"] for message in second] == ["user", "assistant"] * 2 + ["user"]
    assert second[:3] == first
