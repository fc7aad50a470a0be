"""The hooks around every model call: a reply's, a summary's or a memory flush's."""

from collections.abc import Callable, Sequence
from typing import cast

import trio
from msgspec.structs import asdict

from turnkeeper.compaction.budget import total_tokens
from turnkeeper.errors import ModelError
from turnkeeper.models.model import Completion, Model, ModelRequest
from turnkeeper.models.prices import priced
from turnkeeper.models.wrapper import ModelWrapper
from turnkeeper.plugins.registry import ModelCall, ModelCallResult, Purpose
from turnkeeper.runs.usage import Account
from turnkeeper.runtime.services.shared import Services
from turnkeeper.tools.context import ToolContext
from turnkeeper.transcript.tokens import estimate_tokens


def hooked(
    models: Sequence[Model], services: Services, context: ToolContext, account: Account
) -> Sequence[Model]:
    if not services.plugins.watches_model_calls:
        return models
    return [_Hooked(model, services, context, account) for model in models]


class _Hooked(ModelWrapper):
    def __init__(
        self, inner: Model, services: Services, context: ToolContext, account: Account
    ) -> None:
        super().__init__(inner)
        self._services, self._context, self._account = services, context, account

    async def complete(self, request: ModelRequest, on_text: Callable[[str], None]) -> Completion:
        call = ModelCall(
            session_key=self._context.session_key,
            run_id=self._context.run_id,
            sender=self._context.sender,
            metadata=self._context.metadata,
            model=self.info.ref,
            purpose=cast(Purpose, self._account.purpose),
            billed_to=self._account.sender,
            estimated_tokens=estimate_tokens(request.system) + total_tokens(request.messages),
        )
        if reason := await self._services.plugins.before_model_call(call):
            raise ModelError("refused", f"The call to {call.model} was refused: {reason}")
        completion = await self.inner.complete(request, on_text)
        usage = priced(completion.usage, self.info.prices, self._services.clock.now_ms())
        with trio.CancelScope(shield=True):  # It was paid for, aborted or not.
            await self._services.plugins.after_model_call(
                ModelCallResult(**asdict(call), usage=usage)
            )
        await trio.lowlevel.checkpoint_if_cancelled()
        return completion
