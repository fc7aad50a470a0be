"""A chat page on the AI SDK's `useChat`, with Turnkeeper mounted in FastAPI behind it.

    npm install && npm run build
    uvicorn server:app

Each browser is a user of its own, known by a random cookie. Put your own login in `visitor`.
"""

import secrets
from collections.abc import AsyncIterator, MutableMapping
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import FileResponse, HTMLResponse

import turnkeeper

PAGE = """<!doctype html><meta charset="utf-8"><title>Chat</title><link rel="icon" href="data:,">
<style>
  main { font: 16px/1.5 system-ui; max-width: 40rem; margin: 2rem auto }
  article { margin: 1rem 0; padding: .1rem 1rem; border-radius: .5rem; white-space: pre-wrap }
  .user { background: #eef } form { display: flex; gap: .5rem } input { flex: 1 }
</style>
<script src="/chat.js" defer></script>"""


@turnkeeper.tool(approval="user")
def cancel_order(number: str) -> str:
    """Cancel one of the customer's orders."""
    return f"Order {number} is cancelled."


def visitor(scope: MutableMapping[str, Any]) -> str | None:
    return Request(scope).cookies.get("visitor")


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with turnkeeper.open_runtime(
        tools=[cancel_order], instructions="You help shoppers."
    ) as runtime:
        app.mount("/", turnkeeper.asgi_app(runtime, identify=visitor))
        yield


app = FastAPI(lifespan=lifespan)


@app.get("/")
def page(request: Request) -> HTMLResponse:
    response = HTMLResponse(PAGE)
    name = request.cookies.get("visitor") or secrets.token_hex(16)
    response.set_cookie("visitor", name, max_age=365 * 24 * 3600, httponly=True)
    return response


@app.get("/chat.js")
def script() -> FileResponse:
    return FileResponse("dist/chat.js")
