import dataclasses
import enum
import json
import subprocess
import sys
from collections.abc import Callable
from datetime import UTC, date, datetime
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Annotated, Generic, Literal, NamedTuple, NewType, NotRequired, TypedDict, TypeVar

import annotated_types as at
import jsonschema
import msgspec
import pydantic
import pytest
from pydantic import AfterValidator, BaseModel, Field, PositiveInt, StringConstraints

from turnkeeper import ConfigError, ToolError, tool
from turnkeeper.testing import call

T = TypeVar("T")
Small = Annotated[int, at.Le(9)]


class Colour(enum.Enum):
    RED = "red"


class Address(BaseModel):
    street: str = Field(min_length=3)


class Strict(BaseModel, strict=True):
    day: date


class Cat(BaseModel):
    kind: Literal["cat"]


class Dog(BaseModel):
    kind: Literal["dog"]


@dataclasses.dataclass
class Line:
    count: Annotated[int, Field(gt=0)]
    to: Address | None = None
    tags: list[str] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Defaulted:
    count: int = Field(3, le=5)


@pydantic.dataclasses.dataclass
class Checked:
    count: int = Field(gt=0)


class Filter(TypedDict):
    limit: Small
    page: NotRequired[PositiveInt]


class Parcel(msgspec.Struct, rename="camel", tag=True, forbid_unknown_fields=True):
    weight_kg: Small


class Point(NamedTuple):
    x: Small


@dataclasses.dataclass
class Tree:
    size: Small
    children: "list[Tree]"


@dataclasses.dataclass
class Box(Generic[T]):
    items: list[T]


@dataclasses.dataclass
class Short:
    a: int


@dataclasses.dataclass
class Long:
    a: int
    b: int


class Mixed(BaseModel):
    count: Annotated[int, msgspec.Meta(gt=0)]


def taking(hint):
    def refund(x):
        pass

    refund.__annotations__["x"] = hint
    return tool(refund)


def read(made, **arguments):
    return made.arguments_of(call("any", **arguments))


# The type, a value that fits, what the tool gets, and one that the schema too must refuse.
ENFORCED = [
    (Annotated[int, Field(gt=0, le=100)], 100, 100, 5000),
    (Annotated[float, Field(le=100)], 1.5, 1.5, "nan"),
    (Annotated[int | None, Field(gt=0)], None, None, 0),
    (Annotated[int, at.Interval(ge=1, lt=3)] | None, 2, 2, 3),
    (Annotated[int, at.MultipleOf(5)], 10, 10, 7),
    (Annotated[Small, at.Le(20)], 9, 9, 15),
    (Annotated[int, msgspec.Meta(ge=1), at.Le(2)], 2, 2, 0),
    (NewType("Count", Small), 1, 1, 10),
    (PositiveInt, 1, 1, -5),
    (pydantic.conint(gt=1), 2, 2, 1),
    (dict[str, pydantic.JsonValue], {"a": [1]}, {"a": [1]}, 1),
    (Path, "a/b", Path("a/b"), 1),
    (Annotated[str, Field(pattern="^A"), msgspec.Meta(max_length=2)], "A1", "A1", "A12"),
    (Annotated[str, Field(pattern="^A")], "A1", "A1", "B1"),
    (Annotated[str, StringConstraints(to_upper=True, max_length=2)], "ab", "AB", "abc"),
    (Annotated[list[Filter], Field(max_length=1)], [], [], [{"limit": 1}] * 2),
    (list[Small], [1], [1], [1, 10]),
    (frozenset[Small], [1], frozenset([1]), [10]),
    (tuple[Small, str], [1, "a"], (1, "a"), [1]),
    (tuple[Small, ...], [1, 2], (1, 2), [10]),
    (dict[int, Small], {"1": 2}, {1: 2}, {"1": 10}),
    (Colour, "red", Colour.RED, "blue"),
    (Address, {"street": "Elm"}, Address(street="Elm"), {"street": ""}),
    (Strict, {"day": "2027-01-02"}, Strict(day=date(2027, 1, 2)), {"day": 3}),
    (Cat | Dog, {"kind": "dog"}, Dog(kind="dog"), {"kind": "fox"}),
    (Annotated[Cat | Dog, Field(discriminator="kind")], {"kind": "cat"}, Cat(kind="cat"), {}),
    (Line, {"count": 1}, Line(1), {"count": 1, "to": {"street": ""}}),
    (Defaulted, {}, Defaulted(3), {"count": 6}),
    (Checked, {"count": 1}, Checked(1), {"count": 0}),
    (Filter, {"limit": 1}, {"limit": 1}, {"limit": 1, "page": 0}),
    (Parcel, {"type": "Parcel", "weightKg": 1}, Parcel(1), {"type": "Parcel", "weightKg": 10}),
    (Point, {"x": 1}, Point(1), {"x": 10}),
    (Tree, {"size": 1, "children": []}, Tree(1, []), {"size": 1, "children": [{"size": 10}]}),
    (Box[Small], {"items": [1]}, Box([1]), {"items": [10]}),
    (Short | Long, {"a": 1, "b": 2}, Long(1, 2), {"b": 2}),
    (Small | str, "5", "5", 10),
]


@pytest.mark.parametrize(("hint", "good", "value", "bad"), ENFORCED, ids=lambda each: "")
def test_an_annotation_is_in_the_schema_and_is_enforced(hint, good, value, bad):
    made = taking(hint)
    assert read(made, x=good) == {"x": value}
    with pytest.raises(ToolError, match=r"invalid arguments.*\$\.x"):
        read(made, x=bad)
    schema = jsonschema.Draft202012Validator(made.schema)
    assert (schema.is_valid({"x": good}), schema.is_valid({"x": bad})) == (True, False)


def odd(number):
    if number % 2 == 0:
        raise ValueError("even")
    return number


@pytest.mark.parametrize(
    ("hint", "good", "bad", "told"),
    [
        (Annotated[date, at.Ge(date(2027, 1, 1))], "2027-01-02", "2026-01-02", ">= 2027-01-01"),
        (Annotated[Decimal, Field(le=100)], "99.50", "100.01", "<= 100"),
        (Annotated[Decimal, Field(le=100)], "1", "NaN", "<= 100"),
        (
            Annotated[datetime, at.Timezone(UTC)],
            "2027-01-02T10:00:00Z",
            "2027-01-02T10:00:00",
            "UTC",
        ),
        (at.LowerCase[str], "abc", "Abc", "islower"),
        (at.IsNotNan[float], 1, "nan", ""),
        (Annotated[int, AfterValidator(odd)], 1, 2, ""),
    ],
)
def test_what_a_schema_cannot_carry_is_enforced_and_said_in_words(hint, good, bad, told):
    made = taking(hint)
    assert read(made, x=good)
    with pytest.raises(ToolError):
        read(made, x=bad)
    assert told in made.schema["properties"]["x"].get("description", "")


@pytest.mark.parametrize(
    "hint",
    [
        Annotated[int, object()],
        list[Annotated[int, 5]],
        Annotated[str, Field(gt=0)],
        Annotated[int, Field(max_length=3)],
        Annotated[int, Field(pattern="1")],
        Annotated[int, msgspec.Meta(max_length=3)],
        Annotated[list[Annotated[int, 5]], AfterValidator(sorted)],
        Annotated[Parcel, AfterValidator(odd)],
        Mixed,
        Callable[[], int],
        subprocess.Popen,
        list[subprocess.Popen],
        "Unknown",
    ],
    ids=lambda each: "",
)
def test_what_cannot_be_enforced_is_refused_by_tool_and_parameter(hint):
    with pytest.raises(ConfigError, match="Tool refund: parameter 'x'"):
        taking(hint)


def test_a_field_as_the_default_gives_limits_a_default_and_a_name():
    @tool
    def pay(
        dollars: int = Field(le=100, description="How much."),
        source: str = Field("card", alias="from"),
        notes: list[str] = Field(default_factory=list),  # noqa: B008
    ):
        pass

    assert pay.schema["required"] == ["dollars"]
    assert pay.schema["properties"]["dollars"]["description"] == "How much."
    assert read(pay, dollars=1) == {"dollars": 1, "source": "card", "notes": []}
    assert read(pay, dollars=1, **{"from": "bank"})["source"] == "bank"
    with pytest.raises(ToolError, match="<= 100"):
        read(pay, dollars=101)


def test_a_list_or_object_sent_as_json_text_is_read_but_text_stays_text():
    @tool
    def order(lines: list[Line], note: str | list[str]):
        pass

    lines = json.dumps([{"count": 1, "to": json.dumps({"street": "Elm"})}])
    assert read(order, lines=lines, note="[1]") == {
        "lines": [Line(1, Address(street="Elm"))],
        "note": "[1]",
    }


def test_two_classes_of_one_name_keep_their_own_schemas():
    other = pydantic.create_model("Address", city=(str, ...))

    @tool
    def move(old: Address, new: other):
        pass

    schema = jsonschema.Draft202012Validator(move.schema)
    assert schema.is_valid({"old": {"street": "Elm"}, "new": {"city": "Oslo"}})
    assert not schema.is_valid({"old": {"city": "Oslo"}, "new": {"street": "Elm"}})


@pytest.mark.parametrize(
    "section",
    [
        "Args:\n    number (str): The order's\n        number.\n    why: The reason.",
        "Parameters\n----------\nnumber : str\n    The order's\n    number.\nwhy\n    The reason.",
        ":param str number: The order's\n    number.\n:param why: The reason.\n:type why: str",
    ],
)
def test_a_docstring_describes_the_parameters(section):
    def refund(number: str, why: str):
        pass

    refund.__doc__ = f"Refund an order.\n\n{section}\n\nReturns\n-------\nA receipt."
    made = tool(refund)
    assert made.description == "Refund an order.\n\nReturns\n-------\nA receipt."
    described = [each["description"] for each in made.schema["properties"].values()]
    assert described == ["The order's number.", "The reason."]


def test_the_model_cannot_set_what_a_partial_has_bound():
    def query(sql: str, database: object, admin: bool):
        pass

    made = tool(partial(query, database=None, admin=False))
    assert (made.name, read(made, sql="x", admin=True)) == ("query", {"sql": "x"})


def test_a_mutable_default_is_new_for_each_call():
    @tool
    def add(items: list[str] = []):  # noqa: B006
        pass

    read(add)["items"].append("Ada's")
    assert read(add) == {"items": []}


def test_only_the_libraries_in_use_are_imported(tmp_path):
    program = """if True:
        import sys, typing, annotated_types, turnkeeper
        from turnkeeper.testing import ScriptedModel, call
        def pay(dollars: typing.Annotated[int, annotated_types.Le(9)]): return {"paid": dollars}
        model = ScriptedModel(call("pay", dollars=1))
        with turnkeeper.open_runtime(sys.argv[1], tools=[pay], models=[model]) as runtime:
            print(runtime.session().send("Pay").reply().text)
        print({"pydantic", "mcp", "jsonschema"} & set(sys.modules))
    """
    ran = subprocess.run([sys.executable, "-c", program, tmp_path], capture_output=True, text=True)
    assert ran.stdout == 're: {"paid":1}\nset()\n', ran.stderr
