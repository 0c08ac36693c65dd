"""From a file's bytes to its text: gzip, the encoding, and files that hold no text."""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, cast

from queue_service import wording
from queue_service.limits import MAX_REQUEST_BYTES
from queue_service.rows.errors import TableError

MAX_CHARACTERS = MAX_REQUEST_BYTES
"""In a line, a cell of CSV or a row of JSON."""

_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_OTHER_FILES = {
    rb"PK\x03\x04": "a workbook or a zip archive. Save the sheet as CSV, or unpack the archive",
    rb"\xd0\xcf\x11\xe0": "an Excel workbook. Save the sheet as CSV",
    rb"BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|\x1f\x8b|.{257}ustar[\0 ][0 ]": (
        "packed with something other than one round of gzip. Unpack it first"
    ),
    rb"%PDF-|ARROW1\0|SQLite format 3\0|Obj\x01|\x89PNG|\xff\xd8\xff|\{\\rtf": (
        "not a table in a format that can be read. Save it as CSV, JSON or Parquet"
    ),
}
_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")
_UTF8_CHARACTER = re.compile("[^\0-\x7f\udc80-\udcff]")
_FOREIGN_WORD = re.compile(r"[^\s,;|]{0,20}[^\0-\x7f][^\s,;|]{0,20}")
# Other code pages, read as Windows-1252, give runs of accents, or signs and capitals in a word.
_NOT_WESTERN = re.compile(
    "[\udc80-\udcff]|[¡-ª¬-º¼-ÿŒ-ž\u201a]{4}|[a-z][À-ÖØ-ÞŠŽŸ]|[a-z][£¥¯³¹¿\u02c6‡][a-zß-ÿ]"
)


@dataclass(frozen=True)
class Text:
    """A file that is known to decode."""

    path: Path
    encoding: str

    @contextmanager
    def open(self, errors: str = "strict") -> Iterator[io.TextIOWrapper]:
        with unpacked(self.path) as file:
            yield io.TextIOWrapper(file, self.encoding, errors, newline="")

    def lines(self, errors: str = "strict") -> Iterator[str]:
        """Each physical line, with its end."""
        with self.open(errors) as file:
            number = 0
            while line := file.readline(MAX_CHARACTERS + 1):
                number += 1
                if len(line) > MAX_CHARACTERS:
                    raise self.error(
                        number, f"It is over the limit of {MAX_CHARACTERS:,} characters. Split it."
                    )
                # Files that were joined have a mark at the start of each.
                yield line.lstrip("\ufeff") if line[0] == "\ufeff" else line

    def error(self, line: int, message: str) -> TableError:
        return TableError(f"{self.path}, line {line}: {message}")


@contextmanager
def unpacked(path: Path) -> Iterator[BinaryIO]:
    """A file's bytes, without gzip if it has any, whatever its name says."""
    try:
        with path.open("rb") as file:
            is_packed = file.peek(2).startswith(b"\x1f\x8b")
            yield cast(BinaryIO, gzip.GzipFile(fileobj=file)) if is_packed else file
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise TableError(f"{path}: The gzip data is damaged or cut short. Copy it again.") from None
    except OSError as error:
        raise TableError(f"Can't read {path}: {error.strerror or error}.") from None


def open_text(path: Path, head: bytes, encoding: str | None, notes: list[str]) -> Text:
    """Settle the encoding: by the file's mark, else as given, else UTF-8, else Windows-1252."""
    for signature, what in _OTHER_FILES.items():
        if re.match(signature, head, re.DOTALL):
            raise TableError(f"{path} is {what}.")
    is_marked = head.startswith(_MARKS)
    given = encoding and _codec(encoding)
    # Without a mark, NULs are the sign of UTF-16 and -32, but one may be part of a cell.
    found = json.detect_encoding(head) if is_marked or head.count(0) > 1 else "utf-8"
    text = Text(path, given if given and not is_marked else found)
    if _decodes(text):
        return text
    if text.encoding == "utf-8" and not given:
        return _as_western(text, notes)
    fix = "Mend it, or save the file again" if is_marked else "Give the right --encoding"
    name = text.encoding.removesuffix("-sig").upper()
    raise text.error(_first(text, re.compile("\ufffd"), "replace")[0], f"Not {name} text. {fix}.")


def _codec(name: str) -> str:
    try:
        "".encode(name)
    except (LookupError, ValueError):
        raise TableError(
            f"Unknown encoding {wording.quoted(name)}. Give one such as utf-8, cp1252 or shift_jis."
        ) from None
    return codecs.lookup(name).name


def _decodes(text: Text) -> bool:
    try:
        with text.open() as file:
            while file.read(1 << 18):
                pass
    except UnicodeDecodeError:
        return False
    except UnicodeError:
        raise TableError(
            f"{text.path} has no byte order mark. Give --encoding {text.encoding}-le or -be."
        ) from None
    return True


def _as_western(text: Text, notes: list[str]) -> Text:
    """Excel saves Windows-1252 in the Americas and western Europe. No other page is guessed."""
    western = Text(text.path, "cp1252")
    if _first(western, _NOT_WESTERN)[0] or _first(text, _UTF8_CHARACTER)[0]:
        raise text.error(
            _first(text, _ESCAPED_BYTE)[0],
            "Not UTF-8 text, and the file as a whole doesn't look like Windows-1252. If only this "
            "line is wrong, mend it. Otherwise save the file as UTF-8, or give --encoding, such as "
            "cp1250, cp1251, cp1252, mac_roman, shift_jis or gbk.",
        )
    line, word = _first(western, _FOREIGN_WORD)
    notes.append(
        f"Read as Windows-1252, since it is not UTF-8: line {line} has {wording.quoted(word)}. "
        "If that is wrong, give --encoding."
    )
    return western


def _first(
    text: Text, pattern: re.Pattern[str], errors: str = "surrogateescape"
) -> tuple[int, str]:
    """The line and the text of the first match, or line 0. A line may be as long as the file."""
    line = 1
    with text.open(errors) as file:
        while piece := file.readline(1 << 18):
            if not piece.isascii() and (match := pattern.search(piece)):
                return line, match[0]
            line += piece[-1] in "\r\n"
    return 0, ""
