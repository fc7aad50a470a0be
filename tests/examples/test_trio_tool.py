from tests.examples.waiting import PATIENCE_SECONDS
from tests.mock_provider import Say


def test_the_model_answers_from_the_tool(provider, python):
    provider.script(Say(calls=[("find_order", {"number": "1042"})]))
    provider.respond = lambda body: f"It was {body['messages'][-1]['content']}."
    program = python("trio_tool.py", "Where is order 1042?")
    assert program.communicate(timeout=PATIENCE_SECONDS)[0] == "It was shipped on Monday.\n"
    assert program.returncode == 0
