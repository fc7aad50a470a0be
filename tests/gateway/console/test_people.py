"""Nothing is shown or sent to the wrong person, and nothing is lost or only seems to be done."""

import pytest

from tests.gateway.console.stage import SAID, Stage, choose, enter, item, press, send
from tests.world import hang, texts

pytestmark = pytest.mark.browser


def test_another_token_a_revocation_and_a_sign_out_each_leave_nothing(page, stage, expect):
    stage.compacted("web:ann:1", "Ann's summary")
    stage.say("web:bob:1", "from Bob")
    secret, token_id = stage.end_user("bob")
    enter(page, f"{stage.link}&session=web:ann:1")
    expect(page.locator("#compactions")).to_contain_text("Ann's summary")
    page.fill("#draft", "for Ann")

    page.goto(stage.link_for(secret, "web:bob:1"))
    expect(page.locator(SAID)).to_have_text(["from Bob", "re: from Bob"])
    assert "ann" not in (page.content() + page.evaluate("JSON.stringify(sessionStorage)")).lower()

    stage.call("tokens.revoke", id=token_id)
    expect(page.locator("#login")).to_be_visible()
    page.keyboard.press("Escape")
    page.keyboard.press("Escape")
    expect(page.locator("#secret")).to_be_visible()
    assert "bob" not in (page.content() + page.url).lower()

    enter(page, f"{stage.link}&session=web:ann:1")
    page.click("#sign-out")
    page.reload()
    expect(page.locator("#login")).to_be_visible()
    assert page.evaluate("sessionStorage.length") == 0


def test_an_end_user_gets_a_plain_chat_of_their_own_sessions(page, stage, expect):
    stage.say("web:ann:1", "from Ann")
    stage.say("web:bob:1", "from Bob")
    stage.model.script.append("**Hello**")
    enter(page, stage.link_for(stage.end_user("bob")[0]))
    page.fill("#draft", "a new question")
    page.reload()
    expect(page.locator("#draft")).to_have_value("a new question")
    page.click("#send")
    expect(page.locator("#messages strong")).to_have_text("Hello")
    expect(page.locator("#sessions b")).to_have_text(["a new question", "web:bob:1"])
    choose(page, "Rename")
    page.keyboard.type("Mine\n")
    expect(page.locator("#title")).to_have_text("Mine")
    expect(page.locator("#inspector, #places, #pulse, #toast")).to_have_count(0)
    expect(page.get_by_text("Take over")).to_have_count(0)


def test_what_is_written_while_disconnected_outlasts_a_reload_and_goes_to_the_chat_on_screen(
    page, stage, expect
):
    stage.say("a", "in a")
    stage.say("b", "in b")
    enter(page, f"{stage.link}&session=a")
    expect(item(page, "b")).to_be_visible()
    page.fill("#draft", "a draft for a")
    stage.stop()
    expect(page.locator("#offline")).to_be_visible()
    item(page, "b").click()
    expect(page.locator("#chat")).not_to_contain_text("in a")
    send(page, "for b")
    expect(page.locator(".waiting")).to_contain_text("Not sent yet")
    address = page.url
    page.goto("about:blank")
    stage.start()
    page.goto(address)
    expect(page.locator(SAID)).to_have_text(["in b", "re: in b", "for b", "re: for b"])
    assert stage.on("a", texts) == ["in a", "re: in a"]
    item(page, "a").click()
    expect(page.locator("#draft")).to_have_value("a draft for a")


def test_an_action_that_cannot_be_sent_says_so(page, stage, expect):
    stage.model.otherwise = hang
    stage.send("main", "hello")
    enter(page, stage.link)
    expect(page.locator("#stop")).to_be_visible()
    stage.stop()
    expect(page.locator("#offline")).to_be_visible()
    page.click("#stop")
    expect(page.locator("#toast")).to_have_text("Could not stop: the gateway is not connected.")
    expect(page.locator("#stop")).to_be_visible()
    for action in ("Rename", "Pin"):
        choose(page, action)
        expect(page.locator("#toast")).to_contain_text(f"Could not {action.lower()}")


def test_a_session_that_is_erased_while_it_is_watched_stays_gone(page, stage, expect):
    stage.say("doomed", "a secret")
    stage.model.script.append("streaming " * 300)
    stage.model.seconds = 60
    enter(page, f"{stage.link}&session=doomed")
    stage.send("doomed", "more")
    expect(page.locator(".live")).to_contain_text("streaming")
    stage.call("sessions.erase", key="doomed")
    expect(page.locator("#blank")).to_contain_text("deleted")
    expect(page.locator("body")).not_to_contain_text("secret")
    page.reload()
    expect(page.locator("#blank")).to_have_text("No messages yet.")
    assert stage.row("doomed") is None


def test_a_link_that_is_refused_leaves_the_open_chat_working(page, stage, expect):
    stage.say("web:bob:1", "one")
    enter(page, stage.link_for(stage.end_user("bob")[0], "web:bob:1"))
    page.goto(f"{stage.url}#session=web:ann:1")
    expect(page.locator("#toast")).to_contain_text("does not reach")
    expect(page.locator(SAID)).to_have_count(2)
    stage.say("web:bob:1", "two")
    expect(page.locator(SAID).last).to_have_text("re: two")
    assert "bob" in page.url


def test_every_clients_queued_messages_show_and_going_back_warns_of_them(page, stage, expect):
    stage.compacted()
    stage.model.otherwise = hang
    enter(page, stage.link)
    send(page, "running")
    send(page, "mine")
    expect(page.locator(".waiting")).to_contain_text(["Queued"])
    stage.send("main", "theirs", sender="ann")
    page.reload()
    expect(page.locator(".waiting .text")).to_have_text(["mine", "theirs"])
    page.click("#compactions summary")
    press(page, "Go back to before")
    expect(page.locator("#ask")).to_contain_text("2 queued messages will get no reply")
    page.keyboard.press("Escape")
    page.locator(".waiting").first.get_by_text("Cancel").click()
    expect(page.locator("article", has_text="mine")).to_contain_text("Stopped")


def test_a_lock_is_named_and_a_message_that_timed_out_on_it_keeps_its_error(page, tmp_path, expect):
    config = {"session": {"writeLock": {"acquireTimeoutMs": 300}}}
    with Stage(tmp_path / "locked", config=config) as stage:
        stage.say("main", "one")
        enter(page, stage.link)
        lock = stage.lock("main")
        page.get_by_role("tab", name="Activity").click()
        expect(page.locator(".actor")).to_contain_text("held by process")
        expect(page.locator("#notices")).to_contain_text("write lock")
        send(page, "two")
        expect(page.locator(".failure")).to_contain_text("busy")
        page.reload()
        expect(page.locator(".failure")).to_contain_text("busy")
        expect(item(page, "main")).to_contain_text("failed")
        lock.unlink()
        send(page, "three")
        expect(page.locator(SAID).last).to_have_text("re: three")
        page.reload()
        expect(page.locator("article", has_text="two")).to_contain_text("busy")


def test_a_double_click_on_new_makes_one_session_which_can_be_deleted(page, stage, expect):
    enter(page, stage.link)
    page.dblclick("#new")
    expect(page.locator("#key")).to_contain_text("dashboard")
    send(page, "the first words")
    expect(page.locator("#sessions b")).to_have_text(["the first words"])
    choose(page, "Delete")
    page.click("#ask-yes")
    expect(page.locator("#blank")).to_contain_text("deleted")
    assert stage.call("sessions.list")["totalCount"] == 0
