"""Add a job's columns to a pandas, polars or Arrow table, each in the library's own types."""

from array import array
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import narwhals.stable.v2 as nw

from queue_service.sdk.frames.reading import Frame
from queue_service.sdk.jobs.errors import JobError
from queue_service.sdk.jobs.outputs import Output
from queue_service.sdk.jobs.rows.kinds import VECTOR, Kind, ListOf, StructOf, fitted
from queue_service.sdk.jobs.rows.table import Row, Table
from queue_service.sdk.jobs.rows.writing import TableWriter, unique_names

_CHUNK_ROWS = 512
"""Cells are converted this many at a time, since a Python float takes eight times a float32."""

_DTYPES: dict[Kind, Any] = {
    "string": nw.String,
    "integer": nw.Int64,
    "number": nw.Float64,
    "float32": nw.Float32,
    "boolean": nw.Boolean,
    "json": nw.String,
}
_PANDAS_DTYPES: dict[Kind, str] = {
    "string": "string",
    "integer": "Int64",
    "number": "float64",
    "float32": "float32",
    "boolean": "boolean",
}


class FrameOutput(Output):
    """A new table of the input's kind, which is in `result` once the rows are written."""

    format = "frame"
    result: Any = None

    def __init__(self, frame: Frame, journal: Path) -> None:
        self._frame = frame
        self.journal = journal

    def __str__(self) -> str:
        return str(self.journal)

    def check_place(self) -> None:
        if self.journal.is_dir() or not self.journal.parent.is_dir():
            raise JobError(f"journal must name a file in a folder that exists, unlike {self}.")

    @contextmanager
    def open_table(self, table: Table, added: Mapping[str, Kind]) -> Iterator[TableWriter]:
        frame, names = self._frame, unique_names(table, added)
        build = _PandasColumn if frame.implementation.is_pandas_like() else _Column
        columns = {names[name]: build(frame, kind) for name, kind in added.items()}
        positions = array("q")

        def put(row: Row, cells: list[Any]) -> None:
            positions.append(row.line - 1)
            for column, cell in zip(columns.values(), cells, strict=True):
                column.append(cell)

        yield TableWriter(names, put)
        if len(positions) < len(frame):
            frame = frame[positions.tolist()] if positions else frame.head(0)
        # By position, so that an index with repeated labels is kept as it is.
        new = [column.finish().alias(name) for name, column in columns.items()]
        self.result = frame.with_columns(*new).to_native()


class _Column:
    """A column of polars or Arrow, which have types for lists and structs."""

    def __init__(self, frame: Frame, kind: Kind) -> None:
        self._backend, self._kind = frame.implementation, kind
        self._cells: list[Any] = []
        self._chunks: list[Frame] = []
        self._lengths: set[int] = set()

    def append(self, cell: Any) -> None:
        self._cells.append(value := fitted(cell, self._kind))
        if self._kind == VECTOR and value is not None:
            self._lengths.add(len(value))
        if len(self._cells) == _CHUNK_ROWS:
            self._end_chunk()

    def finish(self) -> nw.Series[Any]:
        self._end_chunk()
        column: nw.Series[Any] = nw.concat(self._chunks)["cells"]
        if len(self._lengths) == 1:
            return column.cast(nw.Array(nw.Float32, self._lengths.pop()))
        return column

    def _end_chunk(self) -> None:
        chunk = nw.new_series("cells", self._cells, _dtype(self._kind), backend=self._backend)
        self._chunks.append(chunk.to_frame())
        self._cells = []


class _PandasColumn:
    """Scalars get types that allow nulls. The rest are lists, dicts and NumPy vectors."""

    def __init__(self, frame: Frame, kind: Kind) -> None:
        self._pandas, self._kind = nw.get_native_namespace(frame), kind
        self._cells: list[Any] = []

    def append(self, cell: Any) -> None:
        value = cell if self._kind == "json" else fitted(cell, self._kind)
        if self._kind == VECTOR and value is not None:
            import numpy

            value = numpy.array(value, numpy.float32)
        self._cells.append(value)

    def finish(self) -> nw.Series[Any]:
        column = self._pandas.Series(self._cells, dtype=_PANDAS_DTYPES.get(self._kind, object))
        wrapped: nw.Series[Any] = nw.from_native(column, series_only=True)
        return wrapped


def _dtype(kind: Kind) -> Any:
    if isinstance(kind, ListOf):
        return nw.List(_dtype(kind.item))
    if isinstance(kind, StructOf):
        return nw.Struct({name: _dtype(each) for name, each in kind.fields})
    return _DTYPES[kind]
