"""Checks requests, and the stand-ins' own answers, against the types in the vendors' SDKs.

This needs the `vendors` dependency group. A request's type is walked here, because Pydantic would
let unknown keys and lazy iterables pass.
"""

import collections.abc
import functools
import json
import types
import typing

import anthropic.types
import groq.types.chat.completion_create_params as groq_params
import mistralai.client.models as mistral
import ollama._types as ollama
import openai.types.chat.completion_create_params as chat_params
import openai.types.responses.response_create_params as responses_params
import pydantic
import typing_extensions
from anthropic.types.message_create_params import MessageCreateParamsStreaming
from openai.types.chat import ChatCompletionChunk
from openai.types.responses import ResponseStreamEvent

REQUESTS = {
    "openai-completions": chat_params.CompletionCreateParamsStreaming,
    "openai-responses": responses_params.ResponseCreateParamsStreaming,
    "anthropic-messages": MessageCreateParamsStreaming,
    "groq": groq_params.CompletionCreateParams,
    "mistral": mistral.ChatCompletionStreamRequestTypedDict,
}
EXTENSIONS = {
    "anthropic": {"temperature", "top_p"},  # The SDK has dropped these; older models take them.
    "deepseek": {"thinking", "reasoning_content"},
    "google": {"extra_content"},
    "moonshot": {"thinking", "reasoning_content"},
    "openrouter": {"reasoning", "reasoning_content", "reasoning_details", "cache_control"},
    "xai": {"reasoning_content"},
}
"""The keys that a vendor's documentation adds to the types that it is checked against."""
EVENTS = {
    ("openai", "openai-completions"): ChatCompletionChunk,
    ("openai", "openai-responses"): ResponseStreamEvent,
    ("anthropic", "anthropic-messages"): anthropic.types.RawMessageStreamEvent,
    ("mistral", "openai-completions"): mistral.CompletionChunk,
    ("ollama", "ollama"): ollama.ChatResponse,
}


def request_complaints(vendor, api, body):
    if api == "ollama":
        ollama.ChatRequest.model_validate(body)
        return sorted(body.keys() - {*ollama.ChatRequest.model_fields, "truncate", "shift"})
    shape = REQUESTS.get(vendor) or REQUESTS[api]
    return list(_mismatches(body, shape, "request", EXTENSIONS.get(vendor, ())))


def check_event(vendor, api, piece):
    """Raises `pydantic.ValidationError` for a piece of a stream that the SDK would not read."""
    data = piece.rpartition(b"data: ")[2].strip()
    if (vendor, api) in EVENTS and data not in (b"[DONE]", b'{"type": "ping"}'):
        _adapter(vendor, api).validate_python(json.loads(data))


@functools.cache
def _adapter(vendor, api):
    return pydantic.TypeAdapter(EVENTS[vendor, api])


@functools.cache
def _keys(shape):
    hints = typing_extensions.get_type_hints(shape, include_extras=True)
    marks = {key: typing.get_origin(hint) for key, hint in hints.items()}
    required = {
        key
        for key, mark in marks.items()
        if mark is typing_extensions.Required
        or (shape.__module__.startswith("mistral") and mark is not typing_extensions.NotRequired)
    }
    return typing_extensions.get_type_hints(shape), required


def _mismatches(value, shape, path, extensions):
    origin, arguments = typing.get_origin(shape), typing.get_args(shape)
    if hasattr(shape, "__value__"):  # An alias, which may be generic.
        inner = shape.__value__[arguments] if arguments else shape.__value__
        yield from _mismatches(value, inner, path, extensions)
    elif origin in (typing.Annotated, typing_extensions.Required, typing_extensions.NotRequired):
        yield from _mismatches(value, arguments[0], path, extensions)
    elif origin in (typing.Union, types.UnionType):
        if all(any(_mismatches(value, option, path, extensions)) for option in arguments):
            yield f"{path} fits none of its types: {str(value)[:300]}"
    elif origin in (typing.Literal, typing_extensions.Literal):
        if value not in arguments:
            yield f"{path} is {value!r}, not one of {arguments}"
    elif typing_extensions.is_typeddict(shape) and isinstance(value, dict):
        hints, required = _keys(shape)
        if "schema_definition" in hints:  # Mistral's name in Python for the key `schema`.
            value = {"schema_definition" if k == "schema" else k: v for k, v in value.items()}
        yield from (f"{path} lacks {key}" for key in required - value.keys())
        for key, member in value.items():
            if key in hints:
                yield from _mismatches(member, hints[key], f"{path}.{key}", extensions)
            elif key not in extensions:
                yield f"{path} has the unknown key {key}"
    elif origin in (list, collections.abc.Iterable, collections.abc.Sequence):
        if not isinstance(value, list):
            yield f"{path} is not a list"
            return
        for at, element in enumerate(value):
            yield from _mismatches(element, arguments[0], f"{path}[{at}]", extensions)
    elif shape not in (object, typing.Any):
        kind = {float: int | float}.get(shape, origin or shape)
        if typing_extensions.is_typeddict(kind) or not isinstance(value, kind):
            yield f"{path} is not {shape}"
