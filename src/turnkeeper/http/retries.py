"""Recognising a request that OpenAI's SDKs send again, with no idempotency key.

Two real messages can have equal bodies, so only a request whose retry count is above 0 is matched.
It is matched to the latest request of the same caller, session and body.
"""

import hashlib
from collections import OrderedDict

import trio

from turnkeeper import jsontext
from turnkeeper.runtime.handles.one_off import OneOff

WINDOW_SECONDS = 15 * 60
"""The SDKs wait up to ten minutes for an answer before they try again."""
MAX_REMEMBERED = 10_000


class Attempt:
    """A request and its retries."""

    def __init__(self, run_id: str) -> None:
        self.run_id = run_id
        self.one_off: OneOff | None = None
        """The turn of a request that names no session."""
        self.forget_at = trio.current_time() + WINDOW_SECONDS


class Retries:
    """The latest attempts, in memory. A session's are also found in storage, by `run_id_start`."""

    def __init__(self) -> None:
        self._latest: OrderedDict[str, Attempt] = OrderedDict()

    def find(self, digest: str) -> Attempt | None:
        self._forget_old()
        return self._latest.get(digest)

    def note(self, digest: str, run_id: str) -> Attempt:
        """Note a request as it arrives, so that a refused one's retry matches no earlier one."""
        self._latest.pop(digest, None)
        attempt = self._latest[digest] = Attempt(run_id)
        self._forget_old()
        return attempt

    def _forget_old(self) -> None:
        latest, now = self._latest, trio.current_time()
        while latest and (
            len(latest) > MAX_REMEMBERED or next(iter(latest.values())).forget_at < now
        ):
            latest.popitem(last=False)


def digest_of(caller: str, session_key: str | None, body: bytes) -> str:
    digest = hashlib.blake2b(jsontext.encode((caller, session_key)), digest_size=9)
    digest.update(body)
    return digest.hexdigest()


def run_id_start(digest: str) -> str:
    """How the id of each run that was made for this digest begins."""
    return f"chatcmpl-{digest}-"
