"""Walking through JSON of any size, with one value in memory at a time."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from queue_service.base import wording
from queue_service.tools.jobs.rows.errors import TableError
from queue_service.tools.jobs.rows.text import MAX_CHARACTERS, Text

_PIECE = 1 << 16
_LONGEST_TOKEN = 16
"""A fault or a number's end this near the end of the buffer may be due to where it was cut."""
_TOKEN = re.compile(r"[^ \t\r\n\ufeff\x1a]")


class RepeatedKeyError(Exception):
    def __init__(self, key: str) -> None:
        super().__init__(f"An object has the key {wording.quoted(key)} twice. Rename one.")
        self.key = key


class JsonStream:
    """The standard parser on a sliding window.

    Streaming parsers give no line numbers, and refuse or alter large integers, NaN and half
    characters, each of which should affect its own row at most.
    """

    def __init__(self, text: Text, file: TextIO, checks_keys: bool = False) -> None:
        self._text, self._file = text, file
        hook = without_repeats if checks_keys else None
        self._decode = json.JSONDecoder(object_pairs_hook=hook).raw_decode
        self._buffer, self._at = "", 0
        self._line, self._counted = 1, 0

    def line(self) -> int:
        self._line += self._buffer.count("\n", self._counted, self._at)
        self._counted = self._at
        return self._line

    def peek(self) -> str:
        """The next character that is no space, or nothing at the end."""
        while not (match := _TOKEN.search(self._buffer, self._at)):
            self._at = len(self._buffer)
            if not self._read_more():
                return ""
        self._at = match.start()
        return match[0]

    def skip(self, character: str) -> bool:
        if is_next := self.peek() == character:
            self._at += 1
        return is_next

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = self._decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                is_near_end = error.pos + _LONGEST_TOKEN > len(self._buffer)
                fault = self._syntax_error(error)
                if (is_near_end or error.msg.startswith("Unterminated")) and self._read_more():
                    continue
                raise fault from None
            except RepeatedKeyError as error:
                raise self.error(str(error)) from None
            except (RecursionError, ValueError):
                raise self.error("A value is nested too deep, or is too long a number.") from None
            size = end - self._at
            if size > MAX_CHARACTERS:
                raise self._too_long()
            if end + _LONGEST_TOKEN <= len(self._buffer) or not self._read_more():
                self._at += size
                return value

    def items(self) -> Iterator[Any]:
        """The values of the array that comes next."""
        for _ in self._parts("[", "]"):
            yield self.value()

    def keys(self) -> Iterator[str]:
        """The keys of the object that comes next. The caller reads the value after each."""
        for _ in self._parts("{", "}"):
            if self.peek() != '"':
                raise self._expected("a key in double quotes")
            key = self.value()
            if not self.skip(":"):
                raise self._expected("':'")
            yield key

    def error(self, message: str) -> TableError:
        return self._text.error(self.line(), message)

    def _parts(self, opening: str, closing: str) -> Iterator[None]:
        self.skip(opening)
        while not self.skip(closing):
            yield
            if not self.skip(",") and self.peek() != closing:
                raise self._expected(f"',' or {closing!r}")

    def _read_more(self) -> bool:
        self.line()
        if (kept := len(self._buffer) - self._at) > MAX_CHARACTERS + _LONGEST_TOKEN:
            raise self._too_long()
        piece = self._file.read(max(_PIECE, kept))
        self._buffer, self._at, self._counted = self._buffer[self._at :] + piece, 0, 0
        return bool(piece)

    def _too_long(self) -> TableError:
        return self.error(f"A row is over the limit of {MAX_CHARACTERS:,} characters. Split it.")

    def _expected(self, what: str) -> TableError:
        if not self.peek():
            return self.error("The JSON stops before its end. Was the file cut short?")
        found = wording.quoted(self._buffer[self._at : self._at + 30])
        return self.error(f"Not JSON: expecting {what} at {found}. Mend it there.")

    def _syntax_error(self, error: json.JSONDecodeError) -> TableError:
        first = self.line()
        line = first + self._buffer.count("\n", self._at, error.pos)
        rest = self._buffer[error.pos : error.pos + 30]
        place = wording.quoted(rest) if rest else "the end of the file"
        cause = f"{error.msg[0].lower()}{error.msg[1:].removesuffix(' at')} at {place}"
        row = "" if line == first else f", in the value that starts on line {first}"
        return self._text.error(line, f"Not JSON: {cause}{row}. Mend it there.")


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        seen = set()
        for key, _ in pairs:
            if key in seen:
                raise RepeatedKeyError(key)
            seen.add(key)
    return members
