import base64

import msgspec
import pytest

from turnkeeper import Image, InvalidRequestError
from turnkeeper.protocol.attachments import Attachment, blocks_of
from turnkeeper.transcript.attachments import MAX_IMAGE_CHARS

PNG = base64.b64encode(b"\x89PNG\r\n\x1a\n" + bytes(100)).decode()


def read(*attachments):
    return blocks_of(msgspec.convert(attachments, list[Attachment]))


@pytest.mark.parametrize(
    "attachment",
    [
        {"type": "image", "mimeType": "image/jpeg", "fileName": "a.jpg", "content": PNG},
        {"content": f"data:image/png;base64,{PNG}"},
        {"content": f"{PNG[:76]}\r\n{PNG[76:]}\n"},
        {"source": {"type": "base64", "media_type": "image/png", "data": PNG}},
    ],
)
def test_each_form_gives_the_same_image_of_the_type_that_its_bytes_say(attachment):
    assert read(attachment) == (Image(PNG, "image/png"),)


@pytest.mark.parametrize(
    ("content", "fragment"),
    [
        ("", "empty"),
        (base64.b64encode(b"PK\x03\x04").decode(), "not a PNG"),
        ("é", "not base64"),
        ("https://example.com/a.png", "not base64"),
        (PNG[:12] + "A" * MAX_IMAGE_CHARS, "more than"),
    ],
    ids=lambda value: value[:12],
)
def test_what_a_provider_would_refuse_is_refused_by_its_place(content, fragment):
    with pytest.raises(InvalidRequestError, match=f"Attachment 2 .*{fragment}"):
        read({"content": PNG}, {"content": content})


def test_the_number_of_images_is_bounded():
    with pytest.raises(InvalidRequestError, match="at most 20"):
        read(*[{"content": PNG}] * 21)
