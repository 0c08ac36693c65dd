"""Write Parquet, one row group at a time."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from queue_service.sdk.jobs.rows.arrow_columns import arrow_field, fitted_array
from queue_service.sdk.jobs.rows.kinds import Kind, fitted, kinds_of
from queue_service.sdk.jobs.rows.table import ArrowData, Row, Table, TableError

_GROUP_BYTES = 16 << 20
_CHUNK_BYTES = 4 << 20
_CHUNK_ROWS = 2048
_NUMBER_BYTES = 32
"""The memory of a number in a Python list."""
# Spark and Avro store their own schema in the metadata, which would hide the added columns.
_KEPT_METADATA = (b"pandas", b"geo")


class _InputRows:
    """Reads a Parquet input's rows as Arrow data, so that they are copied without conversion."""

    def __init__(self, name: str, data: ArrowData) -> None:
        self._name, self._batches = name, data.batches()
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
                    raise TableError(f"{self._name} has changed, and now has no row {first}.")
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


class ParquetEncoder:
    """Writes a table's rows to one file or to several in turn, all with the same schema."""

    def __init__(self, table: Table, added: dict[str, Kind]) -> None:
        self._input_rows = _InputRows(str(table), table.arrow) if table.arrow else None
        self._own = {} if table.arrow else _kinds_of(table)
        self._kinds = self._own | added
        before = table.arrow.schema if table.arrow else pa.schema([])
        self._schema = pa.schema(
            [*before, *(arrow_field(name, kind) for name, kind in self._kinds.items())],
            {key: data for key, data in (before.metadata or {}).items() if key in _KEPT_METADATA},
        )
        self._numbers: list[int] = []
        self._rows: list[list[Any]] = []
        self._chunks: list[Any] = []
        self._chunk_size = self._group_size = 0

    @contextmanager
    def open(self, file: BinaryIO) -> Iterator[Callable[[Row, list[Any]], None]]:
        with closing(pq.ParquetWriter(file, self._schema)) as writer:

            def put(row: Row, more: list[Any]) -> None:
                self._add(row, more)
                if self._group_size >= _GROUP_BYTES:
                    self._write_group(writer)

            yield put
            self._write_group(writer)

    def close(self) -> None:
        if self._input_rows:
            self._input_rows.close()

    def _add(self, row: Row, more: list[Any]) -> None:
        own = map((row.saved or row.values).get, self._own)
        cells = list(map(fitted, [*own, *more], self._kinds.values()))
        self._numbers.append(row.line)
        self._rows.append(cells)
        self._chunk_size += sum(map(_size, cells))
        if self._input_rows:
            self._chunk_size += sum(map(_size, row.values.values()))
        # Rows that are left out count too, since a slice keeps its whole batch in memory.
        span = row.line - self._numbers[0] + 1 if self._input_rows else len(self._rows)
        if span >= _CHUNK_ROWS or self._chunk_size >= _CHUNK_BYTES:
            self._end_chunk()

    def _end_chunk(self) -> None:
        columns = self._input_rows.take(self._numbers).columns if self._input_rows else []
        cells = map(list, zip(*self._rows, strict=True))
        columns.extend(map(fitted_array, self._kinds.values(), cells))
        self._chunks.append(chunk := pa.Table.from_arrays(columns, schema=self._schema))
        self._group_size += chunk.get_total_buffer_size()
        self._numbers, self._rows, self._chunk_size = [], [], 0

    def _write_group(self, writer: Any) -> None:
        if self._rows:
            self._end_chunk()
        if self._chunks:
            writer.write_table(pa.concat_tables(self._chunks))
        self._chunks, self._group_size = [], 0


def _size(cell: Any) -> int:
    """Roughly the memory that a cell takes, apart from a single number."""
    if isinstance(cell, str | bytes):
        return len(cell)
    if isinstance(cell, dict):
        return sum(map(_size, cell.values()))
    if not isinstance(cell, list | tuple) or not cell:
        return 0
    return _NUMBER_BYTES * len(cell) + (0 if type(cell[0]) is float else sum(map(_size, cell)))


def _kinds_of(table: Table) -> dict[str, Kind]:
    if table.format in ("csv", "tsv", "lines"):
        return dict.fromkeys(table.columns, "string")
    return kinds_of(table.columns, (row.values for row in table.rows()))
