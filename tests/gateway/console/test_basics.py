"""Signing in, sending, stopping, and the session's menu."""

import pytest

from tests.gateway.console.stage import SAID, TOKEN, Stage, choose, enter, item, press, seed, send
from tests.world import exchange, hang, texts
from turnkeeper.errors import ModelError
from turnkeeper.testing.model import call

pytestmark = pytest.mark.browser

MARKUP = '<img src=x onerror="document.title=1"><script>alert(1)</script>'


def test_the_token_leaves_the_address_bar_and_a_reload_stays_signed_in(page, stage, expect):
    stage.say("other", "hello")
    enter(page, f"{stage.link}&session=other")
    assert page.url == f"{stage.url}#session=other"
    page.reload()
    expect(page.locator(SAID)).to_have_text(["hello", "re: hello"])


def test_a_wrong_token_is_explained_and_the_right_one_is_taken_with_spaces_around_it(
    page, stage, expect
):
    page.goto(f"{stage.url}#token=wrong")
    expect(page.locator("#refusal")).to_contain_text("token mismatch")
    page.keyboard.type(f" {TOKEN} \n")
    expect(page.locator("#title")).to_have_text("main")
    expect(page.locator("#login")).to_be_hidden()


def test_replies_tools_commands_and_errors_each_appear_once(page, stage, expect):
    stage.model.script += [call("history_search", query="x"), "found", ModelError("auth", "No.")]
    enter(page, stage.link)
    send(page, "look")
    expect(page.locator(SAID)).to_have_text(["look", "found"])
    expect(page.locator("#messages summary")).to_contain_text(["Called history_search", "Result"])
    send(page, "/status")
    expect(page.locator(".note")).to_contain_text("Session: agent:main:main")
    send(page, "fail")
    expect(page.locator("#messages .failure")).to_contain_text("No.")
    expect(page.locator("#stop")).to_be_hidden()
    expect(page.locator("#chat .user > .text")).to_have_text(["look", "/status", "fail"])
    send(page, "/new")
    expect(page.locator("#messages")).not_to_contain_text("found")


def test_stop_ends_a_streaming_reply_and_the_queue_behind_it(page, stage, expect):
    stage.model.script.append("streaming " * 300)
    stage.model.seconds = 60
    enter(page, stage.link)
    send(page, "one")
    expect(page.locator(".live")).to_contain_text("streaming streaming")
    send(page, "two")
    expect(page.locator(".waiting")).to_contain_text("Queued")
    page.get_by_role("tab", name="Activity").click()
    expect(page.locator(".actor")).to_contain_text("1 queued")
    expect(page.locator(".actor")).not_to_contain_text("process")
    page.press("#draft", "Escape")
    expect(page.locator("#stop")).to_be_hidden()
    expect(page.locator("#messages")).to_contain_text("Stopped")
    stage.model.seconds = 0
    send(page, "three")
    expect(page.locator(SAID).last).to_have_text("re: three")
    expect(page.locator("#chat .user > .text")).to_have_text(["one", "two", "three"])


def test_markup_stays_text_wherever_it_is_shown(page, stage, expect):
    stage.compacted(summary=MARKUP)
    stage.say("main", MARKUP, sender=MARKUP)
    stage.on("main", lambda session: session.patch(label=MARKUP))
    enter(page, stage.link)
    for place in ("#title", "#sessions b", "#messages", "#compactions"):
        expect(page.locator(place)).to_contain_text(MARKUP)
    page.get_by_role("tab", name="Next request").click()
    expect(page.locator("[data-id=summary]")).to_contain_text(MARKUP)
    expect(page.locator("#request")).to_contain_text("history_search")
    assert page.locator("body script, img[src=x]").count() == 0


def test_sessions_are_searched_pinned_renamed_and_archived(page, stage, expect):
    for key in ("apples", "pears", "plums"):
        stage.say(key, "hello")
    enter(page, stage.link)
    titles = page.locator("#sessions b")
    expect(titles).to_have_text(["plums", "pears", "apples"])
    page.keyboard.type("/APP")
    expect(titles).to_have_text(["apples"])
    page.keyboard.press("ArrowDown")
    page.keyboard.press("Enter")
    expect(page.locator("#title")).to_have_text("apples")
    expect(page.locator("#draft")).to_be_focused()
    page.fill("#search", "")
    choose(page, "Pin")
    expect(titles).to_have_text(["apples", "plums", "pears"])
    choose(page, "Rename")
    page.keyboard.type("Fruit\n")
    expect(page.locator("#title")).to_have_text("Fruit")
    choose(page, "Archive")
    expect(titles).to_have_text(["plums", "pears"])
    press(page, "Archived")
    expect(titles).to_have_text(["Fruit"])
    choose(page, "Restore")
    expect(item(page, "Fruit")).to_be_hidden()


def test_a_refusal_is_shown_and_a_refused_message_returns_to_the_draft(page, stage, expect):
    stage.say("old", "hello")
    stage.on("old", lambda session: session.patch(archived=True))
    enter(page, f"{stage.link}&session=old")
    send(page, "still there?")
    expect(page.locator("#toast")).to_contain_text("archived")
    expect(page.locator("#draft")).to_have_value("still there?")


@pytest.mark.parametrize("way", ["Branch from before", "Go back to before"])
def test_a_compaction_on_the_chart_shows_its_summary_and_a_way_back(page, stage, expect, way):
    stage.compacted()
    enter(page, stage.link)
    expect(page.get_by_role("meter")).to_have_attribute("aria-valuemax", "200000")
    page.click(".mark text")
    expect(page.get_by_text("They like trains.")).to_be_visible()
    page.get_by_text(way).dblclick()
    if is_restore := way.startswith("Go"):
        page.click("#ask-yes")
    expect(page.locator(SAID)).to_have_count(6)
    expect(page.locator("#key")).to_contain_text("main:main" if is_restore else "dashboard")
    assert ("afterwards" in stage.on("main", texts)) != is_restore
    if is_restore:
        expect(page.locator("#compactions")).to_contain_text("undone")
        expect(page.locator("#chart")).to_contain_text("1 compaction undone")
        expect(page.locator(".mark")).to_have_count(0)
    else:
        expect(page.locator("#key")).to_contain_text("Branched from main")
        assert stage.call("sessions.list")["totalCount"] == 2


def test_it_reconnects_and_sends_what_was_written_meanwhile_once(page, stage, expect):
    stage.model.script.append(hang)
    enter(page, stage.link)
    send(page, "before")
    expect(page.locator(SAID)).to_have_text(["before"])
    stage.stop()
    expect(page.locator("#offline")).to_be_visible()
    send(page, "meanwhile")
    stage.model.script.clear()
    stage.start()
    whole = ["before", "re: before", "meanwhile", "re: meanwhile"]
    expect(page.locator(SAID)).to_have_text(whole)
    expect(page.locator("#offline")).to_be_hidden()
    assert stage.on("main", texts) == whole


def test_a_long_transcript_is_read_a_page_at_a_time(page, tmp_path, expect):
    seed(tmp_path / "long", exchange(1000))
    with Stage(tmp_path / "long") as stage:
        enter(page, stage.link)
        expect(page.locator(SAID)).to_have_count(60)
        expect(page.locator(SAID).last).to_be_in_viewport()
        page.click("#older")
        expect(page.locator(SAID)).to_have_text([f"m{n}" for n in range(880, 1000)])
        expect(page.get_by_text("m940", exact=True)).to_be_in_viewport()


def test_a_phone_gets_one_pane_at_a_time_in_its_colour_scheme(page, stage, expect):
    stage.say("other", "unbroken" * 100)
    page.set_viewport_size({"width": 360, "height": 700})
    page.emulate_media(color_scheme="dark")
    page.goto(stage.link)
    expect(page.locator("body")).to_have_css("background-color", "rgb(21, 24, 27)")
    expect(page.locator("#chat")).to_be_hidden()
    page.click("#theme")
    expect(page.locator("body")).to_have_css("background-color", "rgb(255, 255, 255)")
    page.click("#sessions a")
    expect(page.locator(SAID).first).to_contain_text("unbroken")
    assert page.locator("#scroller").evaluate("each => each.scrollWidth") == 360
    page.click("#chat .to-inspector")
    expect(page.get_by_role("meter")).to_be_visible()
    page.go_back()
    page.go_back()
    expect(page.locator("#sessions")).to_be_visible()
    page.click("#theme")
