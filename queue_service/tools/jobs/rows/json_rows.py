"""Reading rows from JSON: an array, an object that wraps one, or one object after another."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from queue_service.base import strict_json, wording
from queue_service.tools.jobs.rows.errors import TableError
from queue_service.tools.jobs.rows.json_stream import JsonStream
from queue_service.tools.jobs.rows.table import (
    MAX_COLUMNS,
    Format,
    Row,
    Table,
    folded,
    format_named,
)
from queue_service.tools.jobs.rows.text import Text

_SHAPES = 'Save it as an array of objects, or one object a line (in pandas, orient="records").'
_NESTED = frozenset({dict, list})


def open_json(text: Text, wanted: Collection[str], notes: list[str]) -> Table:
    with _stream(text) as stream:
        is_object = stream.peek() == "{"
        form: Format = "json" if stream.peek() == "[" else "jsonl"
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
    form = form if key is None else "json"
    return Table(text.path, form, list(columns), count, lambda: _rows(text, key), notes)


@contextmanager
def _stream(text: Text, checks_keys: bool = False) -> Iterator[JsonStream]:
    with text.open() as file:
        file.reconfigure(newline=None)
        yield JsonStream(text, file, checks_keys)


def _rows(text: Text, key: str | None, checks_keys: bool = False) -> Iterator[Row]:
    with _stream(text, checks_keys) as stream:
        if key is None and stream.peek() != "[":
            line = 0
            while stream.peek():
                # No two rows have one number, even where they share a line.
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
            _pass_over(stream)


def _wrapping_key(text: Text, stream: JsonStream, wanted: Collection[str]) -> str | None:
    """The key of the rows, if the file is one object that holds them and is not a row itself."""
    needed = set(map(folded, wanted))
    arrays: dict[str, int] = {}
    own, is_all_nested = 0, True
    for key in stream.keys():  # noqa: SIM118
        is_all_nested &= stream.peek() in ("[", "{")
        own += folded(key) in needed
        if isinstance(first := _pass_over(stream), dict):
            arrays[key] = _matches(first, needed)
    if stream.peek():
        return None
    best = max(arrays.values(), default=-1)
    is_named_lines = format_named(text.path) == "jsonl"
    if best > own or (best == own and not is_named_lines):
        keys = [key for key, matches in arrays.items() if matches == best]
        if len(keys) == 1:
            return keys[0]
        names = " and ".join(map(wording.quoted, keys[:5]))
        raise TableError(f"{text.path}: The rows could be in {names}. Save one array on its own.")
    if is_all_nested and not is_named_lines:
        raise TableError(f"{text.path} is one object of columns or of keyed rows. {_SHAPES}")
    return None


def _pass_over(stream: JsonStream) -> Any:
    """Read past a value. Of an array, which may be large, give the first item."""
    if stream.peek() != "[":
        stream.value()
        return None
    items = stream.items()
    first = next(items, None)
    for _ in items:
        pass
    return first


def _matches(names: Iterable[str], needed: set[str]) -> int:
    return len(needed.intersection(map(folded, names)))


def _depth(values: dict[str, Any]) -> int:
    depth, level = 1, list(values.values())
    while not _NESTED.isdisjoint(map(type, level)):
        nested = (value for value in level if type(value) in _NESTED)
        level = [item for one in nested for item in (one.values() if type(one) is dict else one)]
        depth += 1
    return depth
