"""A model call that nobody watches, so it must end by itself."""

import trio

from turnkeeper.errors import ModelError
from turnkeeper.models.model import Completion, Model, ModelRequest


async def complete_within(model: Model, request: ModelRequest, seconds: float) -> Completion:
    """Raises `ModelError` for every failure, so that the next model of a chain gets its turn."""
    try:
        with trio.move_on_after(seconds):
            return await model.complete(request, lambda _: None)
    except ModelError:
        raise
    except Exception as error:  # A model of the user's own can raise anything.
        raise ModelError("server_error", repr(error), waiting_helps=False) from error
    raise ModelError("timeout", f"No answer within {seconds:g} s.", waiting_helps=False)
