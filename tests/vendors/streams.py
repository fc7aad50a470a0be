"""A scripted answer, streamed as each provider streams it."""

import json
import re
from dataclasses import dataclass

from tests.vendors.checks import signature_of

AFTER_TEXT = object()
"""Marks the place in a stream where it may be held or dropped."""


@dataclass
class Asked:
    """The request that a stream answers."""

    vendor: str | None
    body: dict
    number: int
    tokens: int
    issued: dict
    """The opaque state that the server has given out, and what each belongs to."""


def sse(**event):
    return b"data: %b\n\n" % json.dumps(event).encode()


def chat_completions(say, asked):
    vendor, number, model = asked.vendor, asked.number, asked.body["model"]
    head = {
        "id": f"reply-{number}",
        "object": "chat.completion.chunk",
        "created": 1,
        "model": model,
    }

    def chunk(finish=None, **delta):
        return sse(**head, choices=[{"index": 0, "delta": delta, "finish_reason": finish}])

    yield chunk(role="assistant", content=None)
    yield from (chunk(**delta) for delta in _thinking_deltas(say, asked))
    yield from (chunk(content=word) for word in _words(say))
    yield AFTER_TEXT
    for index, (name, arguments) in enumerate(say.calls):
        ids = {"moonshot": f"functions.{name}:{index}", "mistral": f"{number:05}x{index:03}"}
        call = {"id": ids.get(vendor, f"call_{number}_{index}"), "type": "function"}
        if vendor == "mistral":  # Each call comes whole.
            function = {"name": name, "arguments": "".join(_halves(arguments))}
            yield chunk(tool_calls=[{"index": index, **call, "function": function}])
            continue
        if vendor == "google":  # Each call comes whole, with no index or id. The first is signed.
            call = {"function": {"name": name, "arguments": "".join(_halves(arguments))}}
            if index == 0:
                asked.issued[signature := f"c2lnbmVk{number}"] = model
                call["extra_content"] = {"google": {"thought_signature": signature}}
            yield chunk(tool_calls=[call])
            continue
        yield chunk(
            tool_calls=[{"index": index, **call, "function": {"name": name, "arguments": ""}}]
        )
        for half in _halves(arguments):
            yield chunk(tool_calls=[{"index": index, "function": {"arguments": half}}])
    after_calls = {"google": "stop", "xai": ""}.get(vendor, "tool_calls")
    yield chunk(say.ending or ("length" if say.cut_off else after_calls if say.calls else "stop"))
    output = len(_words(say))
    usage = {"prompt_tokens": asked.tokens, "completion_tokens": output}
    usage["total_tokens"] = asked.tokens + output
    if vendor == "deepseek":
        usage["prompt_cache_hit_tokens"] = say.cached_tokens
    else:
        usage["prompt_tokens_details"] = {"cached_tokens": say.cached_tokens}
    if vendor == "groq":
        yield sse(**head, choices=[], x_groq={"usage": usage})
    elif vendor in (None, "mistral") or asked.body.get("stream_options"):
        yield sse(**head, choices=[], usage=usage)
    yield b"data: [DONE]\n\n"


def _thinking_deltas(say, asked):
    if not say.thinking or asked.vendor in ("openai", "azure", "google"):
        return
    if asked.vendor == "openrouter":
        kind = {"type": "reasoning.text", "index": 0, "format": "anthropic-claude-v1"}
        signed = {"signature": f"c2ln{asked.number}"}
        whole = [{**kind, "text": say.thinking, **signed}]
        asked.issued[json.dumps(whole, sort_keys=True)] = asked.body["model"]
        for half in _halves(say.thinking):
            yield {"reasoning": half, "reasoning_details": [{**kind, "text": half}]}
        yield {"reasoning_details": [kind | signed]}
    elif asked.vendor == "mistral":
        yield {
            "content": [{"type": "thinking", "thinking": [{"type": "text", "text": say.thinking}]}]
        }
    else:
        yield {"reasoning" if asked.vendor == "groq" else "reasoning_content": say.thinking}


def responses(say, asked):
    number, sequence = asked.number, iter(range(1 << 30))

    def event(kind, **fields):
        kind = f"response.{kind}"
        return f"event: {kind}\n".encode() + sse(
            type=kind, sequence_number=next(sequence), **fields
        )

    items = []
    if say.text:
        content = [{"type": "output_text", "text": say.text, "annotations": []}]
        message = {
            "type": "message",
            "id": f"msg_{number}",
            "role": "assistant",
            "content": content,
        }
        items.append(message | {"phase": "commentary" if say.calls else "final_answer"})
    for index, (name, arguments) in enumerate(say.calls):
        ids = {"id": f"fc_{number}_{index}", "call_id": f"call_{number}_{index}"}
        text = "".join(_halves(arguments))
        items.append({"type": "function_call", **ids, "name": name, "arguments": text})
    if say.thinking:
        thought = {"type": "reasoning", "id": f"rs_{number}", "encrypted_content": f"gAAAA{number}"}
        following = items[0]["id"] if items else None
        asked.issued[thought["encrypted_content"]] = (asked.body["model"], following)
        asked.issued |= {item["id"]: thought["id"] for item in items}
        items.insert(0, thought | {"summary": [{"type": "summary_text", "text": say.thinking}]})
    items = [item | {"status": "completed"} for item in items]
    response = {
        "id": f"reply-{number}",
        "object": "response",
        "created_at": 1,
        "model": asked.body["model"],
        "output": [],
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
    }
    yield event("created", response=response | {"status": "in_progress"})
    for index, item in enumerate(items):
        partial = {"content": [], "arguments": "", "encrypted_content": "", "status": "in_progress"}
        begun = item | {key: value for key, value in partial.items() if key in item}
        yield event("output_item.added", output_index=index, item=begun)
        if item["type"] == "message":
            at = {"item_id": item["id"], "output_index": index, "content_index": 0, "logprobs": []}
            yield from (event("output_text.delta", delta=word, **at) for word in _words(say))
            yield AFTER_TEXT
        yield event("output_item.done", output_index=index, item=item)
    if not say.text:
        yield AFTER_TEXT
    reason = say.ending or ("max_output_tokens" if say.cut_off else None)
    status, output = "incomplete" if reason else "completed", len(_words(say))
    usage = {
        "input_tokens": asked.tokens,
        "input_tokens_details": {"cached_tokens": say.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": output,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": asked.tokens + output,
    }
    ending = {"status": status, "incomplete_details": reason and {"reason": reason}}
    yield event(status, response=response | ending | {"output": items, "usage": usage})


def messages(say, asked):
    def event(kind, **fields):
        return f"event: {kind}\n".encode() + sse(type=kind, **fields)

    def block(index, start, *deltas):
        yield event("content_block_start", index=index, content_block=start)
        yield from (event("content_block_delta", index=index, delta=delta) for delta in deltas)
        yield event("content_block_stop", index=index)

    body, number, cached = asked.body, asked.number, say.cached_tokens
    usage = {"input_tokens": asked.tokens - cached, "cache_read_input_tokens": cached}
    head = {"id": f"reply-{number}", "type": "message", "role": "assistant", "model": body["model"]}
    yield event(
        "message_start", message=head | {"content": [], "usage": usage | {"output_tokens": 0}}
    )
    yield event("ping")
    if say.thinking or say.signature:
        signature = signature_of(body, body["messages"]) if asked.vendor else say.signature
        thought = {"type": "thinking_delta", "thinking": say.thinking}
        signed = {"type": "signature_delta", "signature": signature}
        yield from block(0, {"type": "thinking", "thinking": "", "signature": ""}, thought, signed)
    words = [{"type": "text_delta", "text": word} for word in _words(say)]
    yield from block(1, {"type": "text", "text": ""}, *words)
    yield AFTER_TEXT
    for index, (name, arguments) in enumerate(say.calls):
        start = {"type": "tool_use", "id": f"call_{number}_{index}", "name": name, "input": {}}
        halves = [{"type": "input_json_delta", "partial_json": h} for h in _halves(arguments)]
        yield from block(2 + index, start, *halves)
    reason = say.ending or (
        "max_tokens" if say.cut_off else "tool_use" if say.calls else "end_turn"
    )
    yield event("message_delta", delta={"stop_reason": reason}, usage={"output_tokens": len(words)})
    yield event("message_stop")


def ollama_chat(say, asked):
    def line(message, **fields):
        message = {"role": "assistant", **message}
        return json.dumps({"message": message, "done": False, **fields}).encode() + b"\n"

    yield line({"content": "", "thinking": say.thinking})
    yield from (line({"content": word}) for word in _words(say))
    yield AFTER_TEXT
    for index, (name, arguments) in enumerate(say.calls):
        function = {"name": name, "arguments": arguments}
        call = {"id": f"call_{asked.number}_{index}", "function": function}
        yield line({"content": "", "tool_calls": [call]})
    counts = {"prompt_eval_count": asked.tokens, "eval_count": len(_words(say))}
    reason = say.ending or ("length" if say.cut_off else "stop")
    yield line({}, done=True, done_reason=reason, **counts)


STREAMS = {
    "openai-completions": chat_completions,
    "openai-responses": responses,
    "anthropic-messages": messages,
    "ollama": ollama_chat,
}


def _words(say):
    return re.findall(r"\s*\S+|\s+", say.text)


def _halves(arguments):
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return text[: len(text) // 2], text[len(text) // 2 :]
