"""Noticing what is wrong, acting on it, and accounting for what was used."""

import re

import pytest
from click.testing import CliRunner

import turnkeeper
from tests.gateway.console.stage import SAID, Stage, enter, item, press, seed, send
from tests.world import defaults, exchange, hang
from turnkeeper.cli import main
from turnkeeper.errors import ModelError
from turnkeeper.testing import ScriptedModel
from turnkeeper.testing.model import call

pytestmark = pytest.mark.browser

WRONG_KEY = ModelError("auth", "The key is wrong.")


def test_a_retry_and_a_silent_model_show_and_a_stop_before_any_word_is_marked(page, stage, expect):
    stage.model.script += [ModelError("server_error", "It is on fire."), hang]
    enter(page, stage.link)
    send(page, "hello")
    expect(page.locator("#notices")).to_contain_text(re.compile("Retrying.*attempt 2.*on fire"))
    expect(page.locator("#notices")).to_contain_text("test/scripted has said nothing for")
    page.click("#stop")
    expect(page.locator("#messages")).to_contain_text("Stopped")
    page.reload()
    expect(page.locator("#messages")).to_contain_text("Stopped")


def test_a_parked_run_shows_its_cause_in_the_chat_the_list_and_the_health_line(page, stage, expect):
    stage.say("fine", "hello")
    stage.model.otherwise = ModelError("rate_limit", "Slow down.", retry_after_seconds=200)
    enter(page, stage.link)
    send(page, "hello")
    expect(page.locator("#notices")).to_contain_text(re.compile("Waiting for the model.*Slow down"))
    expect(page.locator(".health")).to_contain_text(re.compile("test.*out.*Slow down"))
    press(page, "Waiting")
    expect(page.locator("#sessions b")).to_have_text(["main"])


def test_a_fallback_is_a_warning_and_the_meter_takes_its_window(page, tmp_path, expect):
    models = [
        ScriptedModel(otherwise=WRONG_KEY),
        ScriptedModel(ref="spare/small", context_window=50_000),
    ]
    config = defaults(model={"primary": "test/scripted", "fallbacks": ["spare/small"]})
    with Stage(tmp_path / "two", config=config, models=models) as stage:
        stage.say("main", "hello")
        enter(page, stage.link)
        expect(page.locator("#notices")).to_contain_text(re.compile("small answered.*key is wrong"))
        expect(page.get_by_role("meter")).to_have_attribute("aria-valuemax", "50000")
        expect(page.locator(".health.failing")).to_contain_text("The key is wrong")
        assert "of 50,000" in stage.say("main", "/status").text


def test_a_failed_run_is_marked_filtered_and_retried(page, stage, expect):
    stage.say("fine", "hello")
    stage.model.script.append(WRONG_KEY)
    enter(page, stage.link)
    send(page, "hello")
    press(page, "Failed")
    expect(page.locator("#sessions a")).to_have_text([re.compile("main.*failed")])
    expect(page.locator("#messages")).not_to_contain_text("unknown")
    press(page, "Retry")
    expect(page.locator(SAID).last).to_have_text("re: hello")
    expect(page.locator("#sessions a")).to_have_count(0)


def test_a_compaction_shows_only_in_its_session_and_its_failure_stays(page, stage, expect):
    for key in ("other", "main", "main", "main"):
        stage.say(key, "word " * 200)
    stage.on("main", lambda session: session.patch(label="Orders"))
    stage.model.otherwise = hang
    enter(page, stage.link)
    press(page, "Compact now")
    expect(page.locator("#compact")).to_have_text("Compacting…")
    item(page, "other").click()
    expect(page.locator("#compact")).to_have_text("Compact now")
    page.get_by_role("tab", name="Activity").click()
    expect(page.locator(".actor")).to_contain_text(re.compile("Orders.*compacting"))
    stage.call("chat.abort", sessionKey="main")
    stage.model.otherwise = WRONG_KEY
    stage.call("sessions.compact", key="main")
    item(page, "Orders").click()
    expect(page.locator("#notices")).to_contain_text(re.compile("not be compacted.*key is wrong"))


def test_the_meter_status_and_the_cli_give_one_number_on_a_branch_too(page, stage, expect):
    stage.model.otherwise = "a long reply " * 300
    stage.compacted()
    (made,) = stage.call("sessions.compaction.list", key="main")["checkpoints"]
    place = {"key": "main", "checkpointId": made["checkpointId"], "before": True}
    for key in ("agent:main:main", stage.call("sessions.compaction.branch", **place)["key"]):
        tokens = stage.call("sessions.context", key=key)["tokens"]
        enter(page, f"{stage.link}&session={key}")
        expect(page.locator("#meter")).to_contain_text(f"{tokens:,} of 200,000")
        assert f"{tokens:,} tokens of 200,000" in stage.say(key, "/status").text
        words = ["--state-dir", str(stage.state), "sessions", "show", key]
        assert f"{tokens:,}/" in CliRunner().invoke(main, words).stdout


def test_the_next_request_is_whole_and_follows_the_prompt_and_a_reset(page, tmp_path, expect):
    seed(tmp_path / "long", exchange(130))
    prompt = ["Old prompt."]
    with Stage(tmp_path / "long", instructions=lambda context: prompt[0]) as stage:
        stage.say("main", "word " * 2000 + "the end")
        enter(page, stage.link)
        page.get_by_role("tab", name="Next request").click()
        prompt[0] = "New prompt."
        expect(page.locator("[data-id=system]")).to_contain_text("New prompt.")
        press(page, "Show 32 earlier messages")
        expect(page.locator("[data-id^=message-]")).to_have_count(132)
        page.click("[data-id=message-130] summary")
        press(page, "Show all of it")
        expect(page.locator("[data-id=message-130]")).to_contain_text("the end")

    seed(tmp_path / "old", exchange(4), sessionStartedAt=1)
    with Stage(tmp_path / "old", config={"session": {"idleMinutes": 5}}) as stage:
        enter(page, stage.link)
        page.get_by_role("tab", name="Next request").click()
        expect(page.locator("#request")).to_contain_text("The idle reset is due")
        expect(page.locator("[data-id^=message-]")).to_have_count(0)
        shown = stage.call("sessions.context", key="main")
        stage.say("main", "hello")
        sent = stage.model.requests[-1]
        assert [message.text for message in sent.messages] == ["hello"]
        assert sent.system == shown["system"]
        assert [tool.name for tool in sent.tools] == [tool["name"] for tool in shown["tools"]]


def test_approvals_are_decided_in_the_inbox_and_kept_in_its_history(page, tmp_path, expect):
    refunded = []

    @turnkeeper.tool(approval=True)
    async def refund(order: int) -> str:
        """Refund an order."""
        refunded.append(order)
        return "Done."

    with Stage(tmp_path / "shop", tools=[refund]) as stage:
        for order in (2**53 + 1, 2077):
            stage.model.script.append(call("refund", order=order))
            stage.say(f"web:{order}", f"Please refund {order}")
        page.goto(stage.link)
        expect(page.locator("#to-inbox .number")).to_have_text("2")
        page.click("#to-inbox")
        first = page.locator(".wait").first
        expect(first).to_contain_text(re.compile(f'"order": {2**53 + 1}.*Please refund', re.DOTALL))
        first.get_by_text("Approve").dblclick(delay=100)
        expect(page.locator(".wait")).to_have_count(1)
        press(page, "Deny")
        page.keyboard.type("Too late\n")
        expect(page.locator("#settled .tag")).to_have_text(["denied", "approved"])
        expect(page.locator("#settled")).to_contain_text(
            re.compile("Too late.*The tool ran", re.DOTALL)
        )
        assert refunded == [2**53 + 1]


def test_a_chat_is_taken_over_answered_handed_back_edited_and_regenerated(page, stage, expect):
    stage.say("other", "hello")
    stage.say("main", "one")
    enter(page, stage.link)
    press(page, "Take over")
    press(page, "Paused")
    expect(page.locator("#sessions b")).to_have_text(["main"])
    stage.say("main", "anyone there?")
    send(page, "Yes, a person.")
    expect(page.locator(".assistant").last).to_contain_text(re.compile("Yes, a person.*Staff"))
    assert len(stage.model.requests) == 2
    send(page, "/status")
    expect(page.locator(".note")).to_contain_text("Session: agent:main:main")
    expect(page.locator(".assistant").last).to_contain_text("Yes, a person")
    press(page, "Hand back")
    expect(page.get_by_text("Take over")).to_be_visible()
    page.locator(".user").first.get_by_text("Edit").click()
    page.fill("#ask-value", "uno")
    page.click("#ask-yes")
    expect(page.locator(SAID)).to_have_text(["uno", "re: uno"])
    stage.model.script.append("another answer")
    press(page, "Regenerate")
    expect(page.locator(SAID)).to_have_text(["uno", "another answer"])


def test_usage_is_a_chart_and_a_table_that_sorts(page, stage, expect):
    stage.say("small", "hello", sender="ann")
    stage.say("large", "word " * 500, sender="bob")
    page.goto(f"{stage.link}&view=usage")
    expect(page.locator("#daily span[title]")).to_have_count(30)
    names = page.locator("td.name")
    press(page, "Today")
    press(page, "Session")
    expect(names).to_have_count(2)
    page.click("th.tokens button")
    expect(names).to_have_text(["large", "small"])
    page.click("th.tokens button")
    expect(names).to_have_text(["small", "large"])
    press(page, "Model")
    tokens = stage.call("sessions.usage")["total"]["tokens"]
    expect(page.locator("td.tokens")).to_have_text([f"{tokens:,}"])
