"""The tools of a trial whose calls wait or may be repeated, and the model's calls of them."""

from collections.abc import Awaitable, Callable
from typing import Any

from turnkeeper.runs.waits import wait_id_of
from turnkeeper.testing.chaos.checker.ledger import Order, Pending, Work
from turnkeeper.testing.chaos.stage import InjectedError, Node, Stage
from turnkeeper.tools.context import ToolContext
from turnkeeper.tools.function import tool
from turnkeeper.transcript.messages import ToolCall

PLACE_AN_ORDER = "order"
"""A message that starts with this has the model call one of these tools."""

_TOOLS: dict[str, Any] = {"pay": {}, "job": {"deferred": True}, "charge": {"idempotent": True}}
_KINDS = (
    *[("pay", "operator"), ("pay", "user"), ("job", None)] * 2,
    ("job", "operator"),
    ("charge", None),
    ("charge", "operator"),
)


class Orders:
    """`run` is what any tool does: it keeps a record, takes time, and may fail."""

    def __init__(
        self, stage: Stage, node: Node, run: Callable[[ToolContext, str], Awaitable[str]]
    ) -> None:
        self._stage, self._ledger, self._node, self._run = stage, stage.ledger, node, run
        seconds = stage.settings.wait_seconds
        self.tools = [
            tool(name=name, approval=self._approval, expires_seconds=seconds, **options)(self._fill)
            for name, options in (_TOOLS.items() if seconds else ())
        ]

    def call(self, work: Work) -> ToolCall:
        """A call for the model to make in its answer to `work`."""
        stage, tag = self._stage, self._ledger.new_tag("w", work.session)
        name, approver = stage.settings.order or stage.random.choice(_KINDS)
        self._ledger.orders[tag] = order = Order(tag, name, approver, work)
        return ToolCall(f"call-{tag}", name, order.arguments)

    async def _approval(self, context: ToolContext, item: str) -> bool | str:
        """This is asked before any wait is stored, so the ledger hears of each that may exist."""
        ledger = self._ledger
        order = ledger.orders[item.strip("[]")]
        for kind in ("approval",) * bool(order.approver) + ("deferred",) * (order.tool == "job"):
            wait_id = wait_id_of(context.call_id, kind)  # type: ignore[arg-type]
            if wait_id not in ledger.waits:
                since = ledger.ask("may wait", order.session, f"{order.tag} {kind} {wait_id}")
                ledger.waits[wait_id] = Pending(wait_id, kind, order, since)
        return order.approver == "operator" or order.approver or False

    async def _fill(self, context: ToolContext, item: str) -> str:
        order = self._ledger.orders[item.strip("[]")]
        if self._node.is_up and context.wait_id:
            self._ledger.ask("seen", order.session, context.wait_id).result = "open"
        try:
            return await self._run(context, order.tag)
        except InjectedError:
            order.has_failed = True
            raise
