"""Markdown, files and long messages; what is unread; and keeping the reader's place."""

import base64
from pathlib import Path

import pytest

from tests.gateway.console.stage import SAID, Stage, choose, enter, item, seed, send
from tests.world import exchange

pytestmark = pytest.mark.browser

PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
)
MARKDOWN = """```python
print("<b>")
```

| Item | Price |
|---|--:|
| Tea | **3** |

[docs](https://example.invalid/a) [bad](javascript:alert(1)) ![chart](https://example.invalid/c.png)
"""
HIDE = """hidden => {
  Object.defineProperty(document, "hidden", { value: hidden, configurable: true });
  document.dispatchEvent(new Event("visibilitychange"));
}"""


def test_markdown_pictures_and_documents_are_shown_and_nothing_remote_is_loaded(
    page, stage, expect
):
    stage.model.script.append(MARKDOWN)
    stage.say("main", "look", files=[("dot.png", PNG), ("notes.txt", b"some notes")])
    enter(page, stage.link)
    expect(page.locator(".markdown pre code")).to_have_text('print("<b>")')
    expect(page.locator(".markdown td strong")).to_have_text("3")
    expect(page.locator(".markdown td").last).to_have_css("text-align", "right")
    expect(page.locator(".markdown a")).to_have_text(["docs", "Picture: chart"])
    expect(page.locator("#messages img")).to_have_js_property("naturalWidth", 1)
    with page.expect_download() as download:
        page.click(".file[href]")
    assert download.value.suggested_filename == "notes.txt"
    assert Path(download.value.path()).read_bytes() == b"some notes"


def test_a_selection_outlasts_a_streaming_reply_which_ends_whole(page, stage, expect):
    stage.model.script.append("Opening words.\n\n" + "filler " * 1500 + "the end")
    stage.model.seconds = 2
    enter(page, stage.link)
    send(page, "go")
    expect(page.locator(".assistant")).to_contain_text("filler")
    page.get_by_text("Opening words.", exact=True).select_text()
    expect(page.locator(".assistant:not(.live)")).to_contain_text("the end")
    assert page.evaluate("String(getSelection()).trim()") == "Opening words."
    page.reload()
    expect(page.locator(".assistant")).to_contain_text("the end")


def test_a_reconnection_keeps_earlier_pages_and_the_place_in_them(page, tmp_path, expect):
    seed(tmp_path / "long", exchange(200))
    with Stage(tmp_path / "long") as stage:
        enter(page, stage.link)
        page.click("#older")
        expect(page.locator(SAID)).to_have_count(120)
        page.get_by_text("m90", exact=True).scroll_into_view_if_needed()
        stage.stop()
        stage.start()
        stage.say("main", "meanwhile")
        expect(page.locator(SAID)).to_have_count(122)
        expect(page.get_by_text("m90", exact=True)).to_be_in_viewport()


def test_an_open_summary_keeps_its_scroll_position(page, stage, expect):
    stage.compacted(summary="A line.\n" * 60)
    enter(page, stage.link)
    page.click("#compactions summary")
    summary = page.locator("#compactions pre")
    summary.evaluate("each => each.scrollTop = 100")
    stage.say("main", "more")
    expect(page.locator("#chart figcaption")).to_contain_text("5 model calls")
    expect(summary).to_have_js_property("scrollTop", 100)


def test_a_conversation_is_unread_until_it_is_seen(page, stage, expect):
    enter(page, stage.link)
    page.fill("#search", "ne")
    stage.say("news", "hello")
    dot = item(page, "news").locator(".unread")
    expect(dot).to_be_visible()
    before = stage.row("news").updated_at
    item(page, "news").click()
    expect(dot).to_be_hidden()
    assert stage.row("news").updated_at == before

    page.evaluate(HIDE, True)
    stage.say("news", "unseen")
    expect(page.locator(SAID).last).to_have_text("re: unseen")
    expect(dot).to_be_visible()
    assert stage.row("news").unread
    page.evaluate(HIDE, False)
    expect(dot).to_be_hidden()

    choose(page, "Mark as unread")
    expect(dot).to_be_visible()
    page.reload()
    expect(page.locator("#meter")).to_contain_text("tokens")
    assert stage.row("news").unread
    item(page, "news").click()
    expect(dot).to_be_hidden()


def test_on_a_phone_the_list_hides_news_and_enter_starts_a_line(browser, stage, expect):
    stage.say("news", "hello")
    size = {"width": 390, "height": 800}
    with browser.browser.new_context(viewport=size, has_touch=True, is_mobile=True) as phone:
        enter(page := phone.new_page(), f"{stage.link}&session=news")
        page.locator("#draft").press_sequentially("a\nb")
        expect(page.locator("#draft")).to_have_value("a\nb")
        page.click("#chat .to-list")
        expect(page.locator(".unread")).to_be_hidden()
        stage.say("news", "unseen")
        expect(page.locator(".unread")).to_be_visible()
        item(page, "news").click()
        expect(page.locator(".unread")).to_have_count(0)
        page.go_back()
        expect(page.locator("#sessions")).to_be_visible()
