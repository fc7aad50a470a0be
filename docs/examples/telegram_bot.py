"""A Telegram support bot, on python-telegram-bot, that loses nothing when it is killed.

    TELEGRAM_TOKEN=... python telegram_bot.py

Telegram forgets an update once a later one is asked for, and the library's `run_polling` asks
before its handlers have run. So this bot polls for itself, and moves on only from what is durable.
"""

import asyncio
import logging
import os
from datetime import timedelta

from telegram import Bot, Message
from telegram.error import BadRequest, ChatMigrated, Forbidden, NetworkError, RetryAfter

import turnkeeper

logger = logging.getLogger("bot")

ORDERS = {"101": ["a kettle, shipped on Monday"], "102": ["two mugs, waiting for payment"]}
PART_CHARS = 2048  # Telegram takes 4,096, and an emoji may count as two.


@turnkeeper.tool
async def my_orders(context: turnkeeper.ToolContext) -> list[str]:
    """List the orders of the customer who is asking."""
    return ORDERS.get(context.sender.id, []) if context.sender else []


async def take_in(bot: Bot, runtime: turnkeeper.Runtime, message: Message) -> None:
    if not (message.text and message.from_user):
        return
    is_direct = message.chat.type == "private"
    chat = turnkeeper.Inbound(
        channel="telegram",
        peer=str(message.chat_id),
        chat_type="direct" if is_direct else "group",
        thread=str(message.message_thread_id) if message.is_topic_message else None,
    )
    try:
        await runtime.route(chat).send(
            message.text,
            sender=turnkeeper.Sender(str(message.from_user.id), message.from_user.full_name),
            idempotency_key=str(message.message_id),  # An update that comes twice runs once.
            respond=is_direct or bot.name.lower() in message.text.lower(),
        )
    except turnkeeper.QuotaError as error:  # Asking again would hold up everyone else's updates.
        await message.reply_text(str(error))
    except turnkeeper.InvalidRequestError as error:  # Such as a chat that has been archived.
        logger.warning("Skipped a message: %s", error)


async def receive(bot: Bot, runtime: turnkeeper.Runtime) -> None:
    offset = None
    while True:
        try:
            for update in await bot.get_updates(offset, timeout=30, allowed_updates=["message"]):
                if update.message:
                    await take_in(bot, runtime, update.message)
                offset = update.update_id + 1
        except (NetworkError, RetryAfter, turnkeeper.UnavailableError) as error:
            await pause(error)


async def deliver(bot: Bot, runtime: turnkeeper.Runtime) -> None:
    deliveries = runtime.deliveries("telegram")
    async for delivery in deliveries:
        for start in range(0, len(delivery.text), PART_CHARS):
            await post(bot, delivery.route, delivery.text[start : start + PART_CHARS])
        await deliveries.confirm(delivery)


async def post(bot: Bot, chat: turnkeeper.Inbound, text: str) -> None:
    while True:
        try:
            await bot.send_message(chat.peer, text, message_thread_id=int(chat.thread or 0) or None)
            return
        except (BadRequest, ChatMigrated, Forbidden) as error:  # Trying again would not help.
            logger.warning("Cannot write to %s: %s", chat.peer, error)
            return
        except (NetworkError, RetryAfter) as error:
            await pause(error)


async def pause(error: Exception) -> None:
    logger.warning("Will try again: %s", error)
    wait = error.retry_after if isinstance(error, RetryAfter) else 1
    await asyncio.sleep(wait.total_seconds() if isinstance(wait, timedelta) else wait)


async def main() -> None:
    api = os.environ.get("TELEGRAM_API_URL", "https://api.telegram.org")
    async with (
        Bot(os.environ["TELEGRAM_TOKEN"], base_url=f"{api}/bot") as bot,
        turnkeeper.open_runtime(tools=[my_orders], instructions="You are a help desk.") as runtime,
        asyncio.TaskGroup() as tasks,
    ):
        tasks.create_task(receive(bot, runtime))
        tasks.create_task(deliver(bot, runtime))


if __name__ == "__main__":
    asyncio.run(main())
