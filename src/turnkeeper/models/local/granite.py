"""The chat format of IBM's Granite 4.0: from a request to a prompt, and from its words to a call.

The markup and the wording about tools are those of the model's chat template (Apache-2.0), on
which it was trained. The template itself is not run, because it joins markup and text into one
string, in which a user's text could spell a control token.
"""

import json
import re
from itertools import groupby

from turnkeeper.models.local.pipe import Prompt
from turnkeeper.models.model import LeftOut, ModelRequest, ToolSpec
from turnkeeper.transcript.messages import (
    AssistantMessage,
    Block,
    Document,
    Image,
    Message,
    Text,
    ToolCall,
    ToolResultMessage,
)

REPOSITORY = "ibm-granite/granite-4.0-350m"
END, CALL_START, CALL_END = "<|end_of_text|>", "<tool_call>", "</tool_call>"

_CONTROL_TOKEN = re.compile(r"(<\|\w+\|>|</?tool\w+>)")
_TURN = "<|start_of_role|>%s<|end_of_role|>"
_BEFORE_TOOLS = (
    "You are a helpful assistant with access to the following tools. You may call one or more "
    "tools to assist with the user query.\n\nYou are provided with function signatures within "
    "<tools></tools> XML tags:\n<tools>"
)
_AFTER_TOOLS = (
    "\n</tools>\n\nFor each tool call, return a json object with function name and arguments "
    'within <tool_call></tool_call> XML tags:\n<tool_call>\n{"name": <function-name>, '
    '"arguments": <args-json-object>}\n</tool_call>. If a tool does not exist in the provided list '
    "of tools, notify the user that you do not have the ability to fulfill the request."
)


def prompt(request: ModelRequest, max_output_tokens: int, window_tokens: int) -> Prompt:
    """Write `request` as the model expects it, up to where the model's reply begins."""
    writer = _Writer()
    _write_system(writer, request)
    for are_results, messages in groupby(
        request.messages, lambda message: isinstance(message, ToolResultMessage)
    ):
        if are_results:  # The results of one step share a turn.
            writer.markup(_TURN % "user")
            for result in messages:
                writer.markup("\n<tool_response>\n", _words(result), "\n</tool_response>")
            writer.markup(f"{END}\n")
        else:
            for message in messages:
                _write_message(writer, message)
    writer.markup(_TURN % "assistant")
    if opening := _call_opening(request):
        writer.markup(CALL_START, opening)
    temperature = request.temperature or 0
    return Prompt(writer.pieces, max_output_tokens, window_tokens, temperature, opening)


def left_out(request: ModelRequest) -> tuple[LeftOut, ...]:
    """The parts of `request` that `prompt` cannot give to the model, or cannot enforce."""
    blocks = [block for message in request.messages for block in message.blocks]
    parts: dict[LeftOut, bool] = {
        "images": any(isinstance(block, Image) for block in blocks),
        "documents": any(isinstance(block, Document) and block.is_pdf for block in blocks),
        "output_schema": request.output_schema is not None,
    }
    return tuple(part for part, is_left_out in parts.items() if is_left_out)


def read_call(call_id: str, written: str) -> ToolCall:
    """The call that the model wrote between its tags. Broken JSON gives malformed arguments."""
    try:
        call = json.loads(written)
        arguments = call.get("arguments", {})
        if isinstance(arguments, str):  # It often writes the object as a string of JSON.
            arguments = json.loads(arguments)
        if isinstance(arguments, dict) and isinstance(call.get("name"), str):
            return ToolCall(call_id, call["name"], arguments)
    except (ValueError, AttributeError):
        pass
    name = re.search(r'"name":\s*"([^"]*)"', written)
    return ToolCall(call_id, name[1] if name else "", {}, malformed_arguments=written.strip())


class _Writer:
    """Collects the pieces of a `Prompt`."""

    def __init__(self) -> None:
        self.pieces = [""]

    def markup(self, before: str, text: str = "", after: str = "") -> None:
        """Add plain `text` between two stretches of markup, whose control tokens count."""
        for markup, plain in (before, text), (after, ""):
            first, *others = _CONTROL_TOKEN.split(markup)
            self.pieces[-1] += first
            self.pieces += others
            self.pieces[-1] += plain


def _write_system(writer: _Writer, request: ModelRequest) -> None:
    system = request.system or "You are a helpful assistant."
    if request.output_schema is not None:
        system += f"\n\nAnswer only with JSON of this schema: {_json(request.output_schema)}"
    writer.markup(_TURN % "system", system)
    if request.tools and request.tool_choice != "none":
        tools = "".join(f"\n{_json(_function(tool))}" for tool in request.tools)
        writer.markup(f"\n\n{_BEFORE_TOOLS}", tools, _AFTER_TOOLS)
    writer.markup(f"{END}\n")


def _write_message(writer: _Writer, message: Message) -> None:
    text = _words(message)
    calls = [block for block in message.blocks if isinstance(block, ToolCall)]
    if not text and not calls:
        return
    writer.markup(_TURN % ("assistant" if isinstance(message, AssistantMessage) else "user"), text)
    for at, call in enumerate(calls):
        separator = "\n" if text or at else ""
        written = _json({"name": call.name, "arguments": call.arguments})
        writer.markup(f"{separator}{CALL_START}\n", written, f"\n{CALL_END}")
    writer.markup(f"{END}\n")


def _call_opening(request: ModelRequest) -> str | None:
    """The start of a call, which leaves the model no choice but to finish it."""
    if not request.tools or request.tool_choice in (None, "auto", "none"):
        return None
    if request.tool_choice == "required":
        return '\n{"name":'
    return f'\n{{"name": {_json(request.tool_choice)}, "arguments":'


def _words(message: Message) -> str:
    return "\n".join(filter(None, map(_block_words, message.blocks)))


def _block_words(block: Block) -> str:
    if isinstance(block, Text):
        return block.text
    if isinstance(block, Document):
        return "[A PDF that you cannot read.]" if block.is_pdf else block.as_text
    return "[A picture that you cannot see.]" if isinstance(block, Image) else ""


def _function(tool: ToolSpec) -> dict[str, object]:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": function}


def _json(value: object) -> str:
    """JSON with the spaces that the model saw in training, which msgspec leaves out."""
    return json.dumps(value, ensure_ascii=False)
