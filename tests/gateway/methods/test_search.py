from tests.gateway.peers import connected, serving, text_of
from tests.gateway.test_end_users import OTHER, OWN, guest_of
from tests.stores import add_row
from turnkeeper.runtime.background import search


def said(page):
    return [text_of(message) for message in page["messages"]]


async def test_a_hit_leads_to_its_page_in_a_past_and_back_to_that_conversation(world):
    async with connected(world) as peer:
        for number in range(9):
            await peer.turn(f"parcel n{number}", f"r{number}")
        await peer.call("sessions.reset", key="main")
        await peer.turn("today", "later")
        (hit,) = (await peer.call("sessions.search", query="n4 PARCEL"))["results"]
        assert hit["sessionKey"] == hit["sessionInfo"]["key"] == "agent:main:main"
        chat = {"sessionKey": hit["sessionKey"]}
        page = await peer.call("chat.history", **chat, around=hit["messageId"], limit=5)
        assert said(page)[2] == hit["text"]
        (past,) = (await peer.call("sessions.past.list", key="main"))["past"]
        assert (past["id"], past["reason"], past["messages"]) == (page["pastId"], "reset", 18)
        chat["pastId"] = past["id"]
        older = await peer.call("chat.history", **chat, offset=page["nextOffset"])
        assert (said(older)[0], older["hasMore"]) == ("parcel n0", False)
        assert len(older["messages"]) + 5 + page["offset"] == 18
        whole = await peer.call("chat.message.get", **chat, messageId=hit["messageId"])
        assert text_of(whole["message"]) == hit["text"]

        await peer.call("sessions.past.restore", key="main", pastId=past["id"])
        page = await peer.call("chat.history", sessionKey="main", around=hit["messageId"])
        assert ("pastId" not in page, len(page["messages"])) == (True, 18)
        assert await peer.refusal("chat.history", sessionKey="main", around="nowhere")
        assert await peer.refusal("sessions.search", around=hit["messageId"])


async def test_an_answer_says_how_far_the_index_is(world, monkeypatch):
    monkeypatch.setattr(search, "SLICE_SESSIONS", 1)
    monkeypatch.setattr(search, "SMALL_CHANGE_SESSIONS", 2)
    for number in range(20):
        add_row(world.folder, f"s{number}", f"id{number}", text="parcel")
    async with connected(world) as peer:
        answer = await peer.call("sessions.search", query="parcel")
        assert answer["indexing"]["done"] < answer["indexing"]["total"] == 20
        while "indexing" in answer:
            answer = await peer.call("sessions.search", query="parcel")
        assert len(answer["results"]) == 20


async def test_an_end_user_finds_only_their_own_and_no_note_or_past(world):
    async with serving(world) as site:
        admin, _, guest = await guest_of(site)
        await admin.turn("parcel mine", "a", OWN)
        await admin.turn("parcel theirs", "b", OTHER)
        await admin.call("chat.inject", sessionKey=OWN, message="parcel fraud")
        assert len((await admin.call("sessions.search", query="parcel"))["results"]) == 2
        (hit,) = (await guest.call("sessions.search", query="parcel"))["results"]
        assert (hit["sessionKey"], "fraud" in hit["text"]) == (OWN, False)
        for query in ("theirs", "fraud", "mine fraud"):
            assert await guest.call("sessions.search", query=query) == {"results": []}
        assert await guest.refusal("sessions.past.list", key=OWN)
        assert await guest.refusal("chat.history", sessionKey=OWN, around=hit["messageId"])
        assert await guest.refusal("chat.history", sessionKey=OWN, pastId="x/y")
