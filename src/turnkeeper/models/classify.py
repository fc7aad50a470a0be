"""The one reading of a provider's error. Pure.

Statuses mislead: overflow comes as 200, 413 or 500, and lack of credit as 400 or 429. So the words
decide first, in an order that lets each kind claim its look-alikes, and the status decides last.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from types import MappingProxyType
from typing import Literal

import msgspec
from msgspec.structs import replace

from turnkeeper.errors import ModelFault
from turnkeeper.models.error_body import read_complaint
from turnkeeper.models.sizes import read_output_cap, read_sizes
from turnkeeper.patterns import lazy_pattern

Refused = Literal[
    # Parts that a request can do without.
    "output",
    "size",
    "images",
    "no_images",
    "documents",
    "signature",
    "thinking",
    "temperature",
    "tool_choice",
    "output_schema",
    "tools",
    # Spellings that can be corrected.
    "budget_field",
    "call_id",
    "default_thinking",
    "developer_role",
    "include",
    "no_reasoning",
    "no_signature",
    "order",
    "tool_schema",
    "usage_option",
]


class Fault(msgspec.Struct, frozen=True):
    kind: ModelFault
    text: str
    """The provider's own words, which may hold a credential."""
    status: int | None = None
    retry_after_seconds: float | None = None
    waiting_helps: bool = True
    attempted_tokens: int | None = None
    limit_tokens: int | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    refused: Refused | None = None
    """The part of the request without which, or with less of which, it may pass."""
    output_room: int | None = None
    """The largest output budget that would have been accepted."""
    filtered: bool = False
    """Whether a content filter, or the model itself, refused what the messages say."""


def _any(*patterns: str) -> re.Pattern[str]:
    return lazy_pattern("|".join(patterns))


_BILLING = _any(
    r"insufficient[ _](?:\w+[ _])?(?:quota|balance|credits?|funds)",
    r"(?:balance|credits?)[ _](?:is |are |ha(?:s|ve) been )?(?:too low|exhausted|depleted|insuff)",
    r"(?:out of|no|more|enough|any|all available) credits",
    r"payment.required|billing.(?:error|hard|not.active|is not|to be enabled)|arrearage|overdue",
    r"(?:spend(?:ing)?|budget|key|specified api usage) limit|budget (?:has been )?exceeded",
    r"余额不足|欠费|请充值",
)
_QUOTA = _any(r"exceeded your current quota")
_GOOGLE_QUOTA = _any(r"resource.exhausted|gemini|generativelanguage")
_AUTH = _any(
    r"(?:invalid|incorrect|missing|no|wrong|expired|bad)[ _](?:x-|auth )?"
    r"(?:api[ _-]?key|credentials|authentication|(?:bearer|access) token)",
    r"(?:api[ _-]?key|security token)[\w ]{0,28}(?:invalid|not valid|expired|missing|revoked)",
    r"authentication.?(?:error|fail)|unauthori[sz]ed|unauthenticated|permission.(?:error|denied)",
    r"accessdenied",
)
_RATE = _any(
    r"rate.?limit|too many (?:concurrent )?requests|throttl|resource.(?:has been )?exhausted",
    r"(?:tokens|requests).per.(?:sec|min|hour|day)|\b(?:tpm|rpm|tpd|rpd)\b|\bquota|_quota_|usage.limit",
    r"tokens, please wait|限流|频率",
)
_LONG_WAIT = _any(r"per.?(?:day|month)|daily|monthly|weekly")
_NEVER_FITS = _any(r"request too large|limit: 0\b")
_OVERLOADED = _any(
    r"overload|(?:over|at|no|out of) capacity|capacity exceeded|high (?:demand|load|traffic)",
    r"(?:service|temporarily|currently).?unavailable|(?:server|service) (?:is )?(?:too )?busy",
    r"loading model|currently loading|负载|繁忙",
)
_TOO_MUCH = r"(?:too (?:long|large|big|many)|exceed|(?:long|great|larg)er than|overflow|surpass)"
_OVERFLOW = _any(
    rf"context[ _-]?(?:length|window|size|limit).{{0,60}}(?:{_TOO_MUCH}|is full|reached)",
    rf"{_TOO_MUCH}.{{0,60}}(?:context|token limit|(?:model|sequence|input|prompt)[ _]len)",
    r"max(?:imum)?[ _](?:context|prompt|input|sequence|model)[ _](?:len|size|window)",
    r"(?:prompt|input|messages?|conversation|history|request|payload|entity|body)(?:[ _]\w+)?"
    r"(?: \([^)]{0,30}\))?(?: is| are| was)?[ _]too[ _](?:long|large|big)",
    rf"(?:prompt|input|total|message|sequence)[ _]?(?:token|length).{{0,60}}{_TOO_MUCH}",
    r"(?:less than|within|fit in) the (?:model's )?context|content'?: string too long",
    r"(?:prompt|input|tokens) exceeds? (?:the )?(?:\w+ )?(?:max|limit)|tokens?.limit.(?:exc|reach)",
    r"too many (?:\w+ ){0,2}tokens|context.{0,5}overflow|reduce the length|range of input length",
    r"`inputs`.{0,40}must (?:be <=|have less)|max_tokens must be at least 1, got -",
    r"(?:上下文|输入|prompt).{0,12}(?:超长|过长|超出|超过)|超[过出].{0,12}(?:上下文|最大长度)",
)
_OUTPUT_FIELD = _any(r"max.?(?:completion.?|output.?|new.?)?tokens|maximum tokens you requested")
_OUTPUT_TOO_LARGE = _any(rf"{_TOO_MUCH}|\d > \d|at most|less than|<=|range|above maximum")
_ABOUT_INPUT = _any(r"\b(?:inputs?|prompt|messages)\b|context.length.exceeded|got -")
_NOT_FOUND = _any(
    r"model.{0,100}(?:not.found|does ?n[o']t exist|not exist|decommissioned|been deprecated)",
    r"(?:unknown|invalid|no such|not a valid|unsupported)[ _]model|no endpoints found for",
    r"not have access to (?:the )?model|deploymentnotfound|model identifier is invalid|模型不存在",
)
_TIMEOUT = _any(r"time.?out|timed out|deadline")
_INTERNAL = _any(r"internal server error|bad gateway")
_MODERATION = _any(
    r"moderation|flagged|content.(?:filter|policy|management|exists risk)|usage polic",
    r"data.?inspection.?failed|(?:inappropriate|prohibited|sensitive|unsafe).content|high risk",
    r"invalid_prompt|safety (?:system|reasons|filter|check)|policy.violation|敏感",
)
_USERS_NAMES = lazy_pattern(
    r"""\b(function|tool|property|properties)(?: name| named| call)?:? ?(['"`])[\w.-]+\2"""
    r"|\bcontext=\([^)]*\)|(?<=[.\]])(?:input_schema|parameters)[.\[][^\s:]*"
)
"""A tool or parameter that an error quotes. One named `set_quota` says nothing of a quota."""
_NO = r"(?:not (?:\w+ )?support|n't support|unsupported|unrecognized|unknown|only supported)"
_REFUSALS: dict[Refused, re.Pattern[str]] = {
    "default_thinking": _any(r"set reasoning_effort to .none"),
    "output_schema": _any(r"response_format|json.schema.{0,30}support|text\.format|config\.format"),
    "tool_schema": _any(
        r"invalid schema for (?:function|tool)|input_schema|function_?declarations",
        r"tools?\W.{0,40}(?:parameters|schema)|json schema conversion|failed to parse grammar",
    ),
    "budget_field": _any(
        rf"{_NO}.{{0,30}}max_(?:completion_)?tokens",
        rf"max_(?:completion_)?tokens.{{0,30}}{_NO}|loc: max_(?:completion_)?tokens",
    ),
    "usage_option": _any(r"stream_options|include_usage"),
    "include": _any(rf"encrypted content is {_NO}|param: include|{_NO}.{{0,20}}\binclude\b"),
    "developer_role": _any(r"role.{0,60}developer|developer.{0,60}role"),
    "call_id": _any(r"call.{0,3}id.{0,80}(?:length of 9|nine|9 char)"),
    "no_reasoning": _any(
        r"reasoning_content.{0,60}(?:missing|back|required)|missing.{0,20}reasoning_content"
    ),
    "no_signature": _any(r"(?:missing|lacks).{0,10}thought.signature"),
    "signature": _any(
        r"signature.{0,60}thinking|thinking.{0,60}(?:signature|cannot be modified)",
        r"invalid.{0,12}in .?redacted_thinking|(?:corrupted|invalid) thought.signature",
        r"thought.signature is (?:not valid|invalid)|encrypted.content|\brs_\w+.{0,60}not found",
        r"required .?(?:reasoning|following).? item",
    ),
    "documents": _any(
        r"\bpdfs?\b|\bdocuments?\b|input_file|file_data|\bfile\b.{0,30}(?:type|input)"
    ),
    "no_images": _any(
        rf"{_NO} (?:image|vision|multi-?modal)(?!.{{0,20}}(?:format|type|[.,] please))",
        r"image(?: inputs?|s|_url)? (?:is |are )?(?:not|only) supported|not a multi-?modal",
    ),
    "images": _any(r"\bimages?(?:_\w+)?\b|(?:invalid|input)_image|multi-?modal|\bvision\b"),
    "tool_choice": _any(r"tool_choice(?!.{0,60}enable-auto)"),
    "temperature": _any(r"\btemperature\b"),
    "thinking": _any(
        rf"{_NO}.{{0,40}}(?:thinking|reasoning.?effort)",
        rf"(?:thinking|reasoning.?effort).{{0,40}}(?:{_NO}|not permitted|must be|invalid)",
        r"(?:param|loc): reasoning(?:.effort)?\b|reasoning is mandatory|invalid.{0,20}effort",
        r"output_config\.effort",
    ),
    "order": _any(r"roles must alternate|unexpected role .user. after role|successive user"),
    "tools": _any(
        r"(?:not|n't|endpoints found that) support (?:tool|function call)",
        r"(?:tools|tool (?:use|calling)|function calling)`? (?:is|are) not (?:supported|enabled)",
        r"tools param requires|tool choice requires",
    ),
}
_WAIT = lazy_pattern(
    r"(?:(?:again|retry|resets?) (?:in|after)|retry_?(?:delay|after):|wait) "
    r"((?:\d++(?:\.\d++)? ?[a-z]*+){1,3})"
)
_UNIT_SECONDS = {"ms": 0.001, "mil": 0.001, "m": 60, "min": 60, "h": 3600, "hou": 3600}
_BY_STATUS: dict[int | None, ModelFault] = {
    401: "auth",
    403: "auth",
    404: "model_not_found",
    408: "timeout",
    409: "server_error",
    503: "overloaded",
    504: "timeout",
    524: "timeout",
    529: "overloaded",
}


def classify(
    status: int | None, body: str, headers: Mapping[str, str] = MappingProxyType({})
) -> Fault:
    """`status` is `None` or 200 for an error inside a stream. Header names are in lower case."""
    complaint = read_complaint(body)
    if status is None or status < 300:
        status = complaint.status
    said = f"{complaint.text} | {complaint.labels}".lower()
    words = re.sub(r"https?://\S+", "", said)  # A link to the billing page is not a bill.
    words = _USERS_NAMES.sub(lambda found: found[1] or "", words)
    fault = Fault("bad_request", complaint.text, status)

    if status == 402 or _BILLING.search(words):
        return replace(fault, kind="billing")
    if _QUOTA.search(words) and not _GOOGLE_QUOTA.search(said):  # Google says it of rate limits.
        return replace(fault, kind="billing")
    if status == 401:
        return replace(fault, kind="auth")
    if "tool_use_failed" in words:  # Groq's word for a malformed call, which a retry may mend.
        return replace(fault, kind="server_error")
    if not _RATE.search(words) and (sized := _size_fault(fault, words)):
        return sized
    if status not in (403, 408, 429) and (refused := _refused(words)):
        return replace(fault, refused=refused, filtered=bool(_MODERATION.search(words)))

    kind = _kind(status, words)
    seconds = _retry_after(headers, words)
    hopeless = kind == "rate_limit" and (
        status == 413 or _NEVER_FITS.search(words) or (seconds is None and _LONG_WAIT.search(words))
    )
    waiting_helps = not hopeless and headers.get("x-should-retry") != "false"
    if kind == "bad_request" and _MODERATION.search(words):
        return replace(fault, filtered=True)
    return replace(fault, kind=kind, retry_after_seconds=seconds, waiting_helps=waiting_helps)


def _size_fault(fault: Fault, words: str) -> Fault | None:
    """Overflow means that a shorter history can fit. Too large an output budget is not that."""
    about_output = _OUTPUT_FIELD.search(words) and _OUTPUT_TOO_LARGE.search(words)
    if about_output and not _ABOUT_INPUT.search(words):
        return replace(fault, refused="output", output_room=read_output_cap(words))
    sizes = read_sizes(words)
    is_over = "token" in words and sizes.limit and (sizes.attempted or 0) > sizes.limit
    if not (is_over or fault.status == 413 or _OVERFLOW.search(words)):
        return None
    if fault.status == 429 and "context" not in words and "too long" not in words:
        return None
    if "token" not in words and "context" not in words:
        if _refused(words) in ("images", "documents"):
            return None
        if fault.status == 413 or "bytes" in words:  # Pictures are the likeliest weight.
            return replace(fault, kind="overflow", refused="size")

    fault = replace(fault, input_tokens=sizes.input, output_tokens=sizes.output)
    if sizes.limit and sizes.output:
        room = sizes.limit - (sizes.input or 0)
        if sizes.input and room > 0 and "at least" not in words:
            fault = replace(fault, refused="output", output_room=room)
        if sizes.output >= sizes.limit and room > 0:
            return replace(fault, refused="output")
    return replace(
        fault, kind="overflow", attempted_tokens=sizes.attempted, limit_tokens=sizes.limit
    )


def _refused(words: str) -> Refused | None:
    if any(kind.search(words) for kind in (_RATE, _OVERLOADED, _NOT_FOUND, _TIMEOUT, _INTERNAL)):
        return None
    return next((part for part, pattern in _REFUSALS.items() if pattern.search(words)), None)


def _kind(status: int | None, words: str) -> ModelFault:
    if _RATE.search(words) and status != 529:
        return "rate_limit"
    if _OVERLOADED.search(words):
        return "overloaded"
    if status == 429:
        return "rate_limit"
    if _NOT_FOUND.search(words):
        return "model_not_found"
    if _MODERATION.search(words):
        return "bad_request"
    if _AUTH.search(words):
        return "auth"
    if _TIMEOUT.search(words) and not (status and status < 500):
        return "timeout"
    if status in _BY_STATUS:
        return _BY_STATUS[status]
    if status:
        return "server_error" if status >= 500 else "bad_request"
    is_ours = re.search(r"invalid|bad.?request|validation|must be|required|expect", words)
    return "bad_request" if is_ours and "server" not in words else "server_error"


def _retry_after(headers: Mapping[str, str], words: str) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        if re.fullmatch(r"\d{1,9}(\.\d+)?", value := headers.get(name, "").strip()):
            return float(value) * unit
    with suppress(KeyError, TypeError, ValueError):  # A date, measured on the server's own clock.
        until, now = (parsedate_to_datetime(headers[name]) for name in ("retry-after", "date"))
        return max((until - now).total_seconds(), 0)
    if wait := _WAIT.search(words):
        parts = re.findall(r"(\d+(?:\.\d+)?) ?([a-z]{0,3})", wait[1])
        return sum(float(number) * _UNIT_SECONDS.get(unit, 1) for number, unit in parts)
    return None
