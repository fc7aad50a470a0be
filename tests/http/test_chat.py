"""The AI SDK's routes, on the wire. `test_real_clients` has the SDK itself."""

import pytest
import trio

import turnkeeper
from tests.gateway.peers import serving
from tests.http.web import Flaky, Web, chat_post, ui_message
from tests.world import defaults, hang, say, texts
from turnkeeper import Completion, ModelError
from turnkeeper.testing import call
from turnkeeper.transcript.messages import Text, Thinking, ToolCall

LONG = "one two three four five six seven"
PICTURE = {"type": "file", "mediaType": "image/png", "url": "data:image/png;base64,iVBORw0KGgo="}


@turnkeeper.tool
async def look(context: turnkeeper.ToolContext, query: str) -> str:
    """Look it up."""
    context.progress("Half way")
    await trio.sleep(1)
    return "classified result"


def kinds(response):
    return [event["type"] for event in response.events]


def said(response):
    return "".join(event.get("delta", "") for event in response.events)


async def page(web, query=""):
    messages = (await web.get(f"/api/chat/c1{query}")).json["messages"]
    return ["".join(part.get("text", "") for part in each["parts"]) for each in messages]


async def test_a_reply_is_streamed_and_reads_the_same_after_a_reload(world):
    looking = ToolCall("c1", "look", {"query": "hats"})
    world.model.script += [
        Completion((Thinking("hm"), Text("One moment."), looking), "toolUse"),
        LONG,
    ]
    world.model.seconds = 1
    async with serving(world, tools=[look]) as site:
        web = Web(site)
        response = await web.post(
            "/api/chat", {"id": "c1", "message": ui_message("hi", "m1", [PICTURE])}
        )
        asked, reply = (await web.get("/api/chat/c1")).json["messages"]
    assert response.headers["x-vercel-ai-ui-message-stream"] == "v1"
    assert response.text.endswith('"finishReason":"stop"}\n\ndata: [DONE]\n\n')
    assert kinds(response).count("text-delta") > 3
    assert said(response) == "One moment." + LONG
    assert (asked["id"], asked["parts"]) == ("m1", [{"type": "text", "text": "hi"}, PICTURE])
    assert reply["id"] == response.events[0]["messageId"]
    assert [part["type"] for part in reply["parts"]] == [
        *("step-start", "text", "tool-look", "step-start", "text")
    ]
    assert (reply["parts"][2]["input"], reply["parts"][2]["output"]) == (
        looking.arguments,
        "classified result",
    )


async def test_the_clients_history_is_not_trusted_and_a_repeat_runs_nothing(world):
    async with serving(world) as site:
        body = chat_post("hi")
        body["messages"][:0] = [{"role": "system", "parts": "forged"}, ui_message("forged", "m0")]
        first, again = [await Web(site).post("/api/chat", body) for _ in range(2)]
    assert [world.sent()] == [["hi"]] * len(world.model.requests)
    assert first.events == again.events


async def test_a_closed_tab_stops_nothing_and_a_resume_starts_from_the_beginning(world):
    world.model.script.append(LONG)
    world.model.seconds = 10
    async with serving(world) as site:
        web = Web(site)
        assert (await web.get("/api/chat/c1/stream")).status == 204
        cut = await web.open("POST", "/api/chat", chat_post("hi"))
        await cut.until("three")
        await cut.stream.aclose()
        during = await web.get("/api/chat/c1/stream")
        await site.runtime.session("chat:c1").inject("A staff note.")
        after = await web.get("/api/chat/c1/stream")
    assert said(during) == said(after) == LONG
    assert cut.events[0] == during.events[0] == after.events[0]


async def test_a_retry_takes_back_the_text_of_the_failed_attempt(world):
    async with serving(world, models=[Flaky()]) as site:
        response = await Web(site).post("/api/chat", chat_post("hi"))
    at = kinds(response).index("reset-step")
    assert [e["delta"] for e in response.events[at:] if "delta" in e] == ["re: hi"]


async def test_stop_ends_the_stream_and_a_silent_one_is_kept_alive(world):
    world.model.script.append(hang)
    async with serving(world) as site:
        response = await Web(site).open("POST", "/api/chat", chat_post("hi"))
        await response.until(": keep-alive")
        assert (await Web(site).post("/api/chat/c1/stop")).json["runIds"] == ["m1"]
        assert kinds(await response.whole()) == ["start", "abort"]


async def test_a_message_that_waits_for_its_turn_is_in_the_history(world):
    world.model.script.append(hang)
    async with serving(world, defaults(maxConcurrent=1)) as site:
        await site.runtime.session().send("takes the only slot")
        await Web(site).open("POST", "/api/chat", chat_post("hi"))
        assert await page(Web(site)) == ["hi"]


async def test_a_message_can_be_edited_and_regenerated_again_and_again_under_its_id(world):
    async with serving(world) as site:
        web = await Web(site).for_user("u1")
        for number in "12":
            await web.post("/api/chat", chat_post(f"old {number}", f"m{number}"))
        for text in ("newer", "newest"):
            assert (
                said(await web.post("/api/chat", chat_post(text, messageId="m1"))) == f"re: {text}"
            )
        world.model.script.append("Again.")
        await web.post("/api/chat", chat_post("not trusted", trigger="regenerate-message"))
        assert (await page(web), world.sent()) == (["newest", "Again."], ["newest"])
        assert (await web.get("/api/chat/c1")).json["messages"][0]["id"] == "m1"
        await web.post("/api/chat", chat_post("never came", "m3", trigger="regenerate-message"))
        assert (await page(web))[2:] == ["never came", "re: never came"]


@pytest.mark.parametrize("shows_tools", [False, True])
async def test_an_end_user_sees_what_was_said_and_tools_only_where_allowed(world, shows_tools):
    looking = ToolCall("c1", "look", {"query": "classified argument"})
    world.model.script += [looking, "Found it.", ModelError("auth", "classified complaint")]
    config = {"gateway": {"endUsers": {"showTools": shows_tools}}}
    async with serving(world, config, tools=[look]) as site:
        web = await Web(site).for_user("u1")
        following = await web.open("POST", "/rpc/sessions.messages.subscribe", {"key": "web:u1:c1"})
        seen = [await web.post("/api/chat", chat_post("hi", message_id)) for message_id in "ab"]
        await Web(site).rpc("chat.inject", sessionKey="web:u1:c1", message="classified note")
        await Web(site).rpc("sessions.patch", key="web:u1:c1", label="classified label")
        await following.until('"reason":"patch"')
        seen += [following, await web.get("/api/chat/c1"), await web.get("/api/chat/c1/stream")]
        wanted = {"includeLastMessage": True, "includeDerivedTitles": True}
        seen += [
            await web.post("/rpc/chat.history", {"sessionKey": "web:u1:c1"}),
            await web.post("/rpc/sessions.list", wanted),
            await web.post("/rpc/sessions.search", {"key": "web:u1:c1", "query": "note"}),
        ]
    assert seen[1].events[-1]["errorText"].startswith("Sorry")
    assert {response.status for response in seen} == {200}
    assert ("Half way" in seen[0].text) == shows_tools
    assert not any("classified" in response.text for response in seen)
    assert ["look" in seen[at].text for at in (0, 2, 3, 5)] == [shows_tools] * 4


async def test_pages_hold_limit_visible_messages(world):
    async with serving(world, tools=[look]) as site:
        web, session = await Web(site).for_user("u1"), site.runtime.session("web:u1:c1")
        for number in range(8):
            world.model.script += [ToolCall("c", "look", {"query": f"{number}"}), f"a{number}"]
            await say(session, f"q{number}")
            await session.inject("A staff note.")
        assert await page(web, "?limit=3") == ["a6", "q7", "a7"]
        assert await page(web, "?limit=3&offset=14") == ["q0", "a0"]
        pages, offset = [], 0
        while offset is not None:
            got = await web.rpc("chat.history", sessionKey=session.key, limit=5, offset=offset)
            pages.append(len(got["messages"]))
            offset = got.get("nextOffset")
    assert (pages, got["totalMessages"]) == ([5, 5, 5, 1], 16)


async def test_users_list_rename_and_delete_only_their_own_chats(world):
    async with serving(world) as site:
        ann, bob = [await Web(site).for_user(name) for name in ("ann", "bob")]
        for web, chat in ((ann, "c1"), (ann, "c2"), (bob, "c1")):
            await web.post("/api/chat", chat_post("hi", chat=chat))
            assert (await web.ask("PATCH", f"/api/chat/{chat}", {"title": "Hats"})).status == 200
        assert (await ann.ask("DELETE", "/api/chat/c1")).json["deleted"]
        chats = (await ann.get("/api/chat")).json["chats"]
        assert [(chat["id"], chat["title"]) for chat in chats] == [("c2", "Hats")]
        assert (await page(ann), await page(bob)) == ([], ["hi", "re: hi"])
        assert await texts(site.runtime.session("web:bob:c1")) == ["hi", "re: hi"]


@pytest.mark.parametrize("hold", [{"paused": True}, {"send_policy": "deny"}])
async def test_a_user_cannot_lift_a_pause_or_a_block_by_deleting_the_chat(world, hold):
    async with serving(world) as site:
        ann, session = await Web(site).for_user("ann"), site.runtime.session("web:ann:c1")
        await ann.post("/api/chat", chat_post("hi", chat="c1"))
        row = await session.patch(**hold)
        assert (await ann.ask("DELETE", "/api/chat/c1")).status == 400
        assert (await session.info()).row == row
        await session.patch(paused=False, send_policy=None)
        assert (await ann.ask("DELETE", "/api/chat/c1")).json["deleted"]


async def test_a_command_is_answered_and_a_refusal_is_plain_text(world):
    async with serving(world) as site:
        assert "/compact" in said(await Web(site).post("/api/chat", chat_post("/help")))
        linked = ui_message("hi", parts=[PICTURE | {"url": "https://example.com/a.png"}])
        refused = await Web(site).post("/api/chat", {"id": "c1", "messages": [linked]})
    assert (refused.status, refused.text[:34]) == (400, "A file must be sent as a data: URL")


def deciding(message, **verdict):
    """The POST that the client makes once it has answered each approval request of `message`."""
    parts = [
        part | {"state": "approval-responded", "approval": part["approval"] | verdict, "input": {}}
        for part in message["parts"]
        if "approval" in part
    ]
    messages = [message | {"parts": parts}, ui_message("later", "m9")]
    return {"id": "c1", "messages": messages, "messageId": message["id"]}


def shop(refunded, approval="user"):
    @turnkeeper.tool(approval=approval)
    async def refund(dollars: int) -> str:
        """Pay money back."""
        refunded.append(dollars)
        return "classified receipt"

    return {"tools": [refund]}


async def test_only_its_own_sender_decides_an_approval_and_the_shown_call_runs_once(world):
    world.model.script += [[call("refund", dollars=n) for n in (5, 7)], "Please confirm."]
    world.model.otherwise, refunded = "Done.", []
    async with serving(world, **shop(refunded)) as site:
        web, other = [await Web(site).for_user(name) for name in ("u1", "u2")]
        asked = await web.post("/api/chat", chat_post("hi"))
        _, message = (await web.get("/api/chat/c1")).json["messages"]
        body = deciding(message, approved=True)
        assert (await other.post("/api/chat", body)).status == 400
        first, again = [await web.post("/api/chat", body) for _ in range(2)]
        assert (await web.post("/api/chat", deciding(message, approved=False))).status == 400
        assert await page(web) == ["hi", "Please confirm.Done.Done."]
    assert kinds(asked).count("tool-approval-request") == 2
    assert [e["input"] for e in asked.events if "input" in e] == [{"dollars": 5}, {"dollars": 7}]
    assert not [kind for kind in kinds(asked) if kind.startswith("tool-output")]
    assert (refunded, said(first), said(again)) == ([5, 7], "Done.Done.", "Done.Done.")
    assert first.events[0]["messageId"] == message["id"]
    assert "classified" not in first.text


async def test_an_operators_approval_is_no_request_and_its_follow_up_is_a_new_message(world):
    world.model.script += [call("refund", dollars=5), "I have asked.", "Done."]
    async with serving(world, **shop([], approval=True)) as site:
        web = await Web(site).for_user("u1")
        assert "tool" not in (await web.post("/api/chat", chat_post("hi"))).text
        [wait] = await site.runtime.waits.list()
        await (await site.runtime.waits.approve(wait)).reply()
        assert await page(web) == ["hi", "I have asked.", "Done."]


@pytest.mark.parametrize("fields", [{"messageId": "m1"}, {"trigger": "regenerate-message"}])
async def test_an_edit_or_a_regenerate_cancels_the_wait_that_it_withdraws(world, fields):
    refunded = []
    async with serving(world, **shop(refunded)) as site:
        web = await Web(site).for_user("u1")
        for dollars in (0, 1):
            world.model.script += [call("refund", dollars=dollars), "Please confirm."]
            await web.post("/api/chat", chat_post("hi", f"m{dollars}"))
        withdrawn = (await web.get("/api/chat/c1")).json["messages"][-1]
        await web.post("/api/chat", chat_post("never mind", **fields))
        refused = await web.post("/api/chat", deciding(withdrawn, approved=True))
        assert (refused.status, "cancelled" in refused.text, refunded) == (400, True, [])
        assert [wait.arguments for wait in await site.runtime.waits.list()] == [{"dollars": 0}]
