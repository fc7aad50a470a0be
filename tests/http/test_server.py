"""HTTP itself: limits, origins, secrets and `/rpc`."""

import json
import random

import h11
import pytest
import trio
import trio.testing

from tests.gateway.peers import TOKEN, serving
from tests.http.web import Web, chat_post, completion
from tests.world import hang, texts, until
from turnkeeper.http import exchange, routes
from turnkeeper.methods.table import METHODS

ROUTES = [route for endpoint in routes.ENDPOINTS for route in endpoint.routes]
HEAD = f"Host: h\r\nAuthorization: Bearer {TOKEN}\r\n".encode()


def path_of(route, name="health"):
    return route.path.replace("{name}", name).replace("{name...}", name)


async def everything(stream):
    return b"".join([part async for part in stream])


async def test_every_route_needs_a_secret(world):
    async with serving(world) as site:
        for route in ROUTES:
            for secret in (None, "wrong", "tk_wrong"):
                response = await Web(site, secret).ask(route.verb, path_of(route), {})
                assert (response.status, response.headers["www-authenticate"]) == (401, "Bearer")


async def test_guessing_is_limited_and_the_limit_is_shared_with_websocket(world):
    async with serving(world) as site:
        for _ in range(10):
            await Web(site, "guess", "192.0.2.1").post("/rpc/health")
        response = await Web(site, TOKEN, "192.0.2.1").post("/rpc/health")
        assert (response.status, response.headers["retry-after"]) == (429, "300")
        assert not (await (await site.stranger("192.0.2.1")).log_in())["ok"]


async def test_a_method_takes_its_params_as_the_body_and_answers_as_a_frame_does(world):
    async with serving(world) as site:
        web = Web(site)
        answer = await web.rpc("agent", sessionKey="main", message="hi", idempotencyKey="r")
        assert answer["result"]["payloads"][0]["text"] == "re: hi"
        assert (await web.post("/rpc/health", b"\xef\xbb\xbf{}\r\n")).json["ok"]
        refused = await web.post("/rpc/chat.history", {"session": "main"})
        assert (refused.status, refused.json["error"]["code"]) == (400, "INVALID_REQUEST")
        assert "unexpected property 'session'" in refused.json["error"]["message"]
        assert (await web.post("/rpc/nope")).status == 404
        assert (await web.get("/rpc/health")).headers["allow"] == "POST"


async def test_a_subscription_is_a_stream_that_ends_with_its_token(world):
    async with serving(world) as site:
        user = await Web(site).for_user("u1")
        following = await user.open("POST", "/rpc/sessions.messages.subscribe", {"key": "web:u1:a"})
        await user.rpc("chat.send", sessionKey="web:u1:a", message="hi", idempotencyKey="r")
        await following.until('"state":"final"')
        assert following.events[0]["payload"]["subscribed"]
        [token] = (await Web(site).rpc("tokens.list"))["tokens"]
        await Web(site).rpc("tokens.revoke", id=token["id"])
        with pytest.raises(h11.RemoteProtocolError):
            await following.whole()
        assert not site.hub.audience.callers


async def test_a_webhook_that_does_not_wait_is_obeyed(world):
    async with serving(world) as site:
        body = b'{"sessionKey":"main","message":"hi","idempotencyKey":"r"}'
        async with site.dial() as stream:
            length = b"Content-Length: %d\r\n\r\n" % len(body)
            await stream.send_all(b"POST /rpc/chat.send HTTP/1.1\r\n" + HEAD + length + body)
        await trio.sleep(1)
        assert await texts(site.runtime.session()) == ["hi", "re: hi"]


@pytest.mark.parametrize(
    ("setting", "path"),
    [("chatCompletions", "/v1/models"), ("chat", "/api/chat"), ("rpc", "/rpc/a")],
)
async def test_an_endpoint_can_be_turned_off_by_itself(world, setting, path):
    config = {"gateway": {"http": {"endpoints": {setting: {"enabled": False}}}}}
    async with serving(world, config) as site:
        for each in ("/v1/models", "/api/chat", "/rpc/a"):
            assert ((await Web(site).get(each)).status == 404) == (each == path)


async def test_one_connection_serves_pipelined_and_chunked_requests_and_then_goes_idle(world):
    async with serving(world) as site:
        stream = site.dial()
        chunked = b"Transfer-Encoding: chunked\r\n\r\n1\r\n{\r\n1\r\n}\r\n0\r\n\r\n"
        await stream.send_all((b"POST /rpc/health HTTP/1.1\r\n" + HEAD + chunked) * 3)
        began = trio.current_time()
        assert (await everything(stream)).count(b"HTTP/1.1 200 OK") == 3
        assert 75 <= trio.current_time() - began < 80


async def test_a_body_is_asked_for_only_once_the_caller_is_known(world):
    async with serving(world) as site:
        waits = b"Expect: 100-continue\r\nContent-Length: 2\r\n\r\n"
        known, unknown = site.dial(), site.dial()
        await known.send_all(b"POST /rpc/health HTTP/1.1\r\n" + HEAD + waits)
        await unknown.send_all(b"POST /rpc/health HTTP/1.1\r\nHost: h\r\n" + waits)
        assert (await known.receive_some()).startswith(b"HTTP/1.1 100 ")
        assert (await everything(unknown)).startswith(b"HTTP/1.1 401 ")


@pytest.mark.parametrize(
    ("rest", "status", "seconds"),
    [
        (b"Content-Length: 99999999999\r\n\r\n", b"413", 0),
        (b"Transfer-Encoding: chunked\r\n\r\n20000\r\n" + b"x" * 0x20000, b"413", 0),
        (b"Transfer-Encoding: chunked\r\n\r\nzz\r\n", b"400", 0),
        (b"Transfer-Encoding: gzip\r\n\r\n", b"400", 0),
        (b"Cookie: " + b"x" * 40_000, b"431", 0),
        (b"Content-Length: 10\r\n\r\n{", b"408", exchange.BODY_SECONDS),
    ],
    ids=lambda value: repr(value)[:30],
)
async def test_a_request_past_a_limit_is_refused_and_closed(world, rest, status, seconds):
    async with serving(world) as site:
        stream, began = site.dial(), trio.current_time()
        await stream.send_all(b"POST /api/chat/c/stop HTTP/1.1\r\n" + HEAD + rest)
        assert (await everything(stream)).split()[1] == status
        assert trio.current_time() - began == pytest.approx(seconds, abs=1)


async def test_a_reader_that_stalls_is_dropped_and_its_run_goes_on(world):
    world.model.seconds = 100
    async with serving(world) as site:
        stream, body = (
            site.dial(pair=trio.testing.lockstep_stream_pair),
            json.dumps(chat_post("hi")),
        )
        length = b"Content-Length: %d\r\n\r\n" % len(body)
        await stream.send_all(b"POST /api/chat HTTP/1.1\r\n" + HEAD + length + body.encode())
        await trio.sleep(70)
        assert site.connections.count == 0
        await trio.sleep(40)
        assert await texts(site.runtime.session("chat:c1")) == ["hi", "re: hi"]


async def test_streams_count_as_connections_and_idle_ones_make_room(world):
    world.model.otherwise = hang
    async with serving(world, limit=2) as site:
        idle = await (await Web(site).open("GET", "/v1/models")).whole()
        streams = [await Web(site).open("POST", "/api/chat", chat_post("hi", chat=c)) for c in "ab"]
        assert await idle.stream.receive_some() == b""
        assert (await Web(site).get("/v1/models")).status == 503
        await streams[0].stream.aclose()
        await until(lambda: site.connections.count == 1)
        assert (await Web(site).get("/v1/models")).status == 200


@pytest.mark.parametrize(
    ("origin", "status", "has_cookies"),
    [
        ("https://shop.example", 200, True),
        ("http://localhost", 200, True),
        ("http://localhost:5173", 200, False),
        ("https://other.example", 403, False),
        ("null", 403, False),
    ],
)
async def test_a_page_needs_an_allowed_origin(world, origin, status, has_cookies):
    config = {"gateway": {"controlUi": {"allowedOrigins": ["https://shop.example"]}}}
    async with serving(world, config) as site:
        asks = {"access-control-request-method": "POST", "access-control-request-headers": "a, b"}
        preflight = await Web(site, None).ask(
            "OPTIONS", "/api/chat", b"", {"origin": origin, **asks}
        )
        response = await Web(site).get("/api/chat", {"origin": origin})
    assert (response.status, preflight.status) == (status, 204 if status == 200 else 403)
    for each in (preflight, response):
        assert (each.headers.get("access-control-allow-origin") == origin) == (status == 200)
        assert ("access-control-allow-credentials" in each.headers) == has_cookies


ODD = [
    None,
    True,
    -1,
    1e308,
    2**64,
    "",
    " ",
    "\0",
    "\ud800",
    "../..",
    "é" * 600,
    [],
    {},
    [[]],
    [None],
]
PICTURE = "data:image/png;base64,iVBORw0KGgo="


def mutated(value, chance):
    """`value` with one of its parts replaced or removed."""
    if not (isinstance(value, dict | list) and value) or chance.random() < 0.1:
        return chance.choice(ODD)
    copy = value.copy()
    name = chance.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
    if chance.random() < 0.15:
        del copy[name]
    else:
        copy[name] = mutated(copy[name], chance)
    return copy


def well_formed(chance):
    """A verb, a path and a body that would be served."""
    file = {"type": "file", "url": PICTURE, "mediaType": "image/png", "filename": "a.png"}
    chat = chat_post("hi", f"m{chance.randrange(5)}", trigger="submit-message")
    chat["messages"][0]["parts"].append(file)
    parts = [{"type": "text", "text": "hi"}, {"type": "image_url", "image_url": {"url": PICTURE}}]
    options = {"stream": True, "temperature": 1, "max_tokens": 9, "tool_choice": "auto"}
    options["response_format"] = {"type": "text", "json_schema": {"schema": {"type": "string"}}}
    method = chance.choice([name for name in METHODS if not METHODS[name].subscribes])
    known = {"key": "a", "sessionKey": "a", "message": "hi", "idempotencyKey": "r", "timeoutMs": 1}
    names = METHODS[method].decoder.type.__struct_encode_fields__
    params = {
        name: known.get(name, "x") for name in names if name in known or chance.random() < 0.2
    }
    return chance.choice(
        [
            ("POST", "/api/chat", chat),
            ("POST", "/api/chat", chat | {"messageId": chat["messages"][0]["id"]}),
            ("POST", "/api/chat", chat | {"trigger": "regenerate-message"}),
            ("POST", "/v1/chat/completions", completion(parts, "ho", "hi", **options)),
            ("POST", "/v1/chat/completions", completion("hi", "ho", parts, user="u", **options)),
            ("POST", f"/rpc/{method}", params),
            ("PATCH", "/api/chat/c1", {"title": "Hats"}),
            ((route := chance.choice(ROUTES)).verb, path_of(route, "c1") + "?limit=2&offset=0", {}),
        ]
    )


def malformed(chance):
    verb, path, body = well_formed(chance)
    data, headers = (
        json.dumps(mutated(body, chance) if chance.random() < 0.7 else body).encode(),
        {},
    )
    at, junk = chance.randrange(len(data)), chance.choice([b"\xff", b"[" * 5000, b"\\u", b"1e999"])
    match chance.randrange(8):
        case 0:
            data = data[:at] + junk + data[at + chance.randrange(2) * len(data) :]
        case 1:
            at = chance.randrange(5, len(path) + 1) if len(path) > 5 else len(path)
            path = (
                path[:at]
                + chance.choice(["%00", "%ff", "/", "/../", "9" * 30, "%0a", "-", "*"])
                + path[at:]
            )
        case 2 | 3:
            name = chance.choice(_HEADERS)
            headers[name] = chance.choice(
                [b"\xff\xfe", b"agent:x", b"a" * 900, b"..", b"1", b"http://["]
            )
    return verb, path, data, headers


_HEADERS = """x-openclaw-session-key x-openclaw-agent-id x-openclaw-model x-openwebui-chat-id origin
    x-openwebui-user-id idempotency-key x-stainless-retry-count authorization x-forwarded-for
    access-control-request-method""".split()  # noqa: SIM905


@pytest.mark.parametrize("seed", range(2))
async def test_no_malformed_request_is_the_servers_error(world, seed, caplog):
    chance, statuses = random.Random(seed), set()
    async with serving(world) as site:
        webs = [Web(site), await Web(site).for_user("u1")]
        for _ in range(300):
            request = malformed(chance)
            response = await chance.choice(webs).ask(*request)
            assert response.status != 500, (request, response.text)
            statuses.add(response.status)
    assert {200, 400, 403, 404} <= statuses
    assert [record for record in caplog.records if record.levelname == "ERROR"] == []
