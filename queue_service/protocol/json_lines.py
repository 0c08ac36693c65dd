"""Read and write JSON Lines, accepting the encodings and compression that people use."""

import io
import json
from collections.abc import Iterator

from queue_service.base import text_files
from queue_service.protocol.limits import MAX_FILE_BYTES, MAX_REQUEST_BYTES

MAX_PHYSICAL_LINES = 100_000_000

_BREAKS = [(c.encode(), json.dumps(c)[1:-1].encode()) for c in "\x85\u2028\u2029"]


class UnreadableError(Exception):
    """A file can't be read beyond a line."""

    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line


def read_lines(
    file: io.BufferedReader, encoding: str | None = None
) -> Iterator[tuple[int, bytes | None]]:
    """Yield each non-blank line's number and UTF-8 bytes, or None for a line that is too long.

    The file may be gzipped, and in UTF-8, -16 or -32 or the given encoding. Invalid bytes are
    passed through, except in UTF-16 and -32, where they make line ends impossible to find.
    """
    number = size = 0
    try:
        file = text_files.unpack(file)
        encoding = text_files.encoding_of(file.peek(4)[:4], encoding)
        is_wide = encoding.startswith(("utf-16", "utf-32"))
        text = io.TextIOWrapper(file, encoding, "strict" if is_wide else "surrogateescape")
        while line := text.readline(MAX_REQUEST_BYTES + 2):
            number, size = number + 1, size + len(line)
            is_whole = len(line) < MAX_REQUEST_BYTES + 2 or line.endswith("\n")
            while not is_whole and size <= MAX_FILE_BYTES:
                rest = text.readline(MAX_REQUEST_BYTES)
                size, is_whole = size + len(rest), rest[-1:] in ("", "\n")
            if number > MAX_PHYSICAL_LINES:
                message = f"The file has over {MAX_PHYSICAL_LINES:,} lines, blank ones included."
                raise UnreadableError(number, message)
            if size > MAX_FILE_BYTES:
                message = f"The file's text is over the limit of {MAX_FILE_BYTES >> 30} GiB."
                raise UnreadableError(number, message)
            # Concatenated files have a byte order mark at the start of each.
            if data := line.lstrip("\ufeff").encode(errors="surrogateescape").strip():
                yield number, data if len(line) <= MAX_REQUEST_BYTES + 1 else None
    except text_files.GZIP_ERRORS:
        raise UnreadableError(number + 1, text_files.GZIP_DAMAGE) from None
    except UnicodeError as error:
        name = getattr(error, "encoding", "text").upper()
        message = f"The file starts as {name}, but is not valid {name} at or soon after this line."
        raise UnreadableError(number + 1, message) from None


def as_line(encoded: bytes) -> bytes:
    """End compact JSON with a newline, escaping Unicode line breaks that some readers split on."""
    if not encoded.isascii():
        for raw, escaped in _BREAKS:
            encoded = encoded.replace(raw, escaped)
    return encoded + b"\n"
