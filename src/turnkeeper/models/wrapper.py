"""The base of every model that adds something around another model's calls."""

from turnkeeper.models.model import Model, ModelInfo


class ModelWrapper:
    """Shares `info` with the model inside, as an overflow corrects that model's window."""

    def __init__(self, inner: Model) -> None:
        self.inner = inner

    @property
    def info(self) -> ModelInfo:
        return self.inner.info

    @info.setter
    def info(self, info: ModelInfo) -> None:
        self.inner.info = info
