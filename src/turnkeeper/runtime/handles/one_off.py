"""A turn that belongs to no session: it is answered from the messages that it is given.

Nothing of it is stored, so it never parks, opens no wait, and ends when its caller is cancelled.
It has the agent's instructions, models and hooks, and takes a slot as any turn does.
"""

import logging
from collections.abc import Callable, Sequence

import trio
from msgspec.structs import replace

from turnkeeper.compaction.budget import budget_for
from turnkeeper.errors import RunFailedError, TurnkeeperError, UnavailableError
from turnkeeper.models.model import ModelInfo
from turnkeeper.runs.queue_policy import principal_of
from turnkeeper.runs.record import Outcome, Request
from turnkeeper.runtime.actor import outcomes
from turnkeeper.runtime.actor.view import SessionView
from turnkeeper.runtime.handles.validate import checked
from turnkeeper.runtime.services.slots import Slot
from turnkeeper.runtime.work import setup
from turnkeeper.transcript.context import Context
from turnkeeper.transcript.entries import Entry
from turnkeeper.transcript.messages import AssistantMessage, Message, ToolResultMessage, UserMessage
from turnkeeper.turn.loop import TurnHost, run_turn
from turnkeeper.turn.progress import Progress
from turnkeeper.turn.spans import run_span

logger = logging.getLogger(__name__)


class OneOff:
    """One request, across the attempts of a client that retries. `session` gives only its key."""

    def __init__(self, session: SessionView, run_id: str, *, with_tools: bool) -> None:
        self._session, self._run_id, self._with_tools = session, run_id, with_tools
        self._steps: list[Message] = []
        """The tool calls and results so far, from which a later attempt carries on."""
        self._outcome: Outcome | None = None
        self._attempting = trio.Lock()

    def check(self, request: Request) -> Request:
        """Return `request` for `answer`, or raise as `Session.submit` would."""
        if self._session.services.stopping:
            raise UnavailableError("The runtime is stopping. Try again once it is back.")
        return checked(request, None)

    async def answer(
        self, earlier: Sequence[Message], request: Request, on_text: Callable[[str], None]
    ) -> Outcome:
        """Answer `request`, which follows `earlier`. `on_text` gets all of the reply so far.

        A call after a cancelled one repeats no tool. A call after a finished one gives its outcome.
        """
        async with self._attempting:
            if self._outcome is None:
                with run_span("", self._session.agent_id, self._run_id, request) as end:
                    self._outcome = await self._attempt(earlier, request, on_text)
                    end(self._outcome)
                self._steps = []
            return self._outcome

    async def _attempt(
        self, earlier: Sequence[Message], request: Request, on_text: Callable[[str], None]
    ) -> Outcome:
        session, services = self._session, self._session.services
        progress = Progress(each for each in self._steps if isinstance(each, AssistantMessage))
        slot = Slot(services.slots, principal_of(request), is_for_a_person=True)
        show = (lambda text: None) if request.output else on_text  # It has yet to be checked.
        host = _Host(session, [*earlier, UserMessage(request.blocks)], self._steps, slot, show)
        seconds = request.timeout_seconds or session.agent.timeout_seconds
        try:
            with trio.move_on_after(seconds):
                turn = await setup.prepare_turn(session, self._run_id, request, Context)
                tools = setup.tools_without_a_session(turn) if self._with_tools else []
                await run_turn(replace(turn, tools=tools, needs_tools=bool(tools)), host, progress)
                return outcomes.outcome_of(progress, self._run_id, request)
            raise RunFailedError("timeout", f"The turn was stopped after {seconds:g} s.")
        except Exception as error:
            if not isinstance(error, TurnkeeperError):
                logger.exception("A turn with no session failed")
            return outcomes.failure(error, progress.usage)
        finally:
            slot.give_back()


class _Host(TurnHost):
    """Keeps the turn's messages in memory, and holds its slot only while a model is asked."""

    def __init__(
        self,
        session: SessionView,
        given: Sequence[Message],
        steps: list[Message],
        slot: Slot,
        on_text: Callable[[str], None],
    ) -> None:
        self._session, self._given, self._steps = session, given, steps
        self._slot, self._on_text = slot, on_text

    async def before_call(self, model: ModelInfo) -> None:
        await self._slot.take()

    def messages(self, model: ModelInfo) -> Sequence[Message]:
        agent, messages = self._session.agent, enumerate([*self._given, *self._steps])
        context = Context.of([Entry("message", str(at), message=each) for at, each in messages])
        return setup.messages_for(context, budget_for(model, agent), agent)

    async def store(self, message: AssistantMessage | ToolResultMessage) -> None:
        self._steps.append(message)
        self._slot.give_back()

    def on_text(self, text: str) -> None:
        self._on_text(text)
