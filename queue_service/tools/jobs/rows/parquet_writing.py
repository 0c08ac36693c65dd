"""Writing Parquet, a row group at a time."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from queue_service.base import strict_json
from queue_service.tools.jobs.rows.errors import TableError
from queue_service.tools.jobs.rows.parquet_reading import batches, schema_of
from queue_service.tools.jobs.rows.table import Kind, Row, Table
from queue_service.tools.jobs.rows.values import as_text, whole

_GROUP_BYTES = 16 << 20
_PIECE_BYTES = 4 << 20
_PIECE_ROWS = 2048
_TYPES = {
    "string": pa.string(),
    "integer": pa.int64(),
    "number": pa.float64(),
    "boolean": pa.bool_(),
    "json": pa.string(),
}
_KINDS: dict[type, Kind] = {str: "string", bool: "boolean", float: "number", int: "integer"}
# Spark and Avro keep a schema of their own there, which would hide the added columns.
_KEPT_METADATA = (b"pandas", b"geo")


class _Original:
    """The rows of a Parquet input, which never pass through Python's types."""

    def __init__(self, table: Table) -> None:
        self._path, self._batches = table.path, batches(table.path)
        self._batch: Any = None
        self._end = 0

    def take(self, numbers: list[int]) -> Any:
        """The rows with these numbers, which rise from call to call."""
        pieces, at = [], 0
        while at < len(numbers):
            first = numbers[at]
            while first > self._end:
                self._batch = next(self._batches, None)
                if self._batch is None:
                    raise TableError(f"{self._path} has changed, and now has no row {first}.")
                self._end += len(self._batch)
            if (offset := first - 1 - self._end + len(self._batch)) < 0:
                raise ValueError("Rows must be written in the table's order.")
            run, most = 1, min(len(numbers) - at, len(self._batch) - offset)
            while run < most and numbers[at + run] == first + run:
                run += 1
            pieces.append(self._batch.slice(offset, run))
            at += run
        return pa.Table.from_batches(pieces)

    def close(self) -> None:
        self._batches.close()


class _Groups:
    """Gathers rows into pieces in Arrow's form, and those into row groups."""

    def __init__(self, file: BinaryIO, table: Table, added: dict[str, Kind]) -> None:
        self._original = _Original(table) if table.format == "parquet" else None
        self._own = {} if self._original else _kinds_of(table)
        self._kinds, self._added = self._own | added, list(added.values())
        before = schema_of(table.path) if self._original else pa.schema([])
        self._schema = pa.schema(
            [*before, *((whole(name), _TYPES[kind]) for name, kind in self._kinds.items())],
            {key: data for key, data in (before.metadata or {}).items() if key in _KEPT_METADATA},
        )
        self._writer = pq.ParquetWriter(file, self._schema)
        self._numbers: list[int] = []
        self._rows: list[list[Any]] = []
        self._pieces: list[Any] = []
        self._piece_size = self._group_size = 0

    def put(self, row: Row, more: list[Any]) -> None:
        cells = [*map((row.saved or row.values).get, self._own), *map(_held, more, self._added)]
        for place, kind in enumerate(self._kinds.values()):
            if (cell := cells[place]) is not None and kind in ("string", "json"):
                cells[place] = text = as_text(cell) if kind == "string" else _as_json(cell)
                self._piece_size += len(text)
        self._numbers.append(row.line)
        self._rows.append(cells)
        if self._original:
            self._piece_size += sum(len(v) for v in row.values.values() if type(v) in (str, bytes))
        if len(self._rows) >= _PIECE_ROWS or self._piece_size >= _PIECE_BYTES:
            self._end_piece()
            if self._group_size >= _GROUP_BYTES:
                self.flush()

    def flush(self) -> None:
        if self._rows:
            self._end_piece()
        if self._pieces:
            self._writer.write_table(pa.concat_tables(self._pieces))
        self._pieces, self._group_size = [], 0

    def close(self) -> None:
        self._writer.close()
        if self._original:
            self._original.close()

    def _end_piece(self) -> None:
        columns = self._original.take(self._numbers).columns if self._original else []
        cells = zip(*self._rows, strict=True)
        columns.extend(map(_array, self._kinds, self._kinds.values(), cells))
        self._pieces.append(piece := pa.Table.from_arrays(columns, schema=self._schema))
        self._group_size += piece.get_total_buffer_size()
        self._numbers, self._rows, self._piece_size = [], [], 0


@contextmanager
def parquet_writer(
    file: BinaryIO, table: Table, added: dict[str, Kind]
) -> Iterator[Callable[[Row, list[Any]], None]]:
    with closing(_Groups(file, table, added)) as groups:
        yield groups.put
        groups.flush()


def _held(value: Any, kind: Kind) -> Any:
    """Null for what its column can't hold, since one row's answer must not cost the whole file."""
    if kind == "integer":
        return value if type(value) is int and -(2**63) <= value < 2**63 else None
    if kind == "number":
        return value if type(value) in (int, float) else None
    return value if kind != "boolean" or type(value) is bool else None


def _array(name: str, kind: Kind, cells: tuple[Any, ...]) -> Any:
    try:
        return pa.array(map(_as_float, cells) if kind == "number" else cells, _TYPES[kind])
    except UnicodeEncodeError:
        return pa.array([cell and whole(cell) for cell in cells], pa.string())
    except (pa.ArrowException, OverflowError, TypeError, ValueError):
        raise TableError(
            f"The column {name!r} has a value that Parquet's {_TYPES[kind]} can't hold. "
            "Write JSON or CSV instead."
        ) from None


def _as_float(value: Any) -> float | None:
    return None if value is None else float(value)


def _as_json(value: Any) -> str:
    return strict_json.dumps(value).decode()


def _kinds_of(table: Table) -> dict[str, Kind]:
    """For each column, a kind that holds all of its values exactly."""
    if table.format not in ("json", "jsonl"):
        return dict.fromkeys(table.columns, "string")
    found: dict[str, set[Kind]] = {name: set() for name in table.columns}
    beyond_floats = set()
    for row in table.rows():
        for name, value in row.values.items():
            if type(value) is int and abs(value) > 2**53:
                beyond_floats.add(name)
                found[name].add("integer" if -(2**63) <= value < 2**63 else "json")
            elif value is not None:
                found[name].add(_KINDS.get(type(value), "json"))
    return {name: _common(kinds, name in beyond_floats) for name, kinds in found.items()}


def _common(kinds: set[Kind], is_beyond_floats: bool) -> Kind:
    if kinds == {"integer", "number"} and not is_beyond_floats:
        return "number"
    return next(iter(kinds)) if len(kinds) == 1 else "string"
