"""Every snippet of `docs/library.md` is run, in order, with what the earlier ones defined."""

import ast
import asyncio
import inspect
import re

import pytest
import trio

import turnkeeper
from tests.examples.waiting import EXAMPLES
from tests.mock_provider import Say

MANUAL = (EXAMPLES.parent / "library.md").read_text()
SNIPPETS = re.findall(r"^```python\n(.*?)^```", MANUAL, re.S | re.M)
PROGRAMS, FRAGMENTS = SNIPPETS[:2], SNIPPETS[2:]


def test_the_two_programs_hold_one_conversation(provider, capsys):
    provider.script(Say(calls=[("find_order", {"number": "1042"})]), "Shipped.", "On Friday.")
    for program in PROGRAMS:
        exec(program, {})
    assert capsys.readouterr().out == "Shipped.\nOn Friday."
    assert "Order 1042 of u17 has shipped." in str(provider.requests[-1])


@pytest.mark.parametrize(
    "run", [trio.run, lambda main: asyncio.run(main())], ids=["trio", "asyncio"]
)
def test_the_other_snippets_run(provider, capsys, caplog, run):
    names = {"turnkeeper": turnkeeper}

    def refund(number: str, to: str) -> dict:
        """Refund an order."""
        return {"order": number, "refunded": to}

    async def main():
        async with turnkeeper.open_runtime() as names["runtime"]:
            for fragment in FRAGMENTS:
                code = compile(fragment, "library.md", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
                if inspect.isawaitable(running := eval(code, names)):
                    await running

        provider.script(Say(calls=[("refund", {"number": "7", "to": "card"})]))
        tools, plugins = [refund], [names["register"]]
        async with turnkeeper.open_runtime(tools=tools, plugins=plugins) as runtime:
            session = runtime.session("refunds")
            await (await session.send("Refund 7.", sender="u17")).reply()
            long = await session.send("word " * 30_000, metadata={"plan": "guest"})
            assert "too long for a guest" in (await long.outcome()).text

    run(main)
    printed = capsys.readouterr().out
    for line in ("C0123 17.5 re: ", "agent:main:support reply\n", "mock/mock 0.0\n"):
        assert line in printed
    assert provider.requests[-1]["messages"][-1]["content"] == '{"order":"7","refunded":"card"}'
    assert not [record for record in caplog.records if record.exc_info]


def test_the_manual_links_every_example():
    assert set(re.findall(r"\(examples/(.*?\.py)\)", MANUAL)) == {
        path.name for path in EXAMPLES.glob("*.py")
    }
