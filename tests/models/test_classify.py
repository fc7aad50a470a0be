import json

from turnkeeper.models.classify import classify


def test_real_errors_are_read_as_labelled(shared):
    samples = json.loads((shared / "data/provider-errors.json").read_text())["errors"]
    names = {"class": "kind", "retry_after_s": "retry_after_seconds"}
    fields = ("attempted_tokens", "limit_tokens", "input_tokens", "output_tokens", "waiting_helps")
    wrong = {}
    for sample in samples:
        fault = classify(sample["status"], sample["body"], sample["headers"])
        for label in (*names, *fields):
            if label in sample and getattr(fault, names.get(label, label)) != sample[label]:
                wrong[sample["id"], label] = fault
    assert samples
    assert not wrong
