"""Checks of tool calls that came in one message, and may have run at the same time."""

from itertools import combinations

from turnkeeper.testing.chaos.checker.ledger import Ledger, tags_in
from turnkeeper.testing.chaos.checker.verdict import Promise, Verdict


def check_calls(ledger: Ledger, verdict: Verdict) -> None:
    ran = {work.name: work for work in ledger.work if work.kind == "tool"}
    are_unique = len({work.call_id for work in ran.values()} - {""}) == len(ran)
    verdict.require(Promise.ONCE_IN_ORDER, are_unique, "two tool calls had the same call_id")
    for work in ledger.work:
        tags = work.tool_tags
        for (start, earlier), (end, later) in combinations(enumerate(tags), 2):
            if later in ran and not work.parallel_tags.issuperset(tags[start : end + 1]):
                has_waited = (
                    earlier in ran and ran[earlier].ended_seconds <= ran[later].began_seconds
                )
                verdict.require(
                    Promise.ONCE_IN_ORDER, has_waited, f"{later} did not wait for {earlier}"
                )
        for said in work.request:
            if (
                said.role == "tool"
                and said.call_ids[0].startswith("call-t")
                and said.text[:2] == "[t"
            ):
                own = [f"call-{tag}" for tag in tags_in(said.text)[:1]] == [*said.call_ids]
                verdict.require(Promise.VALID_REQUEST, own, f"{said.call_ids} got another's result")
