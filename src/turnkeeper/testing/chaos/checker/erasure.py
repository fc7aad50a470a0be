"""Checks that an erased session's text is gone, and stays gone."""

from collections.abc import Mapping

from turnkeeper.testing.chaos.checker.ledger import Call, Ledger, tags_in
from turnkeeper.testing.chaos.checker.transcripts import Transcript, is_transcript
from turnkeeper.testing.chaos.checker.verdict import Promise, Verdict


def check_erased(ledger: Ledger, verdict: Verdict, erase: Call, files: Mapping[str, bytes]) -> None:
    """Forks keep their copies, and a workspace its notes, as the manual says."""
    erased = ledger.erased_by(erase)
    forks = [key for key in ledger.parents if erase.session in ledger.lineage(key)[1:]]
    # With its row deleted by hand and its first lines torn, nothing says whose a transcript is.
    may_be_nameless = any(c.asked < erase.told for c in ledger.find(erase.session, "row deleted"))
    for path, data in files.items():
        if may_be_nameless and is_transcript(path) and not Transcript.read(path, data).session:
            continue
        if forks and not (
            is_transcript(path) and Transcript.read(path, data).session == erase.session
        ):
            continue
        if "/memory/" not in path:
            left = sorted(erased.intersection(tags_in(data.decode("latin-1").lower())))
            verdict.require(Promise.NO_LOSS_OR_LEAK, not left, f"{path} has {left} after {erase}")
