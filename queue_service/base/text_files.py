"""Detect a text file's gzip compression and encoding."""

import codecs
import gzip
import io
import json
import zlib
from typing import cast

GZIP_ERRORS = (gzip.BadGzipFile, EOFError, zlib.error)
GZIP_DAMAGE = "The gzip data is damaged or cut short."
ENCODING_ADVICE = (
    "Save the file as UTF-8, or give its --encoding. That is cp1252 for a file that Excel saved "
    "in western Europe or the Americas, and such as cp1250, cp1251 or shift_jis elsewhere."
)

_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)


def unpack(file: io.BufferedReader) -> io.BufferedReader:
    """Decompress the file if its content is gzip, whatever its name."""
    if file.peek(2).startswith(b"\x1f\x8b"):
        return cast(io.BufferedReader, gzip.GzipFile(fileobj=file))
    return file


def encoding_of(head: bytes, given: str | None) -> str:
    """The encoding: by the byte order mark, else `given`, else UTF-8, -16 or -32 as in JSON."""
    return given if given and not head.startswith(_MARKS) else json.detect_encoding(head)
