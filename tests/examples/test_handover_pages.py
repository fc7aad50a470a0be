"""The programs that open `docs/subagents.md` and `docs/takeover.md`."""

import re

from tests.examples.waiting import EXAMPLES
from tests.mock_provider import Say


def run_first_program(page):
    text = (EXAMPLES.parent / page).read_text()
    exec(re.search(r"^```python\n(.*?)^```", text, re.S | re.M)[1], {})


def test_a_sub_agent_answers(provider, capsys):
    provider.script(Say(calls=[("research", {"task": "Kettles?"})]), "The Hush.", "Try the Hush.")
    run_first_program("subagents.md")
    assert re.match(r"Try the Hush\. \d+\nagent:research:subagent:", capsys.readouterr().out)
    assert "You compare products" in str(provider.requests[1])


def test_a_colleague_takes_over(provider, capsys):
    provider.script("On Friday.")
    run_first_program("takeover.md")
    assert capsys.readouterr().out == "Ana here. I have refunded it.\nOn Friday.\n"
    (request,) = provider.requests
    assert request["messages"][-2] == {
        "role": "assistant",
        "content": "Ana here. I have refunded it.",
    }
