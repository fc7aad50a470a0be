"""Bodies that come compressed. Requests ask for none, but some proxies compress regardless."""

import zlib

from turnkeeper.models.transport.exchange import Response, Take, TransportError

_MAX_READ_BYTES = 262_144
"""Of each read's result, so that the reader's size limits apply before memory is spent."""
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32


def decompressed(response: Response) -> Response:
    """`response`, or else a view of it whose `read` undoes its content encoding."""
    encoding = response.headers.get("content-encoding", "").strip().lower()
    return response if encoding in ("", "identity") else _Decompressed(response, encoding)


class _Decompressed:
    def __init__(self, response: Response, encoding: str) -> None:
        self.status, self.headers = response.status, response.headers
        self._response = response
        self._encoding = encoding
        self._decoder = zlib.decompressobj(_GZIP_OR_ZLIB)
        self._unread = b""

    @property
    def exhausted(self) -> bool:
        return self._response.exhausted and self._decoder.eof and not self._unread

    async def gather(self, seconds: float, take: Take | None = None) -> None:
        if not self._unread:
            await self._response.gather(seconds)

    async def read(self) -> bytes:
        while not (data := self._decode()):
            if not self._unread:
                self._unread = await self._response.read()
                if not self._unread:
                    break
        return data

    async def release(self) -> None:
        await self._response.release()

    def _decode(self) -> bytes:
        if self._decoder.eof:  # A gzip body may be several, one after another.
            if not self._unread:
                return b""
            self._decoder = zlib.decompressobj(_GZIP_OR_ZLIB)
        try:
            data = self._decoder.decompress(self._unread, _MAX_READ_BYTES)
        except zlib.error:
            why = f"its answer is compressed as {self._encoding!r}, and cannot be read"
            raise TransportError(why, waiting_helps=False) from None
        decoder = self._decoder
        self._unread = decoder.unused_data if decoder.eof else decoder.unconsumed_tail
        return data
