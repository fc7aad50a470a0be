"""A request cut down to what its model accepts, and what to give up after a refusal. Pure.

A refusal teaches one of two things. A *correction* is about how the server spells things, and
changes the model's rules for every session. A *concession* is one part of one session's request,
with the value that was refused. Whatever the model does not get is reported as `LeftOut`.
"""

from collections.abc import Iterator, Sequence, Set
from typing import Any

from msgspec.structs import replace

from turnkeeper import jsontext
from turnkeeper.models import media
from turnkeeper.models.classify import Fault, Refused
from turnkeeper.models.history import portable_name, signatures, without_state
from turnkeeper.models.model import LeftOut, ModelRequest
from turnkeeper.models.rules import Rules
from turnkeeper.models.schemas import output_schema
from turnkeeper.transcript.messages import AssistantMessage, Message, ToolResultMessage, UserMessage

Concession = tuple[str, object]
"""A part of a request, and its value."""

_FILLER = AssistantMessage("Noted.")
_MODEST_OUTPUT_TOKENS = 4096
_CORRECTIONS: dict[Refused, dict[str, Any]] = {
    "order": {"requires_alternating_roles": True},
    "usage_option": {"supports_usage_in_streaming": False},
    "include": {"asks_for_encrypted_reasoning": False},
    "developer_role": {"supports_developer_role": False},
    "call_id": {"requires_mistral_tool_ids": True},
    "no_reasoning": {"requires_reasoning_content_on_assistant_messages": True},
    "no_signature": {"stand_in_signature": "skip_thought_signature_validator"},
    "tool_schema": {"tool_schema_profile": "gemini"},
}


def fit(
    request: ModelRequest, rules: Rules, conceded: Set[Concession]
) -> tuple[ModelRequest, list[LeftOut]]:
    """The request as it can be sent, and what it then lacks."""
    left_out: list[LeftOut] = []
    request = _fit_tools_and_thinking(request, rules, conceded, left_out)
    if request.temperature is not None and (
        not takes_temperature(rules, request.thinking_level)
        or ("temperature", request.temperature) in conceded
    ):
        left_out.append("temperature")
        request = replace(request, temperature=None)
    if request.output_schema is not None:
        request = _fit_output_schema(request, rules, conceded, left_out)
    if request.tool_choice:
        request = _fit_tool_choice(request, rules, conceded, left_out)
    messages = _fit_messages(request.messages, rules, conceded, left_out)
    if messages is not request.messages:
        request = replace(request, messages=messages)
    return request, left_out


def takes_temperature(rules: Rules, level: str | None) -> bool:
    """Whether `temperature` and `top_p` may be sent with this thinking level."""
    thinks = rules.reasoning and rules.is_thinking(level)
    return rules.supports_temperature and (rules.temperature_while_thinking or not thinks)


def corrected(rules: Rules, refused: Refused) -> Rules:
    """The rules that a refusal shows the server to have. They are equal if it shows nothing."""
    if refused == "budget_field":
        is_old = rules.max_tokens_field == "max_tokens"
        return replace(rules, max_tokens_field="max_completion_tokens" if is_old else "max_tokens")
    if refused == "default_thinking":
        efforts = tuple(dict.fromkeys(("none", *rules.supported_reasoning_efforts)))
        return replace(
            rules,
            tools_exclude="thinking",
            reasoning=True,
            thinks="by_default",
            supported_reasoning_efforts=efforts,
        )
    return replace(rules, **_CORRECTIONS.get(refused, {}))


def concessions(
    request: ModelRequest, rules: Rules, conceded: Set[Concession], refused: Refused
) -> Iterator[Set[Concession]]:
    """What to try without, in turn, when this part of `request` is refused."""
    match refused:
        case "tools" if not request.needs_tools:
            yield {("tools", None)}
        case "thinking":
            yield {("thinking_level", request.thinking_level)}
        case "temperature":
            yield {("temperature", request.temperature)}
        case "tool_choice":
            yield {("tool_choice", request.tool_choice)}
        case "output_schema":
            yield {("output_schema", hash(jsontext.encode(request.output_schema)))}
        case "signature":
            yield {("signature", hash(s)) for each in request.messages for s in signatures(each)}
        case "images" | "no_images" | "documents" | "size":
            kinds = {"size": ("images", "documents"), "no_images": ("images",)}
            sent = [
                each
                for each in media.sendable(media.attachments(request.messages), rules)
                if each.kind in kinds.get(refused, (refused,))
                and (each.kind, each.place) not in conceded
            ]
            for choice in [sent] if refused == "no_images" else media.to_give_up(sent):
                yield {(each.kind, each.place) for each in choice}


def lower_budget(sent: int | None, fault: Fault) -> int | None:
    """The output budget to ask for after `sent` was refused, or `None` if less will not help."""
    asked = sent or fault.output_tokens
    room = fault.output_room or min((asked or _MODEST_OUTPUT_TOKENS) // 2, _MODEST_OUTPUT_TOKENS)
    if asked and room >= asked:
        return None
    if fault.kind == "overflow" and room < min((asked or 0) // 2, _MODEST_OUTPUT_TOKENS):
        return None  # The history has left too little for a reply, so it is what must shrink.
    # A count of the input may be approximate.
    return room - room // 20 if fault.input_tokens else room


def _fit_tools_and_thinking(
    request: ModelRequest, rules: Rules, conceded: Set[Concession], left_out: list[LeftOut]
) -> ModelRequest:
    tools, level = request.tools, request.thinking_level
    may_lose_tools = not request.needs_tools and (
        ("tools", None) in conceded or (rules.tools_exclude and rules.thinks == "always")
    )
    if tools and (may_lose_tools or not rules.supports_tools):
        left_out.append("tools")
        tools = ()
    if not rules.reasoning or ("thinking_level", level) in conceded:
        level = None
    if tools and rules.tools_exclude:
        level = "off" if rules.tools_exclude == "thinking" else None
    if level != request.thinking_level and request.thinking_level not in (None, "off"):
        left_out.append("thinking_level")
    if tools is request.tools and level == request.thinking_level:
        return request
    return replace(request, tools=tools, thinking_level=level)


def _fit_output_schema(
    request: ModelRequest, rules: Rules, conceded: Set[Concession], left_out: list[LeftOut]
) -> ModelRequest:
    schema = jsontext.encode(request.output_schema)
    sent = None
    if (
        rules.supports_json_schema_response_format
        and ("output_schema", hash(schema)) not in conceded
    ):
        sent = output_schema(request.output_schema or {}, rules.output_schema_profile)
    if sent and not rules.schema_is_a_grammar:
        return replace(request, output_schema=sent)
    words = f"Give your final answer as JSON alone, which fits this JSON Schema: {schema.decode()}"
    request = _told(request, words)
    is_forced = request.tool_choice not in (None, "auto", "none")
    may_call = is_forced or (request.needs_tools and request.tool_choice != "none")
    if sent and not (request.tools and may_call):  # A grammar leaves no room for a call.
        return replace(request, output_schema=sent, tools=(), tool_choice=None)
    left_out.append("output_schema")
    return replace(request, output_schema=None)


def _fit_tool_choice(
    request: ModelRequest, rules: Rules, conceded: Set[Concession], left_out: list[LeftOut]
) -> ModelRequest:
    choice = request.tool_choice or "auto"
    plain = replace(request, tool_choice=None)
    if choice == "auto" or (choice == "none" and not request.tools):
        return plain
    is_refused = ("tool_choice", choice) in conceded
    if choice == "none":
        return replace(plain, tools=()) if is_refused or not rules.has_tool_choice else request
    thinks = rules.reasoning and rules.is_thinking(request.thinking_level)
    can_force = rules.forces_calls == "always" or (
        rules.forces_calls == "unless_thinking" and not thinks
    )
    if request.tools and can_force and not is_refused:
        return request
    left_out.append("tool_choice")
    tool = "one of your tools" if choice == "required" else f"the tool {portable_name(choice)}"
    return _told(plain, f"You must call {tool} now, before you answer.") if request.tools else plain


def _told(request: ModelRequest, words: str) -> ModelRequest:
    return replace(request, system=f"{request.system}\n\n{words}".lstrip())


def _fit_messages(
    messages: Sequence[Message], rules: Rules, conceded: Set[Concession], left_out: list[LeftOut]
) -> Sequence[Message]:
    if found := media.attachments(messages):
        sendable = {each.place for each in media.sendable(found, rules)}
        gone = [e for e in found if e.place not in sendable or (e.kind, e.place) in conceded]
        left_out += dict.fromkeys(each.kind for each in gone if each.is_current)
        messages = media.with_notes(messages, gone, rules)
        if not rules.media_in_results:
            messages = media.after_results(messages)
    if conceded and any(part == "signature" for part, _ in conceded):
        messages = [
            replace(message, content=without_state(message.blocks))
            if any(("signature", hash(each)) in conceded for each in signatures(message))
            else message
            for message in messages
        ]
    if rules.requires_alternating_roles:
        return _with_replies_before_users(messages, (UserMessage, ToolResultMessage))
    if rules.requires_assistant_after_tool_result:
        return _with_replies_before_users(messages, (ToolResultMessage,))
    return messages


def _with_replies_before_users(
    messages: Sequence[Message], after: tuple[type[Message], ...]
) -> list[Message]:
    """Puts a short reply where a user's message follows one of `after`.

    Merging the two would change the earlier one, and so spoil the provider's cache.
    """
    spaced: list[Message] = []
    for message in messages:
        if spaced and type(message) is UserMessage and type(spaced[-1]) in after:
            spaced.append(_FILLER)
        spaced.append(message)
    return spaced
