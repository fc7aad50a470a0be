"""Storing what a job or a heartbeat says in the session of the chat that gets it.

This happens as an adapter is handed the delivery. So the chat's session has the question before
anyone can answer it, a crash loses nothing because the delivery is still unconfirmed, and a
message that no adapter ever took is in no chat's context.
"""

import logging

from turnkeeper.errors import TurnkeeperError, UnavailableError
from turnkeeper.runs.record import Request
from turnkeeper.runtime.background.addresses import session_of
from turnkeeper.runtime.handles.session import Session
from turnkeeper.runtime.supervision.supervisor import Supervisor
from turnkeeper.storage.sql.deliveries import Delivery
from turnkeeper.transcript.background import announcement_id

logger = logging.getLogger(__name__)


async def store_in_chat(supervisor: Supervisor, delivery: Delivery) -> None:
    """Durable on return, and done once however often it is called within a day.

    A session that refuses does not hold the delivery up. Raises `UnavailableError` only if the
    runtime is stopping: the next one hands the delivery out again.
    """
    if delivery.origin not in ("cron", "heartbeat"):
        return
    services = supervisor.services
    try:
        key = await session_of(
            services.storage, services.config, delivery.route, delivery.session_key
        )
        # A reply that was written in the chat's own session is there already.
        if key != delivery.session_key or delivery.status == "error":
            request = Request(text=delivery.text, origin=delivery.origin)
            await Session(supervisor, key)._say(request, announcement_id(delivery.id))
    except TurnkeeperError as error:
        if services.stopping and isinstance(error, UnavailableError):
            raise
        logger.warning("Delivery %s is not in its chat's context: %s", delivery.id, error)
