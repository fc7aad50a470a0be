"""Running a command's async body, with the library's warnings shown as remarks."""

import logging
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any, ParamSpec

import trio

from turnkeeper.cli.terminal import remark

P = ParamSpec("P")


class _Remarks(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.show: Callable[[str], None] = remark

    def emit(self, record: logging.LogRecord) -> None:
        self.show(self.format(record))


_remarks = _Remarks()


def in_trio(body: Callable[P, Coroutine[Any, Any, None]]) -> Callable[P, None]:
    """Lets click call an async function."""

    @wraps(body)
    def run(*args: P.args, **kwargs: P.kwargs) -> None:
        logger = logging.getLogger("turnkeeper")
        logger.addHandler(_remarks)
        try:
            trio.run(partial(body, *args, **kwargs))
        finally:
            logger.removeHandler(_remarks)

    return run


@contextmanager
def warnings_to(show: Callable[[str], None]) -> Iterator[None]:
    before, _remarks.show = _remarks.show, show
    try:
        yield
    finally:
        _remarks.show = before
