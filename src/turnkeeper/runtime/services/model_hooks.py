"""The hooks around every model call: a reply's, a summary's or a memory flush's."""

from collections.abc import Callable, Sequence

import trio
from msgspec.structs import asdict

from turnkeeper.compaction.budget import total_tokens
from turnkeeper.errors import ModelError
from turnkeeper.models.model import Completion, Model, ModelInfo, ModelRequest
from turnkeeper.plugins.registry import ModelCall, ModelCallResult, Plugins, Purpose
from turnkeeper.tools.function import ToolContext
from turnkeeper.transcript.tokens import estimate_tokens
from turnkeeper.turn.loop import priced


def metered(
    models: Sequence[Model], plugins: Plugins, context: ToolContext, purpose: Purpose
) -> Sequence[Model]:
    if not plugins.watches_model_calls:
        return models
    bare = (model.inner if isinstance(model, _Metered) else model for model in models)
    return [_Metered(model, plugins, context, purpose) for model in bare]


class _Metered:
    def __init__(
        self, inner: Model, plugins: Plugins, context: ToolContext, purpose: Purpose
    ) -> None:
        self.inner, self._plugins, self._context, self._purpose = inner, plugins, context, purpose

    @property
    def info(self) -> ModelInfo:
        return self.inner.info

    @info.setter
    def info(self, info: ModelInfo) -> None:
        self.inner.info = info

    async def complete(self, request: ModelRequest, on_text: Callable[[str], None]) -> Completion:
        call = ModelCall(
            session_key=self._context.session_key,
            run_id=self._context.run_id,
            sender=self._context.sender,
            metadata=self._context.metadata,
            model=self.info.ref,
            purpose=self._purpose,
            estimated_tokens=estimate_tokens(request.system) + total_tokens(request.messages),
        )
        if reason := await self._plugins.before_model_call(call):
            raise ModelError("refused", f"The call to {call.model} was refused: {reason}")
        completion = await self.inner.complete(request, on_text)
        usage = priced(completion.usage, self.info.prices)
        with trio.CancelScope(shield=True):  # It was paid for, aborted or not.
            await self._plugins.after_model_call(ModelCallResult(**asdict(call), usage=usage))
        await trio.lowlevel.checkpoint_if_cancelled()
        return completion
