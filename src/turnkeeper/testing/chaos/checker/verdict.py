"""The promises, how often each was checked, and where one was broken."""

from collections import Counter
from enum import IntEnum
from typing import NamedTuple


class Promise(IntEnum):
    DURABLE = 1
    ONCE_IN_ORDER = 2
    ONE_WRITER = 3
    REAL_SUMMARY = 4
    VALID_REQUEST = 5
    ABORT_WINS = 6
    OWN_TROUBLE = 7
    NO_LOSS_OR_LEAK = 8
    OUTAGE = 9
    WAITS = 10

    @property
    def wording(self) -> str:
        return f"{self.value}. {_WORDINGS[self.value - 1]}"


_WORDINGS = (
    "Acknowledged means durable",
    "Once, in order, with one outcome",
    "One writer per transcript",
    "A real summary, or no change",
    "Every request is one that a provider accepts",
    "An abort always wins",
    "One session's trouble is its own",
    "Defaults lose nothing and leak nothing",
    "A passing outage fails nothing",
    "A wait outlives the process, and is settled once",
)


class Violation(NamedTuple):
    promise: Promise
    detail: str

    def __str__(self) -> str:
        return f"{self.promise.wording}: {self.detail}"


class Verdict:
    def __init__(self) -> None:
        self.checks = Counter[Promise]()
        self.violations: list[Violation] = []

    def require(self, promise: Promise, holds: object, otherwise: str) -> bool:
        self.checks[promise] += 1
        if not holds:
            self.violations.append(Violation(promise, otherwise))
        return bool(holds)
