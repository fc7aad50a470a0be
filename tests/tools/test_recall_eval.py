import json

import trio

from tools.recall_eval import evaluate


def test_a_question_scores_the_share_of_its_evidence_that_is_found():
    said = ["My kiwi is ripe.", *(f"Filler {number}." for number in range(10)), "So is this."]
    turns = [{"speaker": "A", "dia_id": f"D1:{n}", "text": text} for n, text in enumerate(said)]
    sample = {
        "conversation": {"session_1": turns, "session_1_date_time": "1:56 pm on 8 May, 2023"},
        "qa": [
            {"question": "Kiwi?", "evidence": ["D1:0; D1:11"], "category": 1},
            {"question": "Kiwi?", "evidence": ["D1:0"], "category": 5},
        ],
    }
    assert trio.run(evaluate, sample, True) == [0.5]


def test_a_real_conversation_is_recalled(shared):
    sample = json.loads((shared / "data/locomo-first-five.json").read_bytes())[1]
    scores = trio.run(evaluate, sample, False)
    assert sum(scores) / len(scores) >= 0.88
