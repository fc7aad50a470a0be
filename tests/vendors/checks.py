"""What each provider refuses. Every check yields the complaints that a request would earn.

These are written from the providers' documentation and SDKs, and share nothing with the product's
own table. Where the sources are unsure, a check takes the stricter reading.
"""

import hashlib
import json
import re

NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
GEMINI_KEYWORDS = {
    "type", "description", "enum", "properties", "required", "additionalProperties", "items",
    "prefixItems", "minItems", "maxItems", "minimum", "maximum", "anyOf", "format",
}  # fmt: skip
SKIP_SIGNATURE = "skip_thought_signature_validator"
GPT_EFFORTS = {
    "gpt-5": {"minimal", "low", "medium", "high"},
    "gpt-5.5": {"none", "low", "medium", "high", "xhigh"},
    "gpt-5.6": {"none", "low", "medium", "high", "xhigh", "max"},
    "gpt-6.2": {"low", "medium", "high", "xhigh", "max"},
    "gpt-4.1": set(),
}


def complaints(vendor, api, body, issued):
    """`issued` has the opaque state that this server gave out, and what each belongs to."""
    yield from APIS[api](body, issued)
    if vendor:
        yield from VENDORS[vendor](body, api, issued)


def signature_of(body, messages):
    """Anthropic's signature for thinking that follows `messages`: it covers all before it."""
    blocks = [(m["role"], _unmarked(block)) for m in messages for block in m["content"]]
    covered = [body["model"], [*map(_unmarked, body.get("system", ()))], body.get("tools"), blocks]
    return hashlib.sha256(json.dumps(covered).encode()).hexdigest()


# What every server of an API refuses


def chat_completions(body, issued):
    waiting = []
    for message in body["messages"]:
        if message["role"] == "tool":
            if message.get("tool_call_id") not in waiting:
                yield "A message with role 'tool' must answer a preceding message with tool_calls."
            else:
                waiting.remove(message["tool_call_id"])
            if _parts(message) - {"text"}:
                yield "A message with role 'tool' can hold only text."
            continue
        if waiting:
            yield f"These calls have no result: {waiting}."
        waiting = [call["id"] for call in message.get("tool_calls", ())]
        if not waiting and not message["content"]:
            yield f"A message with role '{message['role']}' is empty."
    if waiting:
        yield f"These calls have no result: {waiting}."
    calls = _calls(body)
    yield from _unique([call["id"] for call in calls])
    tools = [tool["function"] for tool in body.get("tools", ())]
    yield from _names([*tools, *(call["function"] for call in calls)])
    yield from _tools([tool["parameters"] for tool in tools], body)


def responses(body, issued):
    if body.get("store") is not False:
        yield "This account stores nothing, so store must be false."
    if body.get("max_output_tokens", 16) < 16:
        yield "max_output_tokens must be at least 16."
    items, calls, outputs = body["input"], [], []
    sent_ids = {item.get("id") for item in items}
    for item, after in zip(items, [*items[1:], {}], strict=True):
        if item["type"] == "reasoning":
            model, following = issued.get(item.get("encrypted_content"), (None, None))
            if model != body["model"]:
                yield f"The encrypted content for item {item['id']} could not be verified."
            elif after.get("id") != following:
                yield f"Item {item['id']} was provided without its required following item."
        elif issued.get(item.get("id")) not in sent_ids | {None}:
            yield f"Item {item['id']} was provided without its required 'reasoning' item."
        if item["type"] == "function_call":
            calls.append(item["call_id"])
            yield from _names([item])
        elif item["type"] == "function_call_output":
            outputs.append(item["call_id"])
            if item["call_id"] not in calls:
                yield f"No call was found for the output {item['call_id']}."
    if sorted(calls) != sorted(outputs) or any(len(each) > 64 for each in calls):
        yield "Each call needs an id of at most 64 characters, and one output."
    yield from _unique(calls)
    yield from _names(body.get("tools", ()))
    yield from _tools([tool["parameters"] for tool in body.get("tools", ())], body)


def messages(body, issued):
    waiting, ids = [], []
    for message in body["messages"]:
        blocks = message["content"]
        answered = [block.get("tool_use_id") for block in blocks[: len(waiting)]]
        results = [block for block in blocks if block["type"] == "tool_result"]
        if sorted(map(str, answered)) != sorted(waiting) or len(results) != len(waiting):
            yield "Each tool_use needs a tool_result at the start of the next message."
        calls = [block for block in blocks if block["type"] == "tool_use"]
        waiting = [call["id"] for call in calls]
        ids += waiting
        yield from _names(calls)
        if not blocks or any(
            b["type"] == "text" and not b["text"].strip() for b in _blocks(blocks)
        ):
            yield "Content must not be empty, or only white space."
    if waiting or not all(map(NAME.fullmatch, ids)):
        yield "Each tool_use needs an id of letters, digits, _ and -, and a tool_result."
    yield from _unique(ids)
    yield from _names(body.get("tools", ()))
    yield from _tools([tool["input_schema"] for tool in body.get("tools", ())], body)
    if json.dumps(body).count('"cache_control":') > 4:
        yield "At most 4 blocks may have cache_control."


def ollama_chat(body, issued):
    if "tool_choice" in body:
        yield "There is no tool_choice here: it would be ignored."
    yield from _tools([tool["function"]["parameters"] for tool in body.get("tools", ())], body)


APIS = {
    "openai-completions": chat_completions,
    "openai-responses": responses,
    "anthropic-messages": messages,
    "ollama": ollama_chat,
}


# What each vendor adds


def openai(body, api, issued, model=None):
    efforts = GPT_EFFORTS[model or body["model"]]
    effort = body.get("reasoning_effort") or body.get("reasoning", {}).get("effort")
    if effort and effort not in efforts:
        yield f"Unsupported value: this model has no effort '{effort}'."
    if efforts and effort != "none" and body.keys() & {"temperature", "top_p"}:
        yield "Unsupported parameter: 'temperature' needs the effort 'none'."
    if api == "openai-responses":
        if body.get("include") and not efforts:
            yield "Encrypted content is not supported with this model."
        if any(tool.get("strict") is not False for tool in body.get("tools", ())):
            yield "A strict tool must require every property."
        answer = body.get("text", {}).get("format")
    else:
        if efforts and "max_tokens" in body:
            yield "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."
        allowed = {"gpt-5.5": (None, "none"), "gpt-5.6": ("none",), "gpt-6.2": ()}.get(
            body["model"]
        )
        if body.get("tools") and allowed is not None and effort not in allowed:
            yield "To use function tools, use /v1/responses or set reasoning_effort to 'none'."
        if any(len(call["id"]) > 40 for call in _calls(body)):
            yield "A call's id is longer than 40 characters."
        yield from _only(body, {"text", "image_url", "file"}, "reasoning_content", "extra_content")
        answer = body.get("response_format", {}).get("json_schema")
    if answer:
        yield from _closed(answer["schema"], all_required=True)


def azure(body, api, issued):
    yield from openai(body, api, issued, "gpt-4.1")
    if "max_tokens" in body:
        yield "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."
    if api == "openai-completions":
        yield from _only(body, {"text", "image_url"})


def anthropic(body, api, issued):
    generation = float(re.search(r"\d-\d", body["model"])[0].replace("-", "."))
    thinking, output = body.get("thinking", {}), body.get("output_config", {})
    kinds = {4.5: "enabled disabled", 4.6: "adaptive disabled", 5.5: "adaptive between_tools"}
    efforts = {4.5: "", 4.6: "low medium high max", 5.5: "low medium high xhigh max"}
    always_thinks = "opus" in body["model"] and generation >= 5.5
    if thinking and thinking["type"] not in ("adaptive" if always_thinks else kinds[generation]):
        yield f"thinking.type '{thinking['type']}' is not supported by this model."
    if "effort" in output and output["effort"] not in efforts[generation].split():
        yield f"output_config.effort: '{output['effort']}' is not supported by this model."
    has_budget = thinking.get("type") == "enabled"
    if has_budget and not 1024 <= thinking["budget_tokens"] < body["max_tokens"]:
        yield "budget_tokens must be from 1024 to below max_tokens."
    sampling = body.keys() & {"temperature", "top_p"}
    thinks = thinking.get("type") in ("enabled", "adaptive")
    if sampling and (generation >= 4.7 or thinks or len(sampling) > 1):
        yield "temperature is not accepted here."
    is_forced = body.get("tool_choice", {}).get("type") in ("any", "tool")
    if is_forced and (has_budget or generation >= 5.5):
        yield "A forced tool_choice is not accepted here."
    if "format" in output:
        yield from _closed(output["format"]["schema"], all_required=False)
    turns = body["messages"]
    for at, message in enumerate(turns):
        for block in message["content"]:
            if block["type"] == "thinking" and block["signature"] != signature_of(body, turns[:at]):
                yield f"messages.{at}: Invalid `signature` in `thinking` block."
    asked = max(at for at, m in enumerate(turns) if m["role"] == "user" and _is_asking(m))
    if has_budget and turns[asked + 1 :] and turns[asked + 1]["content"][0]["type"] != "thinking":
        yield "With thinking on, a tool loop must have started with a thinking block."
    blocks = [block for message in turns for block in _blocks(message["content"])]
    kinds = [block["source"]["media_type"] for block in blocks if block["type"] == "image"]
    if len(kinds) > 20 or set(kinds) - {"image/jpeg", "image/png", "image/gif", "image/webp"}:
        yield "There are too many large pictures, or one of an unknown type."


def google(body, api, issued):
    yield from _only(body, {"text", "image_url"}, "reasoning_content", "reasoning_details")
    if body.get("reasoning_effort") in ("none", "minimal", "xhigh", "max"):
        yield "This model has no such reasoning effort."
    if "data:image/gif" in json.dumps(body):
        yield "Unsupported MIME type: image/gif."
    for message in body["messages"]:
        for call in message.get("tool_calls", ())[:1]:
            signature = call.get("extra_content", {}).get("google", {}).get("thought_signature")
            if signature != SKIP_SIGNATURE and signature not in issued:
                yield "A function call is missing a thought_signature."
    for tool in body.get("tools", ()):
        for node in _nodes(tool["function"]["parameters"]):
            is_typed = isinstance(node.get("type"), str) or "anyOf" in node
            if node.keys() - GEMINI_KEYWORDS or not is_typed or node.get("type") == "null":
                yield f"function_declarations: cannot read {node}."


def deepseek(body, api, issued):
    thinks = body.get("thinking", {}).get("type") != "disabled"
    yield from _only(body, {"text"}, "extra_content", "reasoning_details")
    yield from _without(body, "max_completion_tokens", "response_format")
    if body.get("reasoning_effort", "low") not in ("low", "high", "max"):
        yield "This model has no such reasoning effort."
    if thinks and body.get("tool_choice", "auto") not in ("auto", "none"):
        yield "Thinking mode does not take this tool_choice."
    replies = [message for message in body["messages"] if message["role"] == "assistant"]
    if thinks and not all(reply.get("reasoning_content") for reply in replies):
        yield "In thinking mode, reasoning_content must be passed back."


def moonshot(body, api, issued):
    yield from _only(body, {"text", "image_url"}, "extra_content", "reasoning_details")
    if body.get("temperature", 1) != 1 or body.get("tool_choice", "auto") not in ("auto", "none"):
        yield "Only the temperature 1, and no forced call, is allowed for this model."
    is_k3 = "k3" in body["model"]
    if body.get("reasoning_effort") not in (None, *(("low", "high", "max") if is_k3 else ())):
        yield "This model has no such reasoning effort."
    if is_k3 and body.get("thinking", {}).get("type") == "disabled":
        yield "This model always thinks."
    if any(m.get("tool_calls") and not m.get("reasoning_content") for m in body["messages"]):
        yield "reasoning_content is missing in a message with calls."
    if not all(re.fullmatch(r"functions\.[\w-]+:\d+", call["id"]) for call in _calls(body)):
        yield "A call's id must look like functions.name:0."
    for tool in body.get("tools", ()):
        if any("enum" in n and "type" not in n for n in _nodes(tool["function"]["parameters"])):
            yield "An enum needs a type."


def mistral(body, api, issued):
    parts = {"text", "image_url", "document_url"}
    yield from _only(body, parts, "reasoning_content", "extra_content", "reasoning_details")
    yield from _without(body, "stream_options", "max_completion_tokens", "reasoning_effort")
    if not all(re.fullmatch(r"[A-Za-z0-9]{9}", call["id"]) for call in _calls(body)):
        yield "A call's id must be nine letters or digits."
    if "tool user" in " ".join(message["role"] for message in body["messages"]):
        yield "Unexpected role 'user' after role 'tool'."
    if json.dumps(body).count("data:image/") > 8:
        yield "There are more than 8 pictures."


def groq(body, api, issued):
    yield from _only(body, set(), "reasoning_content", "extra_content", "reasoning_details")
    is_qwen = "qwen" in body["model"]
    efforts = ("none", "default") if is_qwen else ("low", "medium", "high")
    if body.get("reasoning_effort") not in (None, *efforts):
        yield "This model has no such reasoning effort."
    if body.get("reasoning_format") != ("parsed" if is_qwen else None):
        yield "Qwen needs reasoning_format, or its tags are in the text; gpt-oss refuses it."
    if answer := body.get("response_format"):
        if is_qwen or body.get("tools"):
            yield "json_schema needs a model that has it, and no tools."
        yield from _closed(answer["json_schema"]["schema"], all_required=True)


def xai(body, api, issued):
    yield from _only(body, {"text", "image_url"}, "extra_content", "reasoning_details")
    if body.get("reasoning_effort", "low") not in ("low", "medium", "high"):
        yield "This model has no such reasoning effort."
    if "data:image/gif" in json.dumps(body):
        yield "GIF is not supported."


def openrouter(body, api, issued):
    if "/" not in body["model"]:
        yield f"{body['model']} is not a valid model ID."
    marks = json.dumps(body).count('"cache_control":')
    if marks > 4 or ("claude" in body["model"] and not marks):
        yield "Claude is cached only with from one to four cache_control marks."
    for message in body["messages"]:
        details = message.get("reasoning_details")
        if details and issued.get(json.dumps(details, sort_keys=True)) != body["model"]:
            yield "Invalid `signature` in `thinking` block."


def ollama(body, api, issued):
    if body.get("truncate") is not False:
        yield "History that does not fit would be dropped."
    if '"$ref"' in json.dumps(body.get("tools")):
        yield "A reference in a tool's parameters would be lost."


VENDORS = {
    check.__name__: check
    for check in (
        openai, azure, anthropic, google, deepseek, moonshot, mistral, groq, xai, openrouter, ollama
    )
}  # fmt: skip


def _calls(body):
    return [call for message in body["messages"] for call in message.get("tool_calls", ())]


def _parts(message):
    content = message.get("content")
    return {part["type"] for part in content} if isinstance(content, list) else set()


def _blocks(blocks):
    return [inner for block in blocks for inner in block.get("content", [block])]


def _is_asking(message):
    return any(block["type"] != "tool_result" for block in message["content"])


def _unmarked(block):
    return {key: value for key, value in block.items() if key != "cache_control"}


def _unique(ids):
    if len(set(ids)) < len(ids):
        yield "The ids of calls must be unique."


def _names(named):
    yield from (
        f"{n['name']!r} is not a valid name." for n in named if not NAME.fullmatch(n["name"])
    )


def _without(body, *fields):
    yield from (f"Extra inputs are not permitted: {field}." for field in fields if field in body)


def _only(body, parts, *unknown_keys):
    for message in body["messages"]:
        if unknown := _parts(message) - parts:
            yield f"Unknown content of type {unknown}."
        for holder in (message, *message.get("tool_calls", ())):
            yield from _without(holder, *unknown_keys)


def _nodes(schema):
    yield schema
    children = [*schema.get("properties", {}).values(), *schema.get("$defs", {}).values()]
    for child in (*children, *schema.get("anyOf", ()), schema.get("items")):
        if isinstance(child, dict):
            yield from _nodes(child)


def _tools(schemas, body):
    if body.get("tools") == [] or ("tool_choice" in body and not schemas):
        yield "There must be at least one tool here."
    for schema in schemas:
        if schema.get("type") != "object" or schema.keys() & {"anyOf", "oneOf", "allOf", "$ref"}:
            yield "Invalid schema for function: its root must be one object."
        for node in _nodes(schema):
            if node.get("type") == "array" and not isinstance(node.get("items"), dict):
                yield "Invalid schema for function: an array is missing items."
            if "$ref" in node and node["$ref"].rpartition("/")[2] not in schema.get("$defs", ()):
                yield "Invalid schema for function: a reference leads nowhere."


def _closed(schema, *, all_required):
    if schema.get("type") != "object":
        yield "The answer's schema must be an object."
    for node in _nodes(schema):
        if node.keys() & {"minLength", "maxLength", "uniqueItems", "minimum", "default", "oneOf"}:
            yield f"The answer's schema has a keyword that is not permitted: {node}."
        if node.get("type") == "object":
            is_whole = not all_required or {*node.get("required", ())} == {*node["properties"]}
            if node.get("additionalProperties") is not False or not is_whole:
                yield "Each object of the answer must be closed, and its properties required."
