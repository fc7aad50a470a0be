"""A FastAPI app with a conversation for each user. It also serves the gateway, for its operators.

    uvicorn fastapi_app:app
    curl -N localhost:8000/chat -H "X-User: u17" --json '{"text": "Hello"}'

`X-User` stands for your own login: as it is, anyone can be anyone.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated

from fastapi import Body, Depends, FastAPI, Header, Request
from fastapi.responses import JSONResponse, StreamingResponse

import turnkeeper


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, object]]:
    tickets = asyncio.Queue[tuple[str, str]]()  # Like a database pool, it belongs to this loop.

    async def open_ticket(context: turnkeeper.ToolContext, problem: str) -> str:
        """Pass a problem on to the support team."""
        await tickets.put((context.session_key, problem))
        return f"Opened ticket {tickets.qsize()}."

    async with (
        turnkeeper.open_runtime(
            tools=[open_ticket], instructions="You are a help desk."
        ) as runtime,
        turnkeeper.open_gateway(runtime),
    ):
        yield {"runtime": runtime}


app = FastAPI(lifespan=lifespan)

User = Annotated[str, Header(alias="X-User")]


async def session_of(request: Request, user: User) -> turnkeeper.Session:
    runtime: turnkeeper.Runtime = request.state.runtime
    # `route` makes a safe key of any id. Sending by that key alone queues no deliveries.
    return runtime.session(runtime.route(turnkeeper.Inbound("web", user)).key)


Session = Annotated[turnkeeper.Session, Depends(session_of)]


@app.post("/chat")
async def chat(
    session: Session,
    user: User,
    text: Annotated[str, Body(embed=True)],
    idempotency_key: Annotated[str | None, Header()] = None,
) -> StreamingResponse:
    """Stream the reply. If the browser leaves, the run goes on, and `/history` will have it."""
    run = await session.send(text, sender=user, idempotency_key=idempotency_key)

    async def pieces() -> AsyncIterator[str]:
        try:
            async for piece in run.stream():
                yield piece
        except turnkeeper.TurnkeeperError as error:  # Its message is for operators, not for users.
            yield f"\n[{error.kind}]"

    return StreamingResponse(pieces(), media_type="text/plain")


@app.post("/stop")
async def stop(session: Session) -> list[str]:
    return list(await session.abort())


@app.get("/history")
async def history(session: Session) -> list[dict[str, str]]:
    authors = {turnkeeper.UserMessage: "user", turnkeeper.AssistantMessage: "assistant"}
    return [
        {"role": authors[type(message)], "text": message.text}
        for message in (await session.history()).messages
        if type(message) in authors and message.text
    ]


@app.exception_handler(turnkeeper.InvalidRequestError)
@app.exception_handler(turnkeeper.UnavailableError)
async def refused(request: Request, error: turnkeeper.TurnkeeperError) -> JSONResponse:
    return JSONResponse({"error": error.kind}, 503 if error.retryable else 400)
