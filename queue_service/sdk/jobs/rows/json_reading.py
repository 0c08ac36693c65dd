"""Read rows from JSON: an array, an object that wraps one, or a sequence of objects."""

import json
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TextIO

from queue_service.base import strict_json, wording
from queue_service.sdk.jobs.rows.table import (
    MAX_COLUMNS,
    Format,
    Row,
    Table,
    TableError,
    format_from_suffix,
    normalize_name,
)
from queue_service.sdk.jobs.rows.text import MAX_CHARACTERS, TextFile

_SHAPES = 'Save it as an array of objects, or one object per line (in pandas, orient="records").'
_NESTED = frozenset({dict, list})

_CHUNK = 1 << 16
_LONGEST_TOKEN = 16
"""An error or a number this close to the buffer's end may only be cut off by it."""
_TOKEN = re.compile(r"[^ \t\r\n\ufeff\x1a]")


def open_json(text: TextFile, wanted: Collection[str], notes: list[str]) -> Table:
    """Check the whole file and return its table, whose columns are the keys of all rows."""
    with _stream(text) as stream:
        is_object = stream.peek() == "{"
        file_format: Format = "json" if stream.peek() == "[" else "jsonl"
        key = _wrapping_key(text, stream, wanted) if is_object else None
    if key is not None:
        notes.append(f"Took the rows from the array {wording.quoted(key)}.")
    columns: dict[str, Any] = {}
    count = 0
    for row in _rows(text, key, checks_keys=True):
        count += 1
        if not row.values.keys() <= columns.keys():
            columns |= dict.fromkeys(row.values)
        if len(columns) > MAX_COLUMNS:
            raise TableError(f"{text.path} has more than the limit of {MAX_COLUMNS:,} columns.")
        if _depth(row.values) > strict_json.MAX_DEPTH:
            limit = f"the limit of {strict_json.MAX_DEPTH} levels"
            raise TableError(f"{text.path}: Row {count} is nested deeper than {limit}.")
    file_format = file_format if key is None else "json"
    return Table(text.path, file_format, list(columns), count, lambda: _rows(text, key), notes)


class DuplicateKeyError(Exception):
    """A JSON object has a duplicate key."""

    def __init__(self, key: str) -> None:
        super().__init__(f"An object has the key {wording.quoted(key)} twice. Rename one.")
        self.key = key


class JsonStream:
    """Reads JSON of any size, one value at a time, with the standard parser on a sliding window.

    Streaming parsers give no line numbers. They also reject or alter large integers, NaN and lone
    surrogates, each of which should affect at most its own row.
    """

    def __init__(self, text: TextFile, file: TextIO, checks_keys: bool = False) -> None:
        self._text, self._file = text, file
        hook = reject_duplicate_keys if checks_keys else None
        self._decode = json.JSONDecoder(object_pairs_hook=hook).raw_decode
        self._buffer, self._at = "", 0
        self._line, self._counted = 1, 0

    def line(self) -> int:
        self._line += self._buffer.count("\n", self._counted, self._at)
        self._counted = self._at
        return self._line

    def peek(self) -> str:
        """The next character that is not whitespace, or an empty string at the end."""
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
                problem = self._syntax_error(error)
                if (is_near_end or error.msg.startswith("Unterminated")) and self._read_more():
                    continue
                raise problem from None
            except DuplicateKeyError as error:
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
        chunk = self._file.read(max(_CHUNK, kept))
        self._buffer, self._at, self._counted = self._buffer[self._at :] + chunk, 0, 0
        return bool(chunk)

    def _too_long(self) -> TableError:
        return self.error(f"A row is over the limit of {MAX_CHARACTERS:,} characters. Split it.")

    def _expected(self, what: str) -> TableError:
        if not self.peek():
            return self.error("The JSON stops before its end. Was the file cut short?")
        found = wording.quoted(self._buffer[self._at : self._at + 30])
        return self.error(f"Not JSON: expecting {what} at {found}. Fix the syntax there.")

    def _syntax_error(self, error: json.JSONDecodeError) -> TableError:
        first = self.line()
        line = first + self._buffer.count("\n", self._at, error.pos)
        rest = self._buffer[error.pos : error.pos + 30]
        place = wording.quoted(rest) if rest else "the end of the file"
        cause = f"{error.msg[0].lower()}{error.msg[1:].removesuffix(' at')} at {place}"
        row = "" if line == first else f", in the value that starts on line {first}"
        return self._text.error(line, f"Not JSON: {cause}{row}. Fix the syntax there.")


@contextmanager
def _stream(text: TextFile, checks_keys: bool = False) -> Iterator[JsonStream]:
    with text.open() as file:
        file.reconfigure(newline=None)
        yield JsonStream(text, file, checks_keys)


def _rows(text: TextFile, key: str | None, checks_keys: bool = False) -> Iterator[Row]:
    with _stream(text, checks_keys) as stream:
        if key is None and stream.peek() != "[":
            line = 0
            while stream.peek():
                # Row numbers stay unique even if two rows share a line.
                line = max(stream.line(), line + 1)
                yield _row(stream, line, stream.value())
                stream.skip(",")
        else:
            values = _joined_arrays(stream) if key is None else _wrapped(stream, key)
            for number, value in enumerate(values, 1):
                yield _row(stream, number, value)


def _row(stream: JsonStream, number: int, value: Any) -> Row:
    if isinstance(value, dict):
        return Row(number, value)
    if isinstance(value, str):
        return Row(number, {"text": value})
    shown = wording.quoted(strict_json.dumps(value).decode())
    raise stream.error(f"A row must be an object, and {shown} is not. {_SHAPES}")


def _joined_arrays(stream: JsonStream) -> Iterator[Any]:
    is_first = True
    while stream.peek() == "[":
        for value in stream.items():
            # Lines such as ["id", "text"] are rows without names, not arrays of rows.
            if not is_first and not isinstance(value, dict):
                raise stream.error(f"A row must be an object, not an array. {_SHAPES}")
            yield value
        is_first = False
    if stream.peek():
        raise stream.error(f"There is more after the end of the array. {_SHAPES}")


def _wrapped(stream: JsonStream, key: str) -> Iterator[Any]:
    for name in stream.keys():  # noqa: SIM118
        if name == key and stream.peek() == "[":
            yield from stream.items()
        else:
            _skip_value(stream)


def _wrapping_key(text: TextFile, stream: JsonStream, wanted: Collection[str]) -> str | None:
    """Find the key that holds the rows, if the file is a single object that wraps them."""
    needed = set(map(normalize_name, wanted))
    arrays: dict[str, int] = {}
    own, is_all_nested = 0, True
    for key in stream.keys():  # noqa: SIM118
        is_all_nested &= stream.peek() in ("[", "{")
        own += normalize_name(key) in needed
        if isinstance(first := _skip_value(stream), dict):
            arrays[key] = _matches(first, needed)
    if stream.peek():
        return None
    best = max(arrays.values(), default=-1)
    is_named_lines = format_from_suffix(text.path) == "jsonl"
    if best > own or (best == own and not is_named_lines):
        keys = [key for key, matches in arrays.items() if matches == best]
        if len(keys) == 1:
            return keys[0]
        names = " and ".join(map(wording.quoted, keys[:5]))
        raise TableError(f"{text.path}: The rows could be in {names}. Save one array on its own.")
    if is_all_nested and not is_named_lines:
        raise TableError(f"{text.path} is one object of columns or of keyed rows. {_SHAPES}")
    return None


def _skip_value(stream: JsonStream) -> Any:
    """Skip a value. For an array, which may be large, return only its first item."""
    if stream.peek() != "[":
        stream.value()
        return None
    items = stream.items()
    first = next(items, None)
    for _ in items:
        pass
    return first


def _matches(names: Iterable[str], needed: set[str]) -> int:
    return len(needed.intersection(map(normalize_name, names)))


def _depth(values: dict[str, Any]) -> int:
    depth, level = 1, list(values.values())
    while not _NESTED.isdisjoint(map(type, level)):
        nested = (value for value in level if type(value) in _NESTED)
        level = [item for one in nested for item in (one.values() if type(one) is dict else one)]
        depth += 1
    return depth


def reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook` that rejects duplicate keys."""
    if len(members := dict(pairs)) < len(pairs):
        seen = set()
        for key, _ in pairs:
            if key in seen:
                raise DuplicateKeyError(key)
            seen.add(key)
    return members
