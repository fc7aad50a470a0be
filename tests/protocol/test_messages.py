import json

from turnkeeper import jsontext
from turnkeeper.protocol.messages import MAX_MESSAGE_BYTES, MAX_PAGE_BYTES, bounded, page_of
from turnkeeper.transcript.parse import parse_entry


def entry(entry_id="e", **fields):
    line = {"type": "message", "id": entry_id, "timestamp": "2027-01-01T00:00:00.000Z", **fields}
    return parse_entry(json.dumps(line).encode())


def saying(text, role="assistant", entry_id="e", **more):
    return entry(
        entry_id, message={"role": role, "content": [{"type": "text", "text": text}], **more}
    )


def shown(stored, *limits):
    return bounded(stored, *limits)


def test_fields_and_blocks_that_we_do_not_know_are_kept():
    message = {"role": "user", "content": [{"type": "hologram", "x": 1}], "theirs": {"a": 1}}
    assert shown(entry(message=message)) == message | {
        "__openclaw": {"id": "e", "recordTimestampMs": 1_798_761_600_000}
    }


def test_a_number_that_python_cannot_hold_costs_only_its_field():
    stored = parse_entry(b'{"type":"message","message":{"role":"user","content":"hi","n":1e999}}')
    assert shown(stored)["content"] == "hi"


def test_the_silence_token_is_stripped_from_replies_only():
    assert shown(saying("Done. NO_REPLY"))["content"][0]["text"] == "Done."
    assert shown(saying("Done. NO_REPLY", "user"))["content"][0]["text"] == "Done. NO_REPLY"


def test_long_text_is_cut_and_marked():
    message = shown(saying("x" * 9000))
    assert (len(message["content"][0]["text"]), message["__openclaw"]["truncated"]) == (8001, True)
    assert shown(saying("x" * 9000), 9000)["content"][0]["text"] == "x" * 9000


def test_an_oversized_message_keeps_its_id_and_its_beginning():
    stored = saying("The start.", details="x" * MAX_MESSAGE_BYTES)
    assert len(jsontext.encode(bounded(stored))) < 500
    assert shown(stored)["content"][0]["text"].startswith("The start.")
    assert shown(stored)["__openclaw"].items() >= {"id": "e", "reason": "oversized"}.items()


def test_a_page_keeps_the_newest_that_fit():
    entries = [saying("x" * 100_000, entry_id=str(number)) for number in range(1, 71)]
    page = page_of(entries, 100_000, last_seq=70)
    assert (
        MAX_PAGE_BYTES - 101_000
        < sum(len(jsontext.encode(each)) for each in page)
        <= MAX_PAGE_BYTES
    )
    marks = [each["__openclaw"] for each in page]
    assert marks[-1]["id"] == "70"
    assert all(mark["id"] == str(mark["seq"]) for mark in marks)


def test_a_compaction_is_a_line_of_the_systems_and_a_custom_message_shows_its_text():
    compaction = shown(entry(type="compaction", summary="Long."))
    assert (compaction["role"], compaction["__openclaw"]["kind"]) == ("system", "compaction")
    custom = shown(entry(type="custom_message", customType="t", content="Hi.", display=True))
    assert custom["content"] == [{"type": "text", "text": "Hi."}]
