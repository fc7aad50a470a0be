import copy
import json

import pytest

from turnkeeper.models.schemas import output_schema, tool_schema


def having(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def test_references_are_inlined_and_the_original_is_untouched():
    schema = having(to={"$ref": "#/$defs/City", "description": "Where."})
    schema["$defs"] = {"City": {"title": "City", "const": "Oslo"}}
    original = copy.deepcopy(schema)
    city = {"description": "Where.", "enum": ["Oslo"], "type": "string"}
    assert tool_schema(schema, "inlined") == having(to=city)
    assert schema == original


def test_what_is_pruned_is_said_in_words_and_a_property_is_not_taken_for_a_keyword():
    number = {"anyOf": [{"type": "integer", "exclusiveMinimum": 0}, {"type": "null"}]}
    schema = having(pattern=number, title={"type": "string", "pattern": "^A"})
    assert tool_schema(schema, "gemini")["properties"] == {
        "pattern": {"type": "integer", "description": '{"exclusiveMinimum":0}'},
        "title": {"type": "string", "description": '{"pattern":"^A"}'},
    }
    pruned = tool_schema(schema, "inlined", ["pattern"])["properties"]
    assert (pruned["pattern"], "pattern" in pruned["title"]) == (number, False)


def test_a_choice_at_the_root_becomes_one_object():
    schema = {"oneOf": [having(["a"], a={"type": "string"}), having(["b"], b={"type": "array"})]}
    properties = {"a": {"type": "string"}, "b": {"type": "array", "items": {}}}
    assert tool_schema(schema, "references") == {"type": "object", "properties": properties}


def test_references_that_multiply_stay_small():
    def pair(n):
        return having(a={"$ref": f"#/$defs/{n + 1}"}, b={"$ref": f"#/$defs/{n + 1}"})

    schema = pair(0) | {"$defs": {str(n): pair(n) for n in range(1, 40)}}
    assert len(json.dumps(tool_schema(schema, "gemini"))) < 200_000


@pytest.mark.parametrize(
    "odd",
    [
        {"required": True, "type": "string"},
        {"anyOf": None},
        {"properties": []},
        {"type": None, "enum": 3},
        {"$ref": 7},
        {"allOf": [True]},
        {"$ref": "#/properties/x"},
    ],
)
@pytest.mark.parametrize("profile", ["gemini", "references"])
def test_a_malformed_schema_costs_only_its_own_keywords(odd, profile):
    assert "x" in tool_schema(having(x=odd), profile)["properties"]


@pytest.mark.parametrize(
    ("schema", "is_strict", "is_closed"),
    [
        (having(["a"], a={"type": "string", "minLength": 1}), True, True),
        (having(a={"type": "integer", "default": 1}), True, True),
        (having(a={"type": "integer"}), False, True),
        (having(["a"], a={"type": "object", "additionalProperties": {}}), False, False),
        (having(a={"$ref": "#"}), False, False),
        ({"type": "array", "items": {"type": "string"}}, False, False),
    ],
)
def test_an_answers_schema_is_closed_only_where_no_answer_is_lost(schema, is_strict, is_closed):
    closed = [output_schema(schema, profile) is not None for profile in ("strict", "closed")]
    assert closed == [is_strict, is_closed]
