"""The AI SDK's own chat class, OpenAI's two SDKs, and the example page in Chromium."""

import json
import os
import shutil
import subprocess
import threading
from pathlib import Path

import httpx2
import pytest

from tests.examples.waiting import EXAMPLES
from tests.gateway.console.stage import open_chromium
from tests.http.programs import HERE, Node, Proxy, Server, installed
from tests.mock_provider import Fail, MockProvider, Say

pytestmark = pytest.mark.web_clients

SECRET = "a-test-token"
PICTURE = "data:image/png;base64,iVBORw0KGgo="


@pytest.fixture
def provider():
    with MockProvider() as provider:
        config = provider.config(input=["text", "image"])
        config["gateway"] = {"auth": {"token": SECRET}, "endUsers": {"showTools": True}}
        (state := Path(os.environ["OPENCLAW_STATE_DIR"])).mkdir()
        (state / "openclaw.json").write_text(json.dumps(config))
        yield provider


@pytest.fixture
def gateway(provider):
    with Server(HERE / "shop.py", "{port}") as gateway:
        yield gateway


@pytest.fixture
def proxy(gateway):
    with Proxy(gateway.port) as proxy:
        yield proxy


@pytest.fixture
def node(tmp_path):
    with Node(tmp_path) as node:
        yield node


@pytest.fixture
def chat(node, gateway, proxy):
    """Node, with an end user's `chat`. `reload()` gives another, as a page that loads now."""
    token = rpc(gateway, "tokens.create", sessions="web:u1:*", sender={"id": "u1"})["secret"]
    node(f"globalThis.reload = () => openChat('{proxy.origin}', '{token}')")
    node("globalThis.chat = await reload()")
    return node


def rpc(gateway, method, **params):
    headers = {"authorization": f"Bearer {SECRET}"}
    return httpx2.post(f"{gateway.origin}/rpc/{method}", json=params, headers=headers).json()[
        "payload"
    ]


def settled(chat):
    """The chat's texts, once it is shown to have no error and to be equal to a reloaded one."""
    assert chat("return [chat.status, chat.error?.message ?? null]") == ["ready", None]
    live, reloaded = chat("return [chat.messages, (await reload()).messages]")
    assert live == reloaded
    return chat("return texts(chat)")


def sent(provider):
    return [message["content"] for message in provider.requests[-1]["messages"][1:]]


def test_the_ai_sdk_sends_stops_edits_and_regenerates(chat, provider):
    provider.script(Say("Let me look.", calls=[("find_order", {"number": "7"})]), "It has shipped.")
    chat("await chat.sendMessage({ text: 'Where is it?' })")
    assert settled(chat) == ["Where is it?", "Let me look.It has shipped."]
    assert chat("return chat.lastMessage.parts[2]")["state"] == "output-available"

    file = json.dumps({"type": "file", "mediaType": "image/png", "url": PICTURE})
    chat(f"await chat.sendMessage({{ parts: [{{ type: 'text', text: 'This?' }}, {file}] }})")
    assert settled(chat)[2:] == ["This?", "re: This?"]
    assert PICTURE in json.dumps(provider.requests[-1])

    chat("await chat.sendMessage({ text: 'Hats?', messageId: chat.messages[0].id })")
    assert (settled(chat), sent(provider)) == (["Hats?", "re: Hats?"], ["Hats?"])
    provider.script(Fail(401, "A secret detail."), "We have hats.")
    chat("await chat.regenerate()")
    assert chat("return chat.error.message").startswith("Sorry")
    chat("await chat.regenerate()")
    assert (settled(chat), sent(provider)) == (["Hats?", "We have hats."], ["Hats?"])

    provider.script(Say("A long story", hold=threading.Event()))
    chat("""const sending = chat.sendMessage({ text: 'Go on' });
        await until(() => texts(chat).at(-1) == 'A long story');
        await chat.stopRun(); await sending""")
    assert settled(chat)[2:] == ["Go on", "A long story"]


def test_the_ai_sdk_resumes_after_a_cut_and_after_a_kill(chat, provider, proxy, gateway):
    provider.script(Say("Half of it", hold=(rest := threading.Event())))
    proxy.cut_at = b'"finish"'
    chat("""globalThis.sending = chat.sendMessage({ text: 'One' });
        await until(() => texts(chat).at(-1) == 'Half of it')""")
    rest.set()
    assert chat("await sending; return chat.status") == "error"
    chat("await chat.resumeStream()")
    assert settled(chat) == ["One", "Half of it"]

    call, again = [("find_order", {"number": "7"})], threading.Event()
    provider.script(Say("Looking.", calls=call), Say("Lost words", hold=threading.Event()))
    provider.script(Say("It has shipped.", hold=again))
    chat("""globalThis.sending = chat.sendMessage({ text: 'Two' });
        await until(() => texts(chat).at(-1).endsWith('Lost words'))""")
    gateway.kill_and_restart()
    assert chat("await sending; return chat.status") == "error"
    chat("""globalThis.fresh = await reload();
        globalThis.resuming = Promise.all([chat.resumeStream(), fresh.resumeStream()]);
        await until(() => [chat, fresh].every((it) => texts(it).at(-1).endsWith('shipped.')))""")
    again.set()
    assert chat("await resuming; return texts(fresh)") == settled(chat)
    assert settled(chat)[2:] == ["Two", "Looking.It has shipped."]
    assert len(provider.requests) == 4


def test_the_ai_sdk_approves_after_a_later_message_and_a_kill(chat, provider, gateway):
    def asks(text, number):
        provider.script(Say(calls=[("cancel_order", {"number": number})]), "Sure?")
        chat(f"await chat.sendMessage({{ text: '{text}' }})")
        return chat("return chat.lastMessage.parts[1]")

    def decide(part, **verdict):
        answer = json.dumps({"id": part["approval"]["id"], **verdict})
        chat(f"await chat.addToolApprovalResponse({answer}); await chat.sendMessage()")

    first = asks("Cancel 7", "7")
    assert (first["state"], first["input"]) == ("approval-requested", {"number": "7"})
    second = asks("Cancel 8", "8")
    chat("await chat.sendMessage({ text: 'Later' })")
    assert settled(chat) == ["Cancel 7", "Sure?", "Cancel 8", "Sure?", "Later", "re: Later"]
    gateway.kill_and_restart()
    provider.script("Cancelled.", "Kept.")
    decide(first, approved=True)
    assert "Order 7 is cancelled" in sent(provider)[-1]
    decide(second, approved=False, reason="I want it.")
    assert "I want it." in sent(provider)[-1]
    texts = ["Cancel 7", "Sure?Cancelled.", "Cancel 8", "Sure?Kept.", "Later", "re: Later"]
    assert settled(chat) == texts
    chat("await chat.resumeStream()")
    assert settled(chat) == texts
    states = chat("return [1, 3].map((at) => chat.messages[at].parts[1].state)")
    assert states == ["output-available", "output-denied"]


def test_openais_python_sdk_is_answered_once_over_a_dropped_connection(provider, proxy, gateway):
    import openai

    with openai.OpenAI(base_url=f"{proxy.origin}/v1", api_key=SECRET) as client:
        assert "openclaw/main" in [model.id for model in client.models.list()]
        assert client.models.retrieve("openclaw/main").id == "openclaw/main"
        asking = {"model": "openclaw", "messages": [{"role": "user", "content": "yes"}]}
        for fields in ({"user": "u"}, {"user": "u"}, {}):
            proxy.cut_at = b"chat.completion"
            answer = client.chat.completions.create(**asking, **fields)
            assert (answer.choices[0].message.content, proxy.cut_at) == ("re: yes", None)
        assert len(provider.requests) == 3
        with client.chat.completions.stream(**asking, stream_options={"include_usage": True}) as it:
            whole = it.get_final_completion()
        assert (whole.choices[0].message.content, whole.usage.total_tokens > 0) == ("re: yes", True)

        provider.script(Fail(401, "No such key."))
        with pytest.raises(openai.InternalServerError, match="No such key"):
            client.chat.completions.create(**asking, user="u")
        provider.script(Fail(401, "No such key."))
        with pytest.raises(openai.APIError, match="No such key"):
            list(client.chat.completions.create(**asking, stream=True))
        assert len(provider.requests) == 6


def test_openais_node_sdk_is_answered_once_over_a_dropped_connection(
    node, provider, proxy, gateway
):
    node(f"globalThis.client = new OpenAI({{ baseURL: '{proxy.origin}/v1', apiKey: '{SECRET}' }})")
    asking = "{ model: 'openclaw', user: 'u', messages: [{ role: 'user', content: 'yes' }] }"
    for code in (f"create({asking})", f"stream({asking}).finalChatCompletion()"):
        proxy.cut_at = b"chat.completion"
        answer = node(f"return await client.chat.completions.{code}")
        assert (answer["choices"][0]["message"]["content"], proxy.cut_at) == ("re: yes", None)
    assert sent(provider) == ["yes", "re: yes", "yes"]
    assert len(provider.requests) == 2


@pytest.fixture
def example(provider, tmp_path):
    """The example, built and started as its docstring says."""
    web, environment = installed()
    folder = shutil.copytree(EXAMPLES / "web_chat", tmp_path / "web_chat")
    (folder / "node_modules").symlink_to(web / "node_modules")
    subprocess.run(["npm", "run", "build"], cwd=folder, env=environment, check=True)
    with Server("-m", "uvicorn", "server:app", "--port", "{port}", cwd=folder) as server:
        yield server


def test_the_example_page_in_chromium(example, provider):
    from playwright.sync_api import expect

    assert len((EXAMPLES / "web_chat/chat.jsx").read_text().splitlines()) < 60
    with open_chromium() as browser:
        page, errors = browser.new_page(), []
        page.on("pageerror", lambda error: errors.append(error))

        def send(text):
            expect(page.get_by_role("button", name="Send")).to_be_enabled(timeout=30_000)
            page.get_by_label("Message").fill(text)
            page.keyboard.press("Enter")

        def shows(*texts):
            expect(page.locator("article > p")).to_have_text(list(texts), timeout=30_000)

        page.goto(example.origin)
        provider.script(Say("Lost <b>words</b>", hold=threading.Event()), "Whole.")
        send("One")
        shows("One", "Lost <b>words</b>")
        page.reload()
        shows("One", "Lost <b>words</b>")
        example.kill_and_restart()
        shows("One", "Whole.")
        expect(page.get_by_role("alert")).to_have_count(0)

        page.once("dialog", lambda dialog: dialog.accept("Two"))
        page.get_by_role("button", name="Edit").click()
        shows("Two", "re: Two")
        provider.script(Say("Again", hold=threading.Event()))
        page.get_by_role("button", name="Regenerate").click()
        shows("Two", "Again")
        page.get_by_role("button", name="Stop").click()
        send("Three")
        shows("Two", "Again", "Three", "re: Three")

        provider.script(Say(calls=[("cancel_order", {"number": "7"})]), "Sure?", "Cancelled.")
        send("Four")
        expect(page.get_by_text("Sure?")).to_be_visible(timeout=30_000)
        page.get_by_role("button", name="Approve").click()
        shows("Two", "Again", "Three", "re: Three", "Four", "Sure?", "Cancelled.")

        stranger = browser.new_page()
        stranger.add_init_script(f"localStorage.chat = '{page.evaluate('localStorage.chat')}'")
        stranger.goto(example.origin)
        expect(stranger.get_by_label("Message")).to_be_visible()
        expect(stranger.locator("article")).to_have_count(0)
    assert errors == []
