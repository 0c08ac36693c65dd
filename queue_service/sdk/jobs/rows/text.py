"""Read a table's file as text, and report a wrong file type or encoding."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from queue_service.base import text_files, wording
from queue_service.protocol.limits import MAX_REQUEST_BYTES
from queue_service.sdk.jobs.rows.table import EncodingError, TableError

MAX_CHARACTERS = MAX_REQUEST_BYTES
"""The limit for a line, a CSV cell or a JSON row."""

_OTHER_FILES = {
    rb"PK\x03\x04": (
        "a zip archive, or a workbook other than .xlsx. Unpack it, or save it as .xlsx or CSV"
    ),
    rb"\xd0\xcf\x11\xe0": (
        "an .xls workbook, or one with a password. Save it as .xlsx or CSV, with no password"
    ),
    rb"BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|\x1f\x8b|.{257}ustar[\0 ][0 ]": (
        "an archive, or compressed twice or not with gzip. Unpack it first"
    ),
    rb"%PDF-|ARROW1\0|SQLite format 3\0|Obj\x01|\x89PNG|\xff\xd8\xff|\{\\rtf": (
        "not a table in a format that can be read. Save it as CSV, JSON or Parquet"
    ),
}
_BAD_BYTES = "\udcff"
"""Marks undecodable bytes. It is a lone surrogate, which decoded text never contains."""
_MARK_BAD_BYTES = "queue_service.mark_bad_bytes"
codecs.register_error(_MARK_BAD_BYTES, lambda error: (_BAD_BYTES, getattr(error, "end")))  # noqa: B009


@dataclass(frozen=True)
class TextFile:
    """A text file that is known to be valid in its encoding."""

    path: Path
    encoding: str

    @contextmanager
    def open(self, errors: str = "strict") -> Iterator[io.TextIOWrapper]:
        with open_bytes(self.path) as file:
            yield io.TextIOWrapper(file, self.encoding, errors, newline="")

    def lines(self) -> Iterator[str]:
        """Yield each physical line, with its line ending."""
        with self.open() as file:
            number = 0
            while line := file.readline(MAX_CHARACTERS + 1):
                number += 1
                if len(line) > MAX_CHARACTERS:
                    raise self.error(
                        number, f"It is over the limit of {MAX_CHARACTERS:,} characters. Split it."
                    )
                # Concatenated files have a byte order mark at the start of each.
                yield line.lstrip("\ufeff") if line[0] == "\ufeff" else line

    def error(self, line: int, message: str) -> TableError:
        return TableError(f"{self.path}, line {line}: {message}")


@contextmanager
def open_bytes(path: Path) -> Iterator[BinaryIO]:
    """Open a file's bytes, decompressed if they are gzip. Errors become `TableError`."""
    try:
        with path.open("rb") as file:
            yield text_files.unpack(file)
    except text_files.GZIP_ERRORS:
        raise TableError(f"{path}: {text_files.GZIP_DAMAGE} Copy it again.") from None
    except OSError as error:
        raise TableError(f"Can't read {path}: {error.strerror or error}.") from None


def open_text(path: Path, head: bytes, encoding: str | None) -> TextFile:
    """Reject a file that is not text, or that is not valid in its encoding."""
    for signature, what in _OTHER_FILES.items():
        if re.match(signature, head, re.DOTALL):
            raise TableError(f"{path} is {what}.")
    text = TextFile(path, text_files.encoding_of(head, encoding and codec_named(encoding)))
    if line := _first_bad_line(text):
        name = text.encoding.removesuffix("-sig").upper()
        raise EncodingError(text.error(line, f"Not {name} text. {text_files.ENCODING_ADVICE}"))
    return text


def codec_named(name: str) -> str:
    """Return the canonical name of the encoding given with --encoding."""
    try:
        "".encode(name)
    except (LookupError, ValueError):
        raise TableError(
            f"Unknown --encoding {wording.quoted(name)}. Try utf-8, cp1252 or shift_jis."
        ) from None
    return codecs.lookup(name).name


def _first_bad_line(text: TextFile) -> int | None:
    line = 1
    try:
        with text.open(_MARK_BAD_BYTES) as file:
            file.reconfigure(newline=None)
            while chunk := file.read(1 << 18):
                good, bad, _ = chunk.partition(_BAD_BYTES)
                line += good.count("\n")
                if bad:
                    return line
    except UnicodeError:
        raise TableError(
            f"{text.path} has no byte order mark. Give --encoding {text.encoding}-le or -be."
        ) from None
    return None
