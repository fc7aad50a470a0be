"""A shop's support assistant: `uvicorn shop:web`. docs/tutorial.md walks through it."""

import asyncio
import os
import secrets
import sqlite3
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from typing import Annotated, Any

import httpx2
from fastapi import Body, FastAPI, Header, HTTPException, Request
from pydantic import Field

import turnkeeper
from turnkeeper import ToolContext, ToolError

CHANNEL, SECRET = os.environ["CHANNEL_URL"], os.environ["CHANNEL_SECRET"]
AGENTS = [
    {"id": "support", "default": True, "instructions": "You help the shop's customers."},
    {"id": "research", "instructions": "You compare products.", "tools": {"deny": ["*"]}},
]


def sql(statement: str, *values: object) -> list[Any]:
    with closing(sqlite3.connect(os.environ.get("SHOP_DB", "shop.db"))) as database, database:
        return database.execute(statement, values).fetchall()


def orders_of(sender: turnkeeper.Sender | None) -> list[Any]:
    return sql("SELECT number, item, dollars FROM orders WHERE customer = ?", sender and sender.id)


def my_orders(context: ToolContext) -> list[Any]:
    """List the customer's orders, each as its number, item and price."""
    return orders_of(context.sender)


@turnkeeper.tool(approval=lambda dollars: dollars > 20, idempotent=True)
def refund(context: ToolContext, number: str, dollars: Annotated[int, Field(gt=0)]) -> str:
    """Refund an order, or a part of its price. An order is refunded only once."""
    if not any(n == number and dollars <= price for n, _, price in orders_of(context.sender)):
        raise ToolError("The customer has no such order, or it cost less.")
    sql("INSERT OR IGNORE INTO refunds VALUES (?, ?, ?)", number, dollars, context.call_id)
    if not sql("SELECT 1 FROM refunds WHERE call_id = ?", context.call_id):
        raise ToolError("That order has been refunded already.")
    return f"Refunded {dollars} dollars."


@turnkeeper.tool(deferred=True)
def export_orders() -> str:
    """Prepare a list of all the customer's orders. It takes a while."""
    return "The export has started."  # `serve_waits` does the work, after a restart too.


async def export(runtime: turnkeeper.Runtime, wait: turnkeeper.Wait) -> None:
    await asyncio.sleep(float(os.environ.get("EXPORT_SECONDS", 60)))  # It stands for slow work.
    with suppress(turnkeeper.InvalidRequestError):  # The wait may have been cancelled since.
        await runtime.waits.resolve(wait, await asyncio.to_thread(orders_of, wait.sender))


async def post(to: str, text: str, message_id: str) -> None:
    """Keep trying until the channel has the message. It drops repeats by their id."""
    async with httpx2.AsyncClient(headers={"X-Secret": SECRET}) as http:
        while True:
            try:
                sent = await http.post(CHANNEL, json={"to": to, "text": text, "id": message_id})
                sent.raise_for_status()
                return
            except httpx2.HTTPError:
                await asyncio.sleep(5)


async def serve_waits(runtime: turnkeeper.Runtime, tasks: asyncio.TaskGroup) -> None:
    async for wait in runtime.waits.notices():
        if wait.kind == "deferred":
            tasks.create_task(export(runtime, wait))
        else:
            await post("staff", f"Approve {wait.tool} {wait.arguments}? {wait.id}", wait.id)
            await runtime.waits.confirm(wait)


async def serve_channel(runtime: turnkeeper.Runtime) -> None:
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(serve_waits(runtime, tasks))
        async for delivery in (deliveries := runtime.deliveries("sms")):
            await post(delivery.route.peer, delivery.text, delivery.id)
            await deliveries.confirm(delivery)


@asynccontextmanager
async def lifespan(web: FastAPI) -> AsyncIterator[dict[str, object]]:
    sql("CREATE TABLE IF NOT EXISTS orders (number TEXT PRIMARY KEY, customer, item, dollars)")
    sql("CREATE TABLE IF NOT EXISTS refunds (number TEXT PRIMARY KEY, dollars, call_id)")
    tools = [my_orders, refund, export_orders, turnkeeper.subagent("research")]
    async with (
        turnkeeper.open_runtime(tools=tools, config={"agents": {"list": AGENTS}}) as runtime,
        turnkeeper.open_gateway(runtime),  # The web chat, and the staff's console.
        asyncio.TaskGroup() as tasks,
    ):
        channel = tasks.create_task(serve_channel(runtime))
        yield {"runtime": runtime}
        channel.cancel()


web = FastAPI(lifespan=lifespan)


@web.post("/sms")
async def receive(
    request: Request, sms: Annotated[dict[str, str], Body()], x_secret: Annotated[str, Header()]
) -> None:
    """The channel's webhook. It returns once the message is durable, and a repeat runs once."""
    if not secrets.compare_digest(x_secret.encode(), SECRET.encode()):
        raise HTTPException(403)
    chat = request.state.runtime.route(turnkeeper.Inbound("sms", sms["from"]))
    await chat.send(sms["text"], sender=sms["from"], idempotency_key=sms["id"])
