"""Measure recall on a LoCoMo file: python tools/recall_eval.py PATH

Each conversation is sent to a session of a real runtime, one `speaker: text` message a turn, on its
own dates; so daily resets spread it over many archives. Each question of categories 1 to 4 is one
query, and no model is involved. A question's score is the share of its evidence turns that are
whole in the one answer of at most 8,000 characters that `history_search` would give.
"""

import argparse
import json
import re
import tempfile
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from statistics import mean
from typing import Any

import trio

import turnkeeper
from turnkeeper.testing import FakeClock, ScriptedModel
from turnkeeper.transcript.recall import MAX_ANSWER_CHARS, answer


def turns(conversation: dict[str, Any]) -> Iterator[tuple[datetime, str, str]]:
    """The time, id and text of each."""
    for name, sitting in conversation.items():
        if re.fullmatch(r"session_\d+", name):
            moment = datetime.strptime(conversation[f"{name}_date_time"], "%I:%M %p on %d %B, %Y")
            for turn in sitting:
                text = f"{turn['speaker']}: {turn['text']}".strip()
                yield moment.replace(tzinfo=UTC), turn["dia_id"], text


async def evaluate(sample: dict[str, Any], dated: bool) -> list[float]:
    """The score of each question that has evidence."""
    clock, texts, scores = FakeClock(), {}, []
    with tempfile.TemporaryDirectory() as state:
        async with turnkeeper.open_runtime(state, models=[ScriptedModel()], clock=clock) as runtime:
            session = runtime.session()
            for moment, turn_id, text in turns(sample["conversation"]):
                if dated:
                    clock.set(moment.isoformat())
                texts[turn_id] = text
                await (await session.send(text, respond=False)).reply()
            for question in sample["qa"]:
                named = re.findall(r"D\d+:\d+", " ".join(question.get("evidence", ())))
                evidence = [texts[turn_id] for turn_id in set(named) if turn_id in texts]
                if evidence and question["category"] <= 4:
                    hits = await session.search(question["question"])
                    assert len(answer(hits, UTC)) <= MAX_ANSWER_CHARS
                    shown = {hit.text for hit in hits}
                    scores.append(mean(text in shown for text in evidence))
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path)
    parser.add_argument("--undated", action="store_true", help="send every turn on the same day")
    options = parser.parse_args()
    scores: list[float] = []
    for sample in json.loads(options.path.read_bytes()):
        found = trio.run(evaluate, sample, not options.undated)
        print(f"{sample['sample_id']:10} {len(found):4} questions  {mean(found):.1%}")
        scores += found
    print(f"{'all':10} {len(scores):4} questions  {mean(scores):.1%}")


if __name__ == "__main__":
    main()
