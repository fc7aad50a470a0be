"""`turnkeeper.asgi_app`, in another program's server."""

import asyncio

import httpx2
import pytest
import trio

import turnkeeper
from tests.http.web import chat_post, completion
from turnkeeper.testing import InlineDisk, ScriptedModel

CONFIG = {"gateway": {"auth": {"token": "secret"}}}


def by_header(scope):
    return dict(scope["headers"]).get(b"x-user", b"").decode() or None


async def by_header_later(scope):
    return by_header(scope)


def client_of(app, **headers):
    transport = httpx2.ASGITransport(app, root_path="/bot")
    return httpx2.AsyncClient(
        transport=transport, base_url="https://shop.example/bot", headers=headers
    )


@pytest.mark.parametrize("identify", [by_header, by_header_later])
@pytest.mark.parametrize(
    "run", [trio.run, lambda main: asyncio.run(main())], ids=["trio", "asyncio"]
)
def test_the_hosts_users_each_have_their_own_sessions(tmp_path, run, identify):
    users = ["ann", "Ann", "ann:c1", "*", "group", "ä"]
    options = {"config": CONFIG, "models": [ScriptedModel()], "disk": InlineDisk()}

    async def main():
        async with turnkeeper.open_runtime(tmp_path, **options) as runtime:
            web = client_of(turnkeeper.asgi_app(runtime, identify=identify))
            for user in users:
                headers = {"x-user": user.encode(), "origin": "https://shop.example"}
                assert (
                    "finish"
                    in (await web.post("/api/chat", json=chat_post(user), headers=headers)).text
                )
                listed = await web.post("/rpc/sessions.list", headers=headers)
                [key] = [row["key"] for row in listed.json()["payload"]["sessions"]]
                asked, _ = (await runtime.session(key).history()).messages
                assert (asked.text, asked.sender.id, asked.in_group) == (user, user, False)
            assert (await web.get("/api/chat/c1")).status_code == 401
            assert (await web.get("/readyz")).json() == {"ok": True, "status": "ready"}
            assert (await web.post("/rpc/status", headers={"x-user": "ann"})).status_code == 403
            operator = {"authorization": "Bearer secret"}
            answer = await web.post("/v1/chat/completions", json=completion("hi"), headers=operator)
            assert answer.json()["choices"][0]["message"]["content"] == "re: hi"
        assert (await web.get("/api/chat/c1", headers={"x-user": "ann"})).status_code == 503
        assert (await web.get("/readyz")).status_code == 503

    run(main)


async def test_another_sites_page_cannot_act_on_a_users_cookies(world):
    config = {"gateway": {"controlUi": {"allowedOrigins": ["*"]}}}
    async with world.open(config) as runtime:
        web = client_of(turnkeeper.asgi_app(runtime, identify=lambda scope: 17))
        forged = await web.post("/api/chat/c1/stop", headers={"origin": "https://other.example"})
        assert (forged.status_code, (await web.post("/api/chat/c1/stop")).status_code) == (401, 200)


async def test_with_no_hook_and_no_secret_nobody_is_let_in(world):
    async with world.open() as runtime:
        for secret in ("", "Bearer ", "Bearer x"):
            web = client_of(turnkeeper.asgi_app(runtime), authorization=secret)
            assert (await web.post("/rpc/health")).status_code == 401
