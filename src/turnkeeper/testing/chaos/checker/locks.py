"""Checks that each process keeps to the transcripts' lock files, at each step on the disk."""

from collections.abc import Callable
from datetime import datetime
from functools import lru_cache

from turnkeeper.testing.chaos.checker.transcripts import Json, parse
from turnkeeper.testing.chaos.checker.verdict import Promise, Verdict
from turnkeeper.testing.files import Files


class LockWitness:
    def __init__(
        self, verdict: Verdict, files: Files, now_ms: Callable[[], int], stale_ms: int
    ) -> None:
        self._require = verdict.require
        self._files, self._now_ms, self._stale_ms = files, now_ms, stale_ms
        self._makers: dict[str, int] = {}

    def step(self, pid: int, action: str, path: str) -> None:
        if action == "create":
            self._makers[path] = pid
        elif action in ("write", "truncate", "rename") and path.endswith(".jsonl"):
            is_new = self._makers.get(path) == pid and not self._files.read(path)
            self._require(
                Promise.ONE_WRITER,
                is_new or self._claim(f"{path}.lock").get("pid") == pid,
                f"process {pid} began to {action} {path} without its lock",
            )
        elif action == "remove" and path.endswith(".jsonl.lock"):
            file, claim = self._files.find(path), self._claim(path)
            if file and claim and claim["pid"] != pid:
                made_ms = datetime.fromisoformat(claim["createdAt"]).timestamp() * 1000
                self._require(
                    Promise.ONE_WRITER,
                    not file.flocks or self._now_ms() - made_ms >= self._stale_ms,
                    f"process {pid} took {path} from a live holder before it was stale",
                )

    def _claim(self, path: str) -> Json:
        return _parse_claim(self._files.read(path) or b"")


@lru_cache(maxsize=32)
def _parse_claim(data: bytes) -> Json:
    return parse(data) or {}
