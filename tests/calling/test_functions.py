import threading
from typing import Annotated, Literal

import msgspec
import pytest
import trio

from turnkeeper import ConfigError, ToolContext, tool
from turnkeeper.testing import call
from turnkeeper.tools.user_code import call_function
from turnkeeper.transcript.messages import ToolCall

CONTEXT = ToolContext("agent:main:main", "main", "run")


class Address(msgspec.Struct):
    street: str


@tool(timeout_seconds=5)
async def ship(
    who: ToolContext,
    to: Address,
    speed: Literal["slow", "fast"] = "slow",
    boxes: Annotated[int, msgspec.Meta(ge=1)] = 1,
) -> str:
    """Send a parcel."""
    await trio.sleep(boxes)
    return f"{who.run_id} {to.street[0]} {speed}"


def test_the_schema_comes_from_the_annotations():
    schema = ship.spec.parameters
    assert (ship.spec.description, schema["required"]) == ("Send a parcel.", ["to"])
    assert list(schema["properties"]) == ["to", "speed", "boxes"]
    assert schema["$defs"]["Address"]["required"] == ["street"]


@pytest.mark.parametrize(
    ("asked", "is_error", "text"),
    [
        (call("ship", to={"street": "Elm"}, who={"run_id": "forged"}), False, "run E slow"),
        (call("ship", to={"street": "Elm"}, speed="warp"), True, "speed"),
        (call("ship"), True, "missing required field `to`"),
        (call("ship", to={"street": ""}), True, "IndexError"),
        (call("ship", to={"street": "Elm"}, boxes=9), True, "Timed out after 5 s"),
        (ToolCall("1", "ship", {}, '{"to'), True, "not a JSON object"),
    ],
)
async def test_a_failure_is_a_result(autojump_clock, asked, is_error, text):
    result = await ship.answer(asked, CONTEXT)
    assert result.is_error == is_error
    assert text in result.text


async def test_an_abort_does_not_wait_for_a_blocking_tool():
    finish = threading.Event()

    @tool
    def block() -> None:
        trio.from_thread.run_sync(scope.cancel)
        finish.wait(10)

    with trio.CancelScope() as scope:
        await block.answer(call("block"), CONTEXT)
    assert scope.cancelled_caught
    finish.set()


@pytest.mark.parametrize(("function", "cause"), [(lambda: 1, "name"), (call, "passable by name")])
def test_a_function_that_cannot_be_a_tool_is_refused(function, cause):
    with pytest.raises(ConfigError, match=cause):
        tool(function)


async def test_a_plain_function_may_return_a_coroutine():
    async def double(number):
        return 2 * number

    assert await call_function(lambda number: double(number), 21) == 42
