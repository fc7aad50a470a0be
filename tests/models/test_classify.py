import json
from typing import get_args

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from turnkeeper.errors import ModelFault
from turnkeeper.models.classify import classify


def test_real_errors_are_read_as_labelled(shared):
    samples = json.loads((shared / "data/provider-errors.json").read_text())["errors"]
    names = {"class": "kind", "retry_after_s": "retry_after_seconds"}
    fields = ("attempted_tokens", "limit_tokens", "input_tokens", "output_tokens", "waiting_helps")
    wrong = {}
    for sample in samples:
        fault = classify(sample["status"], sample["body"], sample["headers"])
        for label in (*names, *fields):
            if label in sample and getattr(fault, names.get(label, label)) != sample[label]:
                wrong[sample["id"], label] = fault
    assert samples
    assert not wrong


@pytest.mark.parametrize(
    ("status", "text", "attempted", "limit"),
    [
        (400, "Conversation (9,100 tokens) exceeds the context window (8,192 tokens)", 9100, 8192),
        (400, "Prompt has 9100 tokens, but the context size is 8192 tokens", 9100, 8192),
        (500, "Input length 9100 is longer than the maximum input length 8192", 9100, 8192),
        (422, "`inputs` must have less than 8192 tokens. Given: 9100", 9100, 8192),
        (200, "The maximum context length is 8192; you requested 9100 tokens", 9100, 8192),
        (429, "upstream: prompt is too long: 9100 tokens > 8192 maximum", 9100, 8192),
        (403, "Input token count + max_tokens must be less than the context length", None, None),
        (400, "context window exceeds limit (2013)", None, None),
        (400, "input is too long: exceeded the context length by 3000 tokens", None, None),
        (400, "The maximum context length is 128k tokens.", None, None),
        (413, "<html><title>413 Request Entity Too Large</title></html>", None, None),
        (400, "输入内容过长", None, None),
    ],
)  # fmt: skip
def test_an_overflow_gives_only_the_counts_that_it_is_sure_of(status, text, attempted, limit):
    fault = classify(status, text)
    assert (fault.kind, fault.attempted_tokens, fault.limit_tokens) == (
        "overflow",
        attempted,
        limit,
    )


@pytest.mark.parametrize(
    ("status", "text", "kind"),
    [
        (429, "Over 9,000 input tokens per minute. Reduce the prompt length.", "rate_limit"),
        (429, "Token limit exceeded, come back later", "rate_limit"),
        (429, "Rate limit hit. Add a payment method at https://example.com/billing", "rate_limit"),
        (400, "Your credit balance is too low.", "billing"),
        (429, '{"error": {"code": "insufficient_quota", "message": "No."}}', "billing"),
        (403, "The team has reached its monthly spending limit.", "billing"),
        (400, "API key not valid.", "auth"),
        (403, "", "auth"),
        (403, "The input was flagged by moderation.", "bad_request"),
        (403, "This project does not have access to model `m`", "model_not_found"),
        (429, "The engine is overloaded.", "overloaded"),
        (500, "context deadline exceeded", "timeout"),
        (400, "'tools': array too long. Expected an array with maximum length 128", "bad_request"),
        (400, "too many tokens: max tokens must be less than or equal to 4096", "bad_request"),
        (500, "failed to pull image: internal server error", "server_error"),
        (None, '{"error": {"type": "overloaded_error"}}', "overloaded"),
        (None, '{"error": {"message": "Something happened."}}', "server_error"),
    ],
)
def test_words_decide_before_the_status(status, text, kind):
    assert classify(status, text).kind == kind


def test_an_upstream_error_is_read_through_a_routers_envelope():
    upstream = json.dumps({"error": {"message": "prompt is too long: 9100 tokens > 8192 maximum"}})
    body = {"error": {"message": "Provider returned error", "metadata": {"raw": upstream}}}
    assert classify(502, json.dumps([body])).limit_tokens == 8192


def test_an_echo_of_the_users_text_is_not_read():
    body = {"detail": [{"msg": "Field required", "input": {"message": "my prompt is too long"}}]}
    fault = classify(422, json.dumps(body))
    assert (fault.kind, fault.text) == ("bad_request", "Field required")


@pytest.mark.parametrize(
    ("status", "text"),
    [
        (413, "Too much on tokens per minute: Limit 5000, Requested 9000."),
        (429, "Request too large on tokens per min: Limit 5000, Requested 9000."),
        (429, "You have reached your weekly usage limit."),
    ],
)
def test_waiting_does_not_help_a_request_that_no_minute_admits(status, text):
    fault = classify(status, text)
    assert (fault.kind, fault.waiting_helps, fault.limit_tokens) == ("rate_limit", False, None)


@pytest.mark.parametrize(
    ("headers", "text", "seconds"),
    [
        ({"retry-after": "2"}, "Try again in 9s.", 2),
        ({"retry-after-ms": "250", "retry-after": "1"}, "", 0.25),
        ({"retry-after": "1 Jan 2027 10:00:30 GMT", "date": "1 Jan 2027 10:00:00 GMT"}, "", 30),
        ({"retry-after": "nan"}, "Try again in 1m2.5s.", 62.5),
        ({"retry-after": "-5"}, "Try again in 120ms.", 0.12),
        ({}, "Please retry after 6 seconds.", 6),
        ({"retry-after": "soon"}, "", None),
    ],
)  # fmt: skip
def test_the_wait_is_read_from_headers_and_then_from_words(headers, text, seconds):
    assert classify(429, text, headers).retry_after_seconds == seconds


@given(st.sampled_from([None, 200, 400, 413, 429, 500]), st.text())
@example(400, "[" * 100_000)
@example(400, '{"error": {"code": ' + "9" * 5000 + "}}")
@example(429, "retry in " + "9" * 5000)
def test_any_body_gets_a_kind(status, body):
    assert classify(status, body).kind in get_args(ModelFault)


@pytest.mark.parametrize("name", ["set_quota", "get_quota_left", "rate_limit", "timeout", "image"])
@pytest.mark.parametrize(
    "text",
    [
        "Invalid schema for function '{}': array schema missing items.",
        "tools.0.input_schema.properties.{}: not a valid schema",
        "The tool `{}` is named twice.",
    ],
)
def test_a_name_of_the_users_in_an_error_is_not_read_as_its_cause(name, text):
    fault = classify(400, text.format(name))
    assert (fault.kind, fault.refused in (None, "tool_schema")) == ("bad_request", True)


@pytest.mark.parametrize(
    "body",
    [
        '{"error": {"code": "content_filter", "message": "The prompt was blocked."}}',
        "Content Exists Risk",
        "The request was rejected because it was considered high risk",
        "Input data may contain inappropriate content.",
    ],
)
def test_a_filters_refusal_is_marked(body):
    fault = classify(400, body)
    assert (fault.kind, fault.filtered) == ("bad_request", True)
