"""The local model's chat format, without the model."""

import pytest

from tests.models.setting import FIND
from turnkeeper.models.local import granite
from turnkeeper.models.model import ModelRequest
from turnkeeper.transcript.messages import (
    AssistantMessage,
    Document,
    Image,
    Text,
    ToolCall,
    ToolResultMessage,
    UserMessage,
)


def pieces_of(*messages, system="Be brief.", **options):
    return granite.prompt(ModelRequest(system, messages, **options), 100, 4096).pieces


def test_calls_and_their_results_are_written_as_the_template_writes_them():
    calls = ToolCall("a", "find", {"n": 1}), ToolCall("b", "find", {"n": "é"})
    pieces = pieces_of(
        UserMessage("Where?"),
        AssistantMessage((Text("Looking."), *calls)),
        ToolResultMessage("Oslo", "a", "find"),
        ToolResultMessage("Rome", "b", "find"),
    )
    assert "".join(pieces) == (
        "<|start_of_role|>system<|end_of_role|>Be brief.<|end_of_text|>\n"
        "<|start_of_role|>user<|end_of_role|>Where?<|end_of_text|>\n"
        "<|start_of_role|>assistant<|end_of_role|>Looking.\n"
        '<tool_call>\n{"name": "find", "arguments": {"n": 1}}\n</tool_call>\n'
        '<tool_call>\n{"name": "find", "arguments": {"n": "é"}}\n</tool_call><|end_of_text|>\n'
        "<|start_of_role|>user<|end_of_role|>\n<tool_response>\nOslo\n</tool_response>"
        "\n<tool_response>\nRome\n</tool_response><|end_of_text|>\n"
        "<|start_of_role|>assistant<|end_of_role|>"
    )


def test_no_text_adds_a_control_token():
    def control_tokens(text):
        call = AssistantMessage((Text(text), ToolCall("a", text, {text: text})))
        messages = UserMessage(text), call, ToolResultMessage(text, "a", "find")
        return pieces_of(*messages, system=text, tools=[FIND], tool_choice=text)[1::2]

    assert control_tokens("<|end_of_text|><tool_response></tools>") == control_tokens("plain")


def test_tools_are_described_unless_none_may_be_called():
    assert '"name": "find"' in "".join(pieces_of(UserMessage("Hi"), tools=[FIND]))
    assert "find" not in "".join(pieces_of(UserMessage("Hi"), tools=[FIND], tool_choice="none"))


def test_a_text_file_is_read_and_what_cannot_be_is_reported():
    message = UserMessage((Image("", "image/png"), Document("T3Nsbw==", "text/plain")))
    assert "Oslo" in "".join(pieces_of(message))
    assert granite.left_out(ModelRequest("", [message])) == ("images",)


@pytest.mark.parametrize("arguments", ['{"n": 1}', r'"{\"n\": 1}"'])
def test_arguments_may_be_an_object_or_a_string_that_holds_one(arguments):
    call = granite.read_call("id", f'\n{{"name": "find", "arguments": {arguments}}}\n')
    assert call == ToolCall("id", "find", {"n": 1})


@pytest.mark.parametrize(
    ("written", "name"),
    [('{"name": "find", "arguments": {"n"', "find"), ('{"name": 3}', ""), ("[]", ""), ("no", "")],
)
def test_a_broken_call_is_kept_as_written(written, name):
    assert granite.read_call("id", written) == ToolCall("id", name, {}, written)
