import argparse
import asyncio
import base64
import dataclasses
import json
import sqlite3
import sys
from collections import deque
from contextlib import closing
from pathlib import PurePosixPath
from types import MappingProxyType

import pytest
import trio
from pydantic import BaseModel, SecretStr

import turnkeeper
from turnkeeper import Image, Text, ToolContext, ToolError, tool
from turnkeeper.testing import ScriptedModel, call
from turnkeeper.transcript.messages import Document

CONTEXT = ToolContext("agent:main:main", "main", "run")
PICTURE = Image(base64.b64encode(b"pixels").decode(), "image/png")
REPORT = Document(base64.b64encode(b"%PDF").decode(), "application/pdf", "report.pdf")


class Order(BaseModel):
    id: int
    card: SecretStr = SecretStr("4242")


@dataclasses.dataclass
class Page:
    orders: list[Order]


def rows():
    with closing(sqlite3.connect(":memory:")) as database:
        database.row_factory = sqlite3.Row
        return database.execute("SELECT 1 AS id").fetchall()


async def result_of(function):
    return await tool(name="any")(function).answer(call("any"), CONTEXT)


@pytest.mark.parametrize(
    ("value", "sent"),
    [
        (Page([Order(id=1)]), {"orders": [{"id": 1, "card": "**********"}]}),
        (rows(), [{"id": 1}]),
        (MappingProxyType({1: deque([PurePosixPath("a/b")])}), {"1": ["a/b"]}),
        ({"a": 1}.values(), [1]),
        ({"mimeType": "text/plain"}, {"mimeType": "text/plain"}),
        (None, None),
    ],
)
async def test_models_dataclasses_and_mappings_become_json(value, sent):
    result = await result_of(lambda: value)
    assert (json.loads(result.text), result.is_error) == (sent, False)


@pytest.mark.parametrize(
    "value",
    [object(), {"a": [len, rows]}, map(str, [1]), b"\x89PNG", Image("?", "image/png"), {(1, 2): 3}],
)
async def test_what_has_no_form_is_an_error_that_says_the_tool_ran(value):
    result = await result_of(lambda: value)
    assert result.is_error
    assert result.text.startswith("The tool ran, but")
    assert "0x" not in result.text


@pytest.mark.parametrize(
    ("value", "content"),
    [
        (PICTURE, (PICTURE,)),
        (Image(b"pixels", "image/png"), (PICTURE,)),
        (["Sales:", PICTURE, REPORT], (Text("Sales:"), PICTURE, REPORT)),
        ({"chart": PICTURE}, (Text('{"chart":"[attachment 1]"}'), PICTURE)),
    ],
)
async def test_pictures_and_documents_stay_what_they_are(value, content):
    assert (await result_of(lambda: value)).content == content


async def test_only_a_tool_error_is_shown_to_the_model(caplog):
    def leak():
        raise sqlite3.OperationalError("password=hunter2")

    async def explain():
        async with trio.open_nursery():
            raise ToolError("There is no order 7.")

    leaked, explained = await result_of(leak), await result_of(explain)
    assert leaked.text == "The tool failed with OperationalError. It may have taken effect."
    assert "hunter2" in caplog.text
    assert (explained.text, explained.is_error) == ("There is no order 7.", True)


def parses():
    argparse.ArgumentParser().parse_args(["--days"])


async def exits():
    sys.exit(2)


def cancels_its_own_loop():
    raise asyncio.CancelledError


@pytest.mark.parametrize(
    ("function", "kind"),
    [(parses, "SystemExit"), (exits, "SystemExit"), (cancels_its_own_loop, "CancelledError")],
)
def test_an_exit_is_a_failed_call_on_trio_and_on_asyncio(tmp_path, function, kind):
    async def main():
        model = ScriptedModel(call(function.__name__))
        async with turnkeeper.open_runtime(tmp_path, tools=[function], models=[model]) as runtime:
            return (await (await runtime.session().send("Go")).reply()).text

    assert f"failed with {kind}" in trio.run(main)
    assert f"failed with {kind}" in asyncio.run(main())
