import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from turnkeeper import InvalidRequestError
from turnkeeper.protocol.params.chat import ChatHistory, ChatSend
from turnkeeper.protocol.params.sessions import List, Patch
from turnkeeper.protocol.reading import BadFrameError, read_params, read_request

SEND = {"message": "hi", "idempotencyKey": "k"}


def read(shape, params):
    frame = json.dumps({"type": "req", "id": "1", "method": "m", "params": params})
    request = read_request(frame.encode())
    return read_params(request.method, bytes(request.params), msgspec.json.Decoder(shape))


@pytest.mark.parametrize(
    ("shape", "params", "complaint"),
    [
        (List, {"foo": 1}, "at root: unexpected property 'foo'"),
        (ChatHistory, {}, "at root: must have required property 'sessionKey'"),
        (ChatHistory, {"sessionKey": "a", "limit": 5000}, "at /limit: expected `int` <= 1000"),
        (ChatSend, SEND | {"sender": {"id": "a", "x": 1}}, "at /sender: unexpected property 'x'"),
        (ChatSend, SEND | {"attachments": [3]}, "at /attachments/0: expected `object`"),
        (List, {"limit": 2**63}, "at /limit: expected `int` <="),
        (List, [], "at root: expected `object`"),
    ],
)
def test_a_complaint_names_the_place_in_the_words_that_clients_parse(shape, params, complaint):
    with pytest.raises(InvalidRequestError) as refusal:
        read(shape, params)
    assert str(refusal.value).startswith(f"invalid m params: {complaint}")


def test_a_complaint_does_not_echo_a_huge_key():
    with pytest.raises(InvalidRequestError) as refusal:
        read(List, {"k" * 100_000: 1})
    assert len(str(refusal.value)) < 400


def test_null_params_are_none():
    assert read(List, None) == List()


def test_half_a_surrogate_pair_is_mended():
    assert read(ChatSend, SEND | {"message": "a\ud83d"}).message == "a\ufffd"


def test_a_patch_tells_null_from_absent():
    assert read(Patch, {"key": "a", "label": None}).changes == {"label": None}


def test_depth_is_bounded_but_brackets_in_text_are_not_depth():
    assert read(ChatSend, SEND | {"message": "[" * 999}).message == "[" * 999
    with pytest.raises(BadFrameError, match="nested") as refusal:
        read(ChatSend, SEND | {"metadata": {"a": json.loads("[" * 70 + "]" * 70)}})
    assert refusal.value.request_id == "1"


@pytest.mark.parametrize(
    ("frame", "request_id"),
    [
        (b'{"type":"req","id":"q","method":"m","extra":1}', "q"),
        (b'{"id":"q","method":"m"}', "q"),
        (b'{"type":"req","id":"","method":"m"}', "invalid"),
        (b'{"type":"req","id":7,"method":"m"}', "invalid"),
        (b'{"type":"res","id":"q","ok":true}', "invalid"),
        (b"[1e999]", "invalid"),
        (b"null", "invalid"),
    ],
)
def test_a_malformed_frame_is_refused_under_its_id_if_it_has_one(frame, request_id):
    with pytest.raises(BadFrameError) as refusal:
        read_request(frame)
    assert refusal.value.request_id == request_id


@settings(deadline=None, database=None)
@given(st.integers(0, 70), st.integers(0, 3), st.binary(max_size=3))
def test_a_damaged_frame_is_read_ignored_or_refused(at, cut, inserted):
    frame = b'{"type":"req","id":"1","method":"m","params":{"search":"abc","limit":5}}'
    try:
        request = read_request(frame[:at] + inserted + frame[at + cut :])
        params = request and read_params("m", bytes(request.params), msgspec.json.Decoder(List))
    except InvalidRequestError as error:
        params = str(error)
    assert params is None or isinstance(params, List) or params.startswith("invalid ")
