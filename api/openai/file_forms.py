"""Read a multipart form as it arrives: one file of any size, and a few short fields."""

import re
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from typing import Any

from fastapi import Request
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from queue_service.api.http.incoming import next_chunk
from queue_service.base import wording
from queue_service.protocol.envelope import RefusedError

MAX_OVERHEAD_BYTES = 64 << 10
"""The limit on everything in a form apart from the file."""
MAX_FILENAME_CHARACTERS = 1000

FILE = "file"


class Form:
    """A streaming parser for an upload. Starlette's own would spool the whole file to disk."""

    def __init__(self, request: Request, check_field: Callable[[str, str], None]) -> None:
        """`check_field` is called as each field ends, so a bad one is refused before the file."""
        self.fields: dict[str, str] = {}
        self.filename: str | None = None
        self._request = request
        self._check_field = check_field
        self._header, self._value, self._text = bytearray(), bytearray(), bytearray()
        self._disposition = b""
        self._name = ""
        self._pieces: list[bytes] = []
        self._is_complete = False
        callbacks: Any = {
            "on_header_field": lambda data, start, end: self._header.extend(data[start:end]),
            "on_header_value": lambda data, start, end: self._value.extend(data[start:end]),
            "on_header_end": self._end_header,
            "on_headers_finished": self._begin_part,
            "on_part_data": self._take,
            "on_part_end": self._end_part,
            "on_end": self._end,
        }
        with _as_refusal():
            self._parser = MultipartParser(_boundary(request), callbacks)

    async def content(self) -> AsyncIterator[bytes]:
        """Yield the file's bytes. When the iteration ends, the whole form has been read."""
        overhead, chunks = 0, self._request.stream()
        while chunk := await next_chunk(chunks):
            with _as_refusal():
                self._parser.write(chunk)
            piece, self._pieces = b"".join(self._pieces), []
            overhead += len(chunk) - len(piece)
            if overhead > MAX_OVERHEAD_BYTES:
                message = f"Apart from the file, the form is over {MAX_OVERHEAD_BYTES >> 10} KiB."
                raise RefusedError("request_too_large", message, http_status=413)
            yield piece
        if not self._is_complete:
            raise _bad("The form ends before its last boundary.")
        if self.filename is None:
            raise _bad("file: Field required.", FILE)

    def _end_header(self) -> None:
        if self._header.lower() == b"content-disposition":
            self._disposition = bytes(self._value)
        self._header.clear()
        self._value.clear()

    def _begin_part(self) -> None:
        options, self._disposition = parse_options_header(self._disposition)[1], b""
        self._name = options.get(b"name", b"").decode(errors="replace")
        if self._name in self.fields or (self._name == FILE and self.filename is not None):
            raise _bad(f"{wording.quoted(self._name)} is given twice.", self._name)
        if self._name == FILE:
            self.filename = _filename(options.get(b"filename"))
        elif b"filename" in options and not self._name.startswith(("purpose", "expires_after")):
            raise _bad(f"The file's field must be 'file', not {wording.quoted(self._name)}.", FILE)

    def _take(self, data: bytes, start: int, end: int) -> None:
        if self._name == FILE:
            self._pieces.append(data[start:end])
        else:
            self._text += data[start:end]

    def _end_part(self) -> None:
        if self._name != FILE:
            self.fields[self._name] = self._text.decode(errors="replace")
            self._text.clear()
            self._check_field(self._name, self.fields[self._name])

    def _end(self) -> None:
        self._is_complete = True


def _boundary(request: Request) -> bytes:
    if (encoding := request.headers.get("content-encoding", "identity").lower()) != "identity":
        message = f"Content-Encoding {wording.quoted(encoding)} is not supported."
        raise RefusedError("invalid_request", message, http_status=415)
    kind, options = parse_options_header(request.headers.get("content-type"))
    if kind.strip() != b"multipart/form-data" or not options.get(b"boundary"):
        raise _bad("Send multipart/form-data, as `curl -F purpose=batch -F file=@PATH` does.")
    return options[b"boundary"]


def _filename(sent: bytes | None) -> str:
    if sent is None:
        raise _bad("file: Must be a file with a name. With curl, write `-F file=@PATH`.", FILE)
    # Undo the three escapes that browsers and HTTP libraries apply.
    plain = re.sub(rb"%(22|0A|0D)", lambda escape: bytes([int(escape[1], 16)]), sent)
    if len(name := plain.decode(errors="replace")) > MAX_FILENAME_CHARACTERS:
        raise _bad(f"The file's name is over {MAX_FILENAME_CHARACTERS} characters.", FILE)
    return name


@contextmanager
def _as_refusal() -> Iterator[None]:
    try:
        yield
    except FormParserError as error:
        raise _bad(f"The body is not a valid multipart form: {error}.") from None


def _bad(message: str, param: str | None = None) -> RefusedError:
    return RefusedError("invalid_request", message, param=param)
