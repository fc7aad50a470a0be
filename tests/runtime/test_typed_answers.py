import enum
from typing import Literal

import pytest
import trio
from pydantic import BaseModel, Field, field_validator

from turnkeeper import Completion, InvalidRequestError, RunFailedError, Text
from turnkeeper.testing import ScriptedModel, call, simulate
from turnkeeper.tools import outputs

GOOD = '{"team":"billing","urgency":2}'


class Triage(BaseModel):
    team: Literal["billing", "shipping"]
    urgency: int = Field(ge=1, le=5)

    @field_validator("urgency")
    @classmethod
    def is_allowed(cls, urgency):
        if urgency == 4:
            raise ValueError("4 is not in use")
        return urgency


class Mood(enum.Enum):
    CALM = "calm"


def look_up() -> str:
    return "It is paid."


def answer(*script, text="Help", **options):
    """The reply, the model's requests, and what the history holds."""
    model = ScriptedModel(*script, otherwise="No.")

    async def test(simulation):
        async with simulation.open_runtime(models=[model], tools=[look_up]) as runtime:
            run = await runtime.session().send(text, **options)
            streamed = "".join([piece async for piece in run.stream()])
            reply = await run.reply()
            assert streamed == reply.text
            entries = (await runtime.session().history()).entries
            return reply, model.requests, [entry.message.text for entry in entries]

    return simulate(test)


@pytest.mark.parametrize(
    ("output", "said", "value"),
    [
        (Triage, GOOD, Triage(team="billing", urgency=2)),
        (Triage, f"Here:\n```json\n{GOOD}\n```", Triage(team="billing", urgency=2)),
        (list[Triage], f'{{"value": [{GOOD}]}}', [Triage(team="billing", urgency=2)]),
        (Mood, '"calm"', Mood.CALM),
        (int | None, '{"value": null}', None),
        (str, '{"value": "NO_REPLY"}', "NO_REPLY"),
        ({"type": "array", "maxItems": 1}, '{"value": [1]}', [1]),
    ],
)
def test_the_reply_has_a_value_of_the_type(output, said, value):
    reply, (request,), _ = answer(said, output=output)
    assert (reply.output, reply.silent) == (value, False)
    assert request.output_schema["type"] == "object"


def test_a_wrong_answer_is_shown_to_the_model_and_never_stored():
    wrong = [GOOD.replace("2", "9"), GOOD.replace("2", "4")]
    reply, requests, history = answer(call("look_up"), *wrong, GOOD, output=Triage)
    assert (reply.output.urgency, reply.text) == (2, GOOD)
    assert "less than or equal to 5" in requests[2].messages[-1].text
    assert "4 is not in use" in requests[3].messages[-1].text
    assert history == ["Help", "", "It is paid.", GOOD]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("NO_REPLY", "it is not JSON. It was asked 3 times"),
        (Completion((Text("12"),), "length"), "output limit"),
        (Completion((Text("I will not."),), "refused"), "refused to answer"),
    ],
)
def test_no_valid_answer_is_an_error_with_the_cause(line, cause):
    with pytest.raises(RunFailedError, match=cause) as raised:
        answer(line, line, line, "1", output=int)
    assert raised.value.kind == "invalid_output"


def test_a_typed_message_is_not_a_command():
    assert answer(GOOD, text="/new", output=Triage)[0].output.team == "billing"


@pytest.mark.parametrize(
    "options",
    [
        {"output": trio.Event},
        {"output": {"type": "text"}},
        {"output": {"$ref": "other.json"}},
        {"output": Triage, "respond": False},
        {"temperature": float("nan")},
        {"max_output_tokens": 0},
        {"tool_choice": "no such name"},
    ],
)
def test_settings_that_cannot_hold_are_refused_at_once(options):
    with pytest.raises(InvalidRequestError):
        answer(**options)


@pytest.mark.parametrize("steps", range(0, 24, 4))
def test_a_typed_run_survives_a_crash(steps):
    async def test(simulation):
        async with simulation.open_runtime(models=[ScriptedModel(otherwise=GOOD)]) as runtime:
            run = await runtime.session().send("Help", output=Triage, idempotency_key="k")
            simulation.inject("power-cut", after_steps=steps)
            await run.outcome()
        outputs._recent.cache_clear()  # A new process has only the class.
        model = ScriptedModel(GOOD.replace("2", "4"), GOOD)
        async with simulation.open_runtime(models=[model]) as runtime:
            return (await (await runtime.find_run("k")).reply()).output

    assert simulate(test) == Triage(team="billing", urgency=2)


def test_typed_messages_are_never_collected_into_one_turn():
    async def test(simulation):
        options = {"config": {"messages": {"queue": {"mode": "collect"}}}}
        async with simulation.open_runtime(models=[ScriptedModel("1", "2")], **options) as runtime:
            runs = [await runtime.session().send("Count", output=int) for _ in range(2)]
            return [(await run.reply()).output for run in runs]

    assert simulate(test) == [1, 2]


def test_a_forced_call_is_asked_for_again_and_then_released():
    options = {"tool_choice": "look_up", "temperature": 0, "max_output_tokens": 50}
    reply, requests, _ = answer("It is paid, I guess.", call("look_up"), "Paid.", **options)
    assert reply.text == "Paid."
    assert [each.tool_choice for each in requests] == ["look_up", "look_up", None]
    assert {(each.temperature, each.max_output_tokens) for each in requests} == {(0, 50)}


@pytest.mark.parametrize(
    ("choice", "line", "cause"),
    [
        ("required", "No.", "called no tool. It was asked 3 times"),
        ("none", call("look_up"), "called a tool"),
        ("refund", "No.", "is offered look_up"),
    ],
)
def test_a_tool_choice_that_is_not_obeyed_fails_the_run(choice, line, cause):
    with pytest.raises(RunFailedError, match=cause):
        answer(line, line, line, tool_choice=choice)
