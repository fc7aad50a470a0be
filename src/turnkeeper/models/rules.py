"""What each provider and model accepts, as a table. Pure.

A model's rules are the defaults, then every row of `_TABLE` that matches it, in order, then its
`compat` settings. No other module asks which provider or model it is talking to.
"""

import re
from collections.abc import Mapping
from typing import Any, Literal

import msgspec
from msgspec.structs import asdict, replace

from turnkeeper.config.schema import Compat

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
"""From the least thinking to the most."""


class Rules(msgspec.Struct, frozen=True):
    """The defaults suit an unknown server. A wrong guess costs one refused request.

    The fields that `Compat` also has mean what they do there.
    """

    # The model
    supports_tools: bool = True
    supports_images: bool = True
    reasoning: bool = True
    max_output_tokens: int | None = None
    id_prefix: str = ""
    """Put before an id that has no slash."""

    # Thinking
    thinks: Literal["on_request", "by_default", "always"] = "on_request"
    thinking_format: str = "openai"
    """One of `Compat`'s, or on Anthropic's API `adaptive`. Any other means a budget there."""
    thinking_off: str | None = None
    """On Anthropic's API, the type of `thinking` that turns it off."""
    supports_reasoning_effort: bool = True
    supported_reasoning_efforts: tuple[str, ...] = ("low", "medium", "high", "xhigh")
    reasoning_effort_map: Mapping[str, str] = {}
    tools_exclude: Literal["effort", "thinking"] | None = None
    """What cannot be in a request that has tools: a named effort, or any thinking at all."""
    asks_for_encrypted_reasoning: bool = False
    binds_thinking: bool = False
    """Whether a signature is valid only after the same prompt, tools and messages."""

    # Settings
    max_tokens_field: str = "max_tokens"
    supports_temperature: bool = True
    temperature_while_thinking: bool = True
    has_tool_choice: bool = True
    forces_calls: Literal["always", "unless_thinking", "never"] = "always"
    supports_json_schema_response_format: bool = True
    output_schema_profile: Literal["any", "closed", "strict"] = "any"
    schema_is_a_grammar: bool = True
    """Whether an output schema only constrains decoding, so that the model neither reads it nor
    can call a tool beside it."""
    supports_usage_in_streaming: bool = True
    supports_store: bool = True
    supports_prompt_cache_key: bool = False
    cache_control_format: str | None = None
    fields: Mapping[str, Any] = {}
    """Sent with every request."""
    may_cut_prompts: bool = True
    """Whether the server might drop part of a long prompt, and answer the rest."""

    # Tools
    supports_strict_mode: bool = True
    tool_schema_profile: str = "inlined"
    unsupported_tool_schema_keywords: tuple[str, ...] = ()
    call_ids: str = r"[A-Za-z0-9_-]{1,40}"
    new_call_id: str = "{digest}"
    """The form of an id that replaces one which does not match `call_ids`, or is a repeat."""
    requires_mistral_tool_ids: bool = False
    stand_in_signature: str | None = None
    """For a step's first call, where that must be signed and another model made it."""

    # History
    supports_developer_role: bool = False
    requires_alternating_roles: bool = False
    requires_assistant_after_tool_result: bool = False
    requires_reasoning_content_on_assistant_messages: bool = False
    requires_string_content: bool = False
    requires_thinking_as_text: bool = False
    requires_tool_result_name: bool = False
    strict_message_keys: bool = False

    # Pictures and documents
    image_types: tuple[str, ...] = ("image/jpeg", "image/png", "image/gif", "image/webp")
    max_images: int = 50
    media_in_results: bool = False
    """Whether a tool's result can hold them. If not, they follow it in a user's message."""
    pdf_part: Literal["file", "image_url", "document_url"] | None = "file"
    """How Chat Completions spells a PDF. On any API, `None` means that the model reads none."""
    may_ignore_pdfs: bool = False
    """Whether the server might skip a PDF without a word, as llama-server does on Anthropic's API.
    It is then sent one only if the config says that the model sees."""

    def is_thinking(self, level: str | None) -> bool:
        """Whether the model thinks when it is sent this thinking level."""
        if self.thinks == "always":
            return True
        return self.thinks == "by_default" if level is None else level != "off"

    def effort(self, level: str | None) -> str | None:
        """The supported effort nearest to a thinking level, or `None` to name none."""
        if level is None or not self.supports_reasoning_effort:
            return None
        if level in self.reasoning_effort_map:
            return self.reasoning_effort_map[level]
        supported = self.supported_reasoning_efforts
        if level == "off" and "none" in supported:
            return "none"
        if level == "off" and self.thinks == "always":
            level = "minimal"
        if level not in EFFORTS:
            return level if level in supported else None
        # Of two that are as near, the higher.
        thinking = [effort for effort in reversed(EFFORTS[1:]) if effort in supported]
        wanted = EFFORTS.index(level)
        return min(thinking, key=lambda effort: abs(EFFORTS.index(effort) - wanted), default=None)


def _row(where: str, models: str = "", **changes: Any) -> tuple[set[str], str, dict[str, Any]]:
    """`where` lists providers and APIs, or is `*`. `models` matches the start of an id."""
    return set(where.split()), models, changes


_LOW_TO_HIGH = ("low", "medium", "high")
_STILL_PICTURES = ("image/jpeg", "image/png")
_GPT = "openai azure other"
_GPT_WITHOUT_NONE = r"gpt-[5-9].*-pro|gpt-(6-astra|6\.1-sol|6\.[2-9])"
_CLAUDE = r"claude-[a-z]+-"

_TABLE = (
    # APIs
    _row("openai-responses", asks_for_encrypted_reasoning=True, call_ids=r"[A-Za-z0-9_-]{1,64}"),
    _row(
        "anthropic-messages",
        binds_thinking=True,
        cache_control_format="anthropic",
        forces_calls="unless_thinking",
        may_ignore_pdfs=True,
        media_in_results=True,
        supports_json_schema_response_format=False,
        temperature_while_thinking=False,
    ),
    _row(
        "ollama", forces_calls="never", has_tool_choice=False, media_in_results=True, pdf_part=None
    ),
    _row("anthropic openai azure google deepseek moonshot mistral groq xai", may_cut_prompts=False),
    _row("openai azure openrouter groq", output_schema_profile="strict"),
    _row("anthropic-messages google mistral xai", output_schema_profile="closed"),
    # OpenAI
    _row(
        "openai azure",
        max_tokens_field="max_completion_tokens",
        schema_is_a_grammar=False,
        tool_schema_profile="references",
    ),
    _row("openai", supports_prompt_cache_key=True),
    _row("openai/openai-responses azure/openai-responses", media_in_results=True),
    _row("openai-responses", supports_developer_role=True),
    _row("azure/openai-completions", pdf_part=None),
    _row("*", r"gpt-[34]|chatgpt|gpt-5.*-chat", reasoning=False),
    _row("*", r"gpt-3|gpt-4(-0|$)", supports_images=False),
    _row("*", r"gpt-3|gpt-4(-|$)", supports_json_schema_response_format=False),
    _row(
        _GPT,
        r"gpt-[5-9]|o\d",
        max_tokens_field="max_completion_tokens",
        supported_reasoning_efforts=_LOW_TO_HIGH,
        temperature_while_thinking=False,
        thinks="always",
    ),
    _row(_GPT, r"gpt-[4-9]|o\d", output_schema_profile="strict", schema_is_a_grammar=False),
    _row(_GPT, r"gpt-5(-|$)", supported_reasoning_efforts=EFFORTS[1:5]),
    _row(_GPT, r"gpt-5\.\d|gpt-[6-9]", supported_reasoning_efforts=("none", *EFFORTS[2:6])),
    _row(_GPT, r"gpt-5\.1", supported_reasoning_efforts=("none", *_LOW_TO_HIGH)),
    _row(_GPT, r"gpt-5\.[1-4]", thinks="on_request"),
    _row(_GPT, r"gpt-5\.[5-9]|gpt-[6-9]", thinks="by_default"),
    _row(_GPT, r"gpt-5\.[6-9]|gpt-[6-9]", supported_reasoning_efforts=("none", *EFFORTS[2:])),
    _row(_GPT, _GPT_WITHOUT_NONE, supported_reasoning_efforts=EFFORTS[2:], thinks="always"),
    _row(_GPT, r"gpt-5(\.[1-5])?-pro", supported_reasoning_efforts=EFFORTS[3:6]),
    _row(_GPT, r"gpt-5-pro", supported_reasoning_efforts=("high",)),
    _row(
        "openai/openai-completions azure/openai-completions",
        r"gpt-5\.[46-9]|gpt-[6-9]",
        tools_exclude="thinking",
    ),
    _row("openai/openai-completions azure/openai-completions", r"gpt-5\.5", tools_exclude="effort"),
    # Claude. Beyond twenty pictures, each may be only 2,000 pixels wide.
    _row("*", "claude-", binds_thinking=True, max_images=20, max_output_tokens=32_000),
    _row("*", "claude-", forces_calls="unless_thinking", temperature_while_thinking=False),
    _row("*", "claude-3", max_output_tokens=4096, reasoning=False),
    _row("anthropic-messages", "claude-", may_ignore_pdfs=False, tool_schema_profile="references"),
    _row("anthropic", may_ignore_pdfs=False),
    _row(
        "anthropic-messages",
        _CLAUDE + r"(4[-.][5-9]|[5-9])\b",
        schema_is_a_grammar=False,
        supports_json_schema_response_format=True,
    ),
    _row(
        "anthropic-messages",
        _CLAUDE + r"(4[-.][6-9]|[5-9])\b|claude-(fable|mythos)",
        forces_calls="always",
        supported_reasoning_efforts=(*_LOW_TO_HIGH, "max"),
        thinking_format="adaptive",
    ),
    _row(
        "*",
        _CLAUDE + r"(4[-.][7-9]|[5-9])\b|claude-(fable|mythos)",
        supported_reasoning_efforts=EFFORTS[2:],
        supports_temperature=False,
    ),
    _row("*", _CLAUDE + r"[5-9]\b", thinking_off="disabled", thinks="by_default"),
    _row("*", r"claude-sonnet-5[-.]5\b", thinking_off="between_tools"),
    _row(
        "*",
        r"claude-(fable|mythos|opus-5[-.][5-9]\b|sonnet-5[-.][6-9]\b|(opus|sonnet)-[6-9])",
        thinking_off=None,
        thinks="always",
    ),
    _row(
        "*",
        r"claude-((opus|sonnet)-5[-.][5-9]\b|(fable|mythos)-5[-.][1-9]\b|[a-z]+-[6-9])",
        forces_calls="never",
    ),
    # Gemini
    _row("*", "gemini-", tool_schema_profile="gemini"),
    _row(
        "google",
        image_types=(*_STILL_PICTURES, "image/webp", "image/heic", "image/heif"),
        pdf_part="image_url",
        stand_in_signature="skip_thought_signature_validator",
        supported_reasoning_efforts=_LOW_TO_HIGH,
        thinks="always",
        tool_schema_profile="gemini",
    ),
    _row(
        "google",
        r"gemini-2\.5-flash",
        supported_reasoning_efforts=("none", *_LOW_TO_HIGH),
        thinks="by_default",
    ),
    _row("google", r"gemini-3(\.[0-6])?-flash", supported_reasoning_efforts=EFFORTS[1:5]),
    _row("google", r"gemini-[3-9]", schema_is_a_grammar=False),
    # DeepSeek and Moonshot
    _row(
        "deepseek moonshot",
        pdf_part=None,
        requires_reasoning_content_on_assistant_messages=True,
        supported_reasoning_efforts=("low", "high", "max"),
        supports_json_schema_response_format=False,
        thinking_format="deepseek",
        thinks="by_default",
    ),
    _row("deepseek", forces_calls="unless_thinking", supports_images=False),
    _row("deepseek", r".*(vision|-vl)", supports_images=True),
    _row("deepseek", "deepseek-chat", thinks="on_request"),
    _row(
        "moonshot",
        call_ids=r"functions\.[\w-]+:\d+",
        forces_calls="never",
        new_call_id="functions.{name}:{number}",
        supports_reasoning_effort=False,
        supports_temperature=False,
    ),
    _row("moonshot", r"moonshot-v1|kimi-k2-(0|turbo)", reasoning=False, supports_temperature=True),
    _row(
        "moonshot",
        r"kimi-k[3-9]",
        supports_reasoning_effort=True,
        thinking_format="openai",
        thinks="always",
    ),
    # Mistral, Groq and xAI
    _row(
        "mistral",
        max_images=8,
        pdf_part="document_url",
        requires_assistant_after_tool_result=True,
        requires_mistral_tool_ids=True,
        supported_reasoning_efforts=("none", "high"),
        supports_usage_in_streaming=False,
    ),
    _row("mistral", r"(?!mistral-(small|medium)-(latest|2[6-9]|3[-.]5))", reasoning=False),
    _row(
        "groq",
        max_images=5,
        max_tokens_field="max_completion_tokens",
        pdf_part=None,
        reasoning=False,
        supports_images=False,
        supports_json_schema_response_format=False,
        supports_usage_in_streaming=False,
    ),
    _row("groq", r"llama-4|qwen3\.", supports_images=True),
    _row(
        "groq",
        "gpt-oss",
        reasoning=True,
        supported_reasoning_efforts=_LOW_TO_HIGH,
        supports_json_schema_response_format=True,
        thinks="always",
    ),
    _row(
        "groq",
        "qwen",
        fields={"reasoning_format": "parsed"},
        reasoning=True,
        supported_reasoning_efforts=("none",),
        thinks="by_default",
    ),
    _row("groq", r"qwen3\.[89]", supported_reasoning_efforts=("none", *_LOW_TO_HIGH)),
    _row(
        "xai",
        image_types=_STILL_PICTURES,
        pdf_part=None,
        reasoning=False,
        schema_is_a_grammar=False,
        supports_strict_mode=False,
    ),
    _row(
        "xai",
        r"grok-4\.[34]\b",
        reasoning=True,
        supported_reasoning_efforts=("none", *_LOW_TO_HIGH),
        thinks="by_default",
    ),
    _row(
        "xai",
        r"grok-(4\.[5-9]|[5-9])\b",
        reasoning=True,
        supported_reasoning_efforts=_LOW_TO_HIGH,
        thinks="always",
    ),
    # OpenRouter
    _row(
        "openrouter",
        id_prefix="openrouter/",
        supported_reasoning_efforts=EFFORTS[1:6],
        thinking_format="openrouter",
    ),
    _row("openrouter", "claude-", cache_control_format="anthropic"),
)


def rules_for(provider: str, api: str, model_id: str, compat: Compat) -> Rules:
    """The rules of one model. `provider` is a hosted one's name, or `other`."""
    places = {"*", provider, api, f"{provider}/{api}"}
    name = model_id.rpartition("/")[2].lower()  # Routers put the maker first.
    found: dict[str, Any] = {}
    for where, models, changes in _TABLE:
        if where & places and re.match(models, name):
            found |= changes
    found |= {key: value for key, value in asdict(compat).items() if value is not None}
    rules = Rules(**found)
    if rules.requires_string_content or rules.strict_message_keys:
        rules = replace(rules, cache_control_format=None)  # Its marks go on content parts.
    if rules.requires_string_content:
        rules = replace(rules, supports_images=False, pdf_part=None)
    return rules
