"""The `turnkeeper` command, on a disk where every sync takes 5 ms more."""

import sqlite3
import time
from functools import partial
from typing import Any, Literal
from unittest.mock import patch

from turnkeeper.cli import main
from turnkeeper.disk import Disk

DELAY_SECONDS = 0.005


class SlowDisk(Disk):
    def _sync(self, fd: int) -> None:
        time.sleep(DELAY_SECONDS)
        super()._sync(fd)


class SlowDatabase(sqlite3.Connection):
    """SQLite syncs in C, once for a commit. Its occasional checkpoints are not slowed."""

    def commit(self) -> None:
        self._delay()
        super().commit()

    def __exit__(self, *raised: Any) -> Literal[False]:
        self._delay()
        return super().__exit__(*raised)

    def _delay(self) -> None:
        if self.in_transaction:
            time.sleep(DELAY_SECONDS)


if __name__ == "__main__":
    with (
        patch("turnkeeper.runtime.opening.Disk", SlowDisk),
        patch("sqlite3.connect", partial(sqlite3.connect, factory=SlowDatabase)),
    ):
        main()
