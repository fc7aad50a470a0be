"""The files of `Session.send`, in each of the forms that a program may have them."""

import os
from collections.abc import Sequence

import trio

from turnkeeper.errors import InvalidRequestError
from turnkeeper.transcript.attachments import MAX_FILE_BYTES, MAX_FILES, attachment_of, from_base64
from turnkeeper.transcript.messages import Document, Image

File = str | os.PathLike[str] | tuple[str, bytes] | Document | Image
"""A path, a name with content, or a block."""


async def read_files(files: Sequence[File]) -> tuple[Image | Document, ...]:
    """Read and check them off the loop. Raises `InvalidRequestError`, naming the file."""
    if not isinstance(files, list | tuple) or len(files) > MAX_FILES:
        raise InvalidRequestError(f"`files` is a list of at most {MAX_FILES} files.")
    return await trio.to_thread.run_sync(
        lambda: tuple(_read(file, f"File {at}") for at, file in enumerate(files, 1))
    )


def _read(file: object, label: str) -> Image | Document:
    match file:
        case Image(str(data)):
            return attachment_of(from_base64(data, label), "", label)
        case Document(str(data), _, str(name)):
            return attachment_of(from_base64(data, label), name, label)
        case (str(name), bytes(content)):
            return attachment_of(content, name, f"{label}, {name!r},")
        case str() | os.PathLike():
            label = f"{label}, {os.fspath(file)[:200]!r},"
            try:
                with open(file, "rb") as opened:
                    content = opened.read(MAX_FILE_BYTES + 1)
            except (OSError, ValueError) as error:
                cause = getattr(error, "strerror", None) or error
                raise InvalidRequestError(f"{label} cannot be read: {cause}.") from None
            return attachment_of(content, os.path.basename(file), label)
    raise InvalidRequestError(
        f"{label} is not a path, a name with bytes, or a Document or an Image with base64 data."
    )
