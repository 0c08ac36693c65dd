"""Reading Parquet, a batch of rows at a time."""

import shutil
import tempfile
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager
from gzip import GzipFile
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from queue_service import wording
from queue_service.rows.errors import TableError
from queue_service.rows.table import Row, Table
from queue_service.rows.text import unpacked

_BATCH_BYTES = 4 << 20
_BATCH_ROWS = 2048
_SAMPLE_ROWS = 16


def open_parquet(path: Path) -> Table:
    with _opened(path) as file:
        columns, count = file.schema_arrow.names, file.metadata.num_rows
    if repeated := [name for name, times in Counter(columns).items() if times > 1]:
        raise TableError(f"{path} has two columns named {wording.quoted(repeated[0])}. Rename one.")

    def rows() -> Iterator[Row]:
        number = 0
        for batch in batches(path):
            cells = [_values(path, name, batch[name]) for name in columns]
            for values in zip(*cells, strict=True):
                yield Row((number := number + 1), dict(zip(columns, values, strict=True)))

    return Table(path, "parquet", columns, count, rows)


def schema_of(path: Path) -> Any:
    with _opened(path) as file:
        return file.schema_arrow


def batches(path: Path) -> Generator[Any]:
    with _opened(path) as file:
        for index in range(file.num_row_groups):
            size = _BATCH_BYTES // _row_bytes(file, index)
            yield from file.iter_batches(min(size + 1, _BATCH_ROWS), [index], use_threads=False)


def _row_bytes(file: Any, index: int) -> int:
    """A row group's own size counts a repeated value once, so its first rows are measured too."""
    group = file.metadata.row_group(index)
    sizes = [1, group.total_byte_size // max(group.num_rows, 1)]
    if sample := next(file.iter_batches(_SAMPLE_ROWS, [index], use_threads=False), None):
        columns = (
            column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
            for column in sample.columns
        )
        sizes.append(sum(column.nbytes for column in columns) // len(sample))
    return int(max(sizes))


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    with ExitStack() as stack:
        file: Any = stack.enter_context(unpacked(path))
        if isinstance(packed := file, GzipFile):
            # Parquet is read from its end, and gzip can't go back.
            file = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(packed, file)
        try:
            # With a buffer, a row group is read page by page, however large it is.
            yield pq.ParquetFile(file, buffer_size=1 << 18, pre_buffer=False)
        except (pa.ArrowException, OSError) as error:
            cause = wording.one_line(str(error).encode(), 200)
            raise TableError(f"{path} can't be read as Parquet. Save it again. ({cause})") from None


def _values(path: Path, name: str, column: Any) -> list[Any]:
    try:
        return list(column.to_pylist())
    except (ValueError, OverflowError):
        pass
    try:
        return [_value(scalar) for scalar in column]
    except (ValueError, OverflowError, pa.ArrowException) as error:
        raise TableError(
            f"{path}: The column {wording.quoted(name)} has a value that can't be read. "
            f"Save it as text, or leave it out. ({wording.one_line(str(error).encode(), 200)})"
        ) from None


def _value(scalar: Any) -> Any:
    """Python's times have no nanoseconds, and end at the year 9999. Such a one is given as text."""
    try:
        return scalar.as_py()
    except (ValueError, OverflowError):
        if isinstance(scalar, pa.StructScalar):
            return {key: _value(item) for key, item in scalar.items()}
        if isinstance(scalar, pa.ListScalar):
            return [_value(item) for item in scalar.values]
        if pa.types.is_duration(scalar.type):
            return scalar.value / {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}[scalar.type.unit]
        return scalar.cast(pa.string()).as_py().replace(" ", "T", 1)
