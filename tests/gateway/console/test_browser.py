import pytest
import trio

from tests.gateway.console.stage import TOKEN, Stage, open_chromium
from tests.world import World, exchange, hang, texts
from turnkeeper.errors import ModelError
from turnkeeper.testing.model import call

pytestmark = pytest.mark.browser

MARKUP = '<img src=x onerror="document.title=1"><script>alert(1)</script>'
SAID = "#stored article > p"


@pytest.fixture(scope="module")
def browser():
    with open_chromium() as browser:
        yield browser


@pytest.fixture
def expect():
    from playwright.sync_api import expect

    return expect


@pytest.fixture
def stage(tmp_path):
    with Stage(tmp_path / "state", instructions=f"Be brief. {MARKUP}") as stage:
        yield stage


@pytest.fixture
def page(browser):
    """Any script error, breach of the policy or request to another host fails the test."""
    page, problems = browser.new_page(viewport={"width": 1280, "height": 800}), []
    page.set_default_timeout(10_000)
    page.on("pageerror", problems.append)
    page.on("console", lambda m: "Content Security Policy" in m.text and problems.append(m.text))
    page.on("request", lambda r: r.url.startswith("http://127.0.0.1:") or problems.append(r.url))
    yield page
    page.close()
    assert problems == []


def enter(page, link):
    page.goto(link)
    page.wait_for_selector("#title:not(:empty)")


def send(page, text):
    page.fill("#draft", text)
    page.press("#draft", "Enter")


def compacted(stage, summary="They like trains."):
    for number in range(3):
        stage.say("main", f"message {number} " + "word " * 200)
    stage.model.script.append(summary)
    stage.on("main", lambda session: session.compact())
    stage.say("main", "afterwards")


def test_the_token_leaves_the_address_bar_and_a_reload_stays_signed_in(page, stage, expect):
    stage.say("other", "hello")
    enter(page, f"{stage.link}&session=other")
    assert page.url == f"{stage.url}#session=other"
    page.reload()
    expect(page.locator(SAID)).to_have_text(["hello", "re: hello"])


def test_a_wrong_token_is_explained_and_the_right_one_can_be_typed(page, stage, expect):
    page.goto(f"{stage.url}#token=wrong")
    expect(page.locator("#refusal")).to_contain_text("token mismatch")
    page.keyboard.type(f"{TOKEN}\n")
    expect(page.locator("#title")).to_have_text("main")
    expect(page.locator("#login")).to_be_hidden()


def test_replies_tools_commands_and_errors_each_appear_once(page, stage, expect):
    stage.model.script += [call("history_search", query="x"), "found", ModelError("auth", "No.")]
    enter(page, stage.link)
    send(page, "look")
    expect(page.locator(SAID)).to_have_text(["look", "found"])
    expect(page.locator("#stored summary")).to_contain_text(["Called history_search", "Result"])
    send(page, "/status")
    expect(page.locator(".note")).to_contain_text("Session: agent:main:main")
    send(page, "fail")
    expect(page.locator("#stored .bad")).to_contain_text("No.")
    expect(page.locator("#stop")).to_be_hidden()
    expect(page.locator("#chat .user > p")).to_have_text(["look", "/status", "fail"])
    send(page, "/new")
    expect(page.locator("#stored")).not_to_contain_text("found")


def test_stop_ends_a_streaming_reply_and_the_queue_behind_it(page, stage, expect):
    stage.model.script.append("streaming " * 300)
    stage.model.seconds = 60
    enter(page, stage.link)
    send(page, "one")
    expect(page.locator("#live")).to_contain_text("streaming streaming")
    send(page, "two")
    expect(page.locator("#pending")).to_contain_text("Queued")
    page.get_by_role("tab", name="Activity").click()
    expect(page.locator(".actor")).to_contain_text("1 queued · lock held by process")
    page.press("#draft", "Escape")
    expect(page.locator("#stop")).to_be_hidden()
    expect(page.locator("#stored")).to_contain_text("Stopped")
    stage.model.seconds = 0
    send(page, "three")
    expect(page.locator(SAID).last).to_have_text("re: three")
    expect(page.locator("#chat .user > p")).to_have_text(["one", "two", "three"])


def test_markup_stays_text_wherever_it_is_shown(page, stage, expect):
    compacted(stage, MARKUP)
    stage.say("main", MARKUP, sender=MARKUP)
    stage.on("main", lambda session: session.patch(label=MARKUP))
    enter(page, stage.link)
    for place in ("#title", "#sessions b", "#stored", "#compactions"):
        expect(page.locator(place)).to_contain_text(MARKUP)
    page.get_by_role("tab", name="Next request").click()
    expect(page.locator("[data-id=system]")).to_contain_text(f"Be brief. {MARKUP}")
    expect(page.locator("#request")).to_contain_text("history_search")
    assert page.locator("body script, img[src=x]").count() == 0


def test_sessions_are_searched_pinned_marked_renamed_and_archived(page, stage, expect):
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
    page.click("#pin")
    expect(titles).to_have_text(["apples", "plums", "pears"])
    page.click("#unread")
    expect(page.locator("#sessions .unread")).to_have_count(1)
    page.reload()
    expect(titles).to_have_count(3)
    expect(page.locator("#sessions .unread")).to_have_count(0)
    page.click("#rename")
    page.keyboard.type("Fruit\n")
    expect(page.locator("#title")).to_have_text("Fruit")
    page.click("#archive")
    expect(titles).to_have_text(["plums", "pears"])
    page.click("#show-archived")
    expect(titles).to_have_text(["Fruit"])


def test_a_refusal_is_shown_and_a_refused_message_returns_to_the_draft(page, stage, expect):
    stage.say("old", "hello")
    stage.on("old", lambda session: session.patch(archived=True))
    enter(page, f"{stage.link}&session=old")
    send(page, "still there?")
    expect(page.locator("#toast")).to_contain_text("archived")
    expect(page.locator("#draft")).to_have_value("still there?")
    page.click("#pin")
    expect(page.locator("#toast")).to_contain_text("cannot be pinned")


@pytest.mark.parametrize("way", ["Branch from before", "Go back to before"])
def test_a_compaction_on_the_chart_shows_its_summary_and_a_way_back(page, stage, expect, way):
    compacted(stage)
    enter(page, stage.link)
    expect(page.get_by_role("meter")).to_have_attribute("aria-valuemax", "200000")
    page.click(".mark text")
    expect(page.get_by_text("They like trains.")).to_be_visible()
    page.get_by_text(way).click()
    if is_restore := way.startswith("Go"):
        page.click("#ask-yes")
    expect(page.locator(SAID)).to_have_count(6)
    expect(page.locator("#key")).to_contain_text("main:main" if is_restore else "dashboard")
    assert ("afterwards" in stage.on("main", texts)) != is_restore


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
    expect(page.locator("#chat article > p")).to_have_text(whole, timeout=15_000)
    expect(page.locator("#offline")).to_be_hidden()
    assert stage.on("main", texts) == whole


def test_a_long_transcript_is_read_a_page_at_a_time(page, tmp_path, expect):
    async def seed():
        World(tmp_path / "long").seed(exchange(1000))

    trio.run(seed)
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
    enter(page, stage.link)
    expect(page.locator("body")).to_have_css("background-color", "rgb(21, 24, 27)")
    page.click("[data-to=list]")
    expect(page.locator("#chat")).to_be_hidden()
    page.click("#theme")
    expect(page.locator("body")).to_have_css("background-color", "rgb(255, 255, 255)")
    page.click("#sessions a")
    expect(page.locator(SAID).first).to_contain_text("unbroken")
    assert page.locator("#scroller").evaluate("each => each.scrollWidth") == 360
    page.click("[data-to=inspector]")
    expect(page.get_by_role("meter")).to_be_visible()
