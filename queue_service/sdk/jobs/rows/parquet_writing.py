"""Write Parquet, one row group at a time."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from queue_service.base import strict_json
from queue_service.sdk.jobs.rows.kinds import Kind
from queue_service.sdk.jobs.rows.parquet_reading import batches, schema_of
from queue_service.sdk.jobs.rows.table import Row, Table, TableError
from queue_service.sdk.jobs.rows.values import as_text, replace_surrogates

_GROUP_BYTES = 16 << 20
_CHUNK_BYTES = 4 << 20
_CHUNK_ROWS = 2048
_TYPES: dict[Kind, Any] = {
    "string": pa.string(),
    "integer": pa.int64(),
    "number": pa.float64(),
    "boolean": pa.bool_(),
    "json": pa.string(),
}
_KINDS: dict[type, Kind] = {str: "string", bool: "boolean", float: "number", int: "integer"}
# Spark and Avro store their own schema in the metadata, which would hide the added columns.
_KEPT_METADATA = (b"pandas", b"geo")


class _InputRows:
    """Reads a Parquet input's rows as Arrow data, so that they are copied without conversion."""

    def __init__(self, table: Table) -> None:
        self._path, self._batches = table.path, batches(table.path)
        self._batch: Any = None
        self._end = 0

    def take(self, numbers: list[int]) -> Any:
        """Return the rows with these numbers, which must increase from call to call."""
        chunks, at = [], 0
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
            chunks.append(self._batch.slice(offset, run))
            at += run
        return pa.Table.from_batches(chunks)

    def close(self) -> None:
        self._batches.close()


class _RowGroupWriter:
    """Buffers rows into Arrow chunks, and writes the chunks as row groups."""

    def __init__(self, file: BinaryIO, table: Table, added: dict[str, Kind]) -> None:
        self._input_rows = _InputRows(table) if table.format == "parquet" else None
        self._own = {} if self._input_rows else _kinds_of(table)
        self._kinds, self._added = self._own | added, list(added.values())
        before = schema_of(table.path) if self._input_rows else pa.schema([])
        self._schema = pa.schema(
            [
                *before,
                *((replace_surrogates(name), _TYPES[kind]) for name, kind in self._kinds.items()),
            ],
            {key: data for key, data in (before.metadata or {}).items() if key in _KEPT_METADATA},
        )
        self._writer = pq.ParquetWriter(file, self._schema)
        self._numbers: list[int] = []
        self._rows: list[list[Any]] = []
        self._chunks: list[Any] = []
        self._chunk_size = self._group_size = 0

    def put(self, row: Row, more: list[Any]) -> None:
        cells = [*map((row.saved or row.values).get, self._own), *map(_or_null, more, self._added)]
        for index, kind in enumerate(self._kinds.values()):
            if (cell := cells[index]) is not None and kind in ("string", "json"):
                cells[index] = text = as_text(cell) if kind == "string" else _as_json(cell)
                self._chunk_size += len(text)
        self._numbers.append(row.line)
        self._rows.append(cells)
        if self._input_rows:
            self._chunk_size += sum(len(v) for v in row.values.values() if type(v) in (str, bytes))
        if len(self._rows) >= _CHUNK_ROWS or self._chunk_size >= _CHUNK_BYTES:
            self._end_chunk()
            if self._group_size >= _GROUP_BYTES:
                self.flush()

    def flush(self) -> None:
        if self._rows:
            self._end_chunk()
        if self._chunks:
            self._writer.write_table(pa.concat_tables(self._chunks))
        self._chunks, self._group_size = [], 0

    def close(self) -> None:
        self._writer.close()
        if self._input_rows:
            self._input_rows.close()

    def _end_chunk(self) -> None:
        columns = self._input_rows.take(self._numbers).columns if self._input_rows else []
        cells = zip(*self._rows, strict=True)
        columns.extend(map(_array, self._kinds, self._kinds.values(), cells))
        self._chunks.append(chunk := pa.Table.from_arrays(columns, schema=self._schema))
        self._group_size += chunk.get_total_buffer_size()
        self._numbers, self._rows, self._chunk_size = [], [], 0


@contextmanager
def parquet_writer(
    file: BinaryIO, table: Table, added: dict[str, Kind]
) -> Iterator[Callable[[Row, list[Any]], None]]:
    with closing(_RowGroupWriter(file, table, added)) as groups:
        yield groups.put
        groups.flush()


def _or_null(value: Any, kind: Kind) -> Any:
    """Return null for a value that its column can't hold, so one answer can't fail the file."""
    if kind == "integer":
        return value if type(value) is int and -(2**63) <= value < 2**63 else None
    if kind == "number":
        return value if type(value) in (int, float) else None
    return value if kind != "boolean" or type(value) is bool else None


def _array(name: str, kind: Kind, cells: tuple[Any, ...]) -> Any:
    try:
        return pa.array(map(_as_float, cells) if kind == "number" else cells, _TYPES[kind])
    except UnicodeEncodeError:
        return pa.array([cell and replace_surrogates(cell) for cell in cells], pa.string())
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
