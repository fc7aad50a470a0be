import pytest

from turnkeeper import ConfigError, ToolContext
from turnkeeper.testing import call
from turnkeeper.tools.tool import Tool

CONTEXT = ToolContext("agent:main:main", "main", "run")
SCHEMA = {
    "type": "object",
    "properties": {
        "dollars": {"$ref": "#/$defs/amount"},
        "items": {"type": "array", "items": {"type": "string"}},
        "at": {"type": "string", "format": "date-time"},
    },
    "required": ["dollars"],
    "$defs": {"amount": {"type": "integer", "maximum": 100}},
}


async def refund(context: ToolContext, dollars, items=(), at=None, admin=False):
    return f"{context.run_id} {dollars} {items} {admin}"


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ({"dollars": 5, "items": '["a"]'}, "run 5 ['a'] False"),
        ({"dollars": 5, "admin": True, "context": "forged"}, "run 5 () False"),
        ({"dollars": 500}, "maximum of 100 - at `$.dollars`"),
        ({"dollars": 5, "at": "noon"}, "at `$.at`"),
        ({}, "'dollars' is a required property"),
    ],
)
async def test_checked_arguments_are_passed_as_keywords(arguments, text):
    made = Tool.from_schema("refund", "Refund.", SCHEMA, refund)
    assert text in (await made.answer(call("refund", **arguments), CONTEXT)).text


async def test_a_schema_that_allows_more_keys_passes_them():
    schema = {"properties": {"a": {}}, "additionalProperties": {"type": "integer"}}
    made = Tool.from_schema("echo", "", schema, lambda **given: given)
    assert (await made.answer(call("echo", a=1, b=2), CONTEXT)).text == '{"a":1,"b":2}'


@pytest.mark.parametrize(
    ("schema", "function", "cause"),
    [
        ({"properties": {"a": {"type": "text"}}}, lambda a: a, r"\$.properties.a.type"),
        ({"properties": {"a": {"$ref": "other.json"}}}, lambda a: a, "not to a part of the schema"),
        ({"type": "array"}, lambda: 1, "an object"),
        ({"properties": {"a": {}}}, lambda b: b, "does not fit its schema"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused(schema, function, cause):
    with pytest.raises(ConfigError, match=f"Tool broken: .*{cause}"):
        Tool.from_schema("broken", "", schema, function)
