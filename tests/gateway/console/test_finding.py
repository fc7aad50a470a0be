"""Searching what was said, reading the past, returning to it, and exporting."""

from pathlib import Path

import pytest

from tests.gateway.console.stage import SAID, Stage, choose, enter, press, seed, send
from tests.world import exchange, texts

pytestmark = pytest.mark.browser


def test_a_search_finds_words_in_any_order_in_names_and_messages_and_archives(page, stage, expect):
    stage.say("old", "the purple parcel never came")
    stage.on("old", lambda session: session.patch(label="Lost Goods", archived=True))
    enter(page, stage.link)
    page.fill("#search", "goods lost")
    expect(page.locator("#sessions b")).to_have_text(["Lost Goods"])
    page.fill("#search", "parcel purple")
    expect(page.locator("#hits mark")).to_have_text(["purple", "parcel"])
    stage.say("new", "another purple parcel")
    expect(page.locator("#hits a")).to_have_count(2)
    page.locator("#hits a", has_text="Lost Goods").click()
    expect(page.locator(".hit")).to_contain_text("purple parcel never came")


def test_a_hit_far_back_opens_in_its_place_and_leads_both_ways(page, tmp_path, expect):
    seed(tmp_path / "long", exchange(400))
    with Stage(tmp_path / "long") as stage:
        enter(page, stage.link)
        page.fill("#search", "m200")
        page.click("#hits a")
        expect(page.locator(".hit")).to_be_in_viewport()
        stage.say("main", "meanwhile")
        for way, reached in (("#older", "m150"), ("#newer", "m250")):
            page.click(way)
            expect(page.get_by_text(reached, exact=True)).to_be_attached()
        numbers = [int(text[1:]) for text in page.locator(SAID).all_inner_texts()]
        assert numbers == list(range(numbers[0], numbers[-1] + 1))
        page.get_by_text("Go to the latest message").click()
        expect(page.locator(SAID).last).to_have_text("re: meanwhile")


def test_an_end_user_finds_only_their_own_words_and_jumps_to_them(page, tmp_path, expect):
    seed(tmp_path / "long", exchange(150), "agent:main:web:bob:1")
    with Stage(tmp_path / "long") as stage:
        stage.say("web:ann:1", "m20")
        enter(page, stage.link_for(stage.end_user("bob")[0]))
        page.fill("#search", "m20")
        expect(page.locator("#hits b")).to_have_text(["web:bob:1"])
        page.click("#hits a")
        expect(page.locator(".hit")).to_be_in_viewport()


def test_the_conversation_before_a_reset_is_read_and_returned_to(page, stage, expect):
    stage.say("main", "before")
    enter(page, stage.link)
    send(page, "/new after")
    expect(page.locator(SAID)).to_have_text(["after", "re: after"])
    page.click("#before")
    expect(page.locator(SAID)).to_have_text(["before", "re: before"])
    expect(page.locator("#draft")).to_be_hidden()
    press(page, "Return to it")
    page.click("#ask-yes")
    expect(page.locator("#draft")).to_be_visible()
    assert stage.on("main", texts) == ["before", "re: before"]
    page.locator("#pasts a").first.click()
    expect(page.locator(SAID)).to_have_text(["after", "re: after"])


def test_a_chat_is_exported(page, stage):
    stage.say("web:ann", "keep this")
    stage.say("web:bob", "not this")
    enter(page, f"{stage.link}&session=web:ann")
    with page.expect_download() as download:
        choose(page, "Export as Markdown")
    text = Path(download.value.path()).read_text()
    assert "re: keep this" in text
    assert "not this" not in text
