"""Read Parquet, one batch of rows at a time."""

import functools
import shutil
import struct
import tempfile
from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from gzip import GzipFile
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from queue_service.base import strict_json, wording
from queue_service.sdk.jobs.rows.arrow_columns import is_json
from queue_service.sdk.jobs.rows.table import ArrowData, Row, Table, TableError
from queue_service.sdk.jobs.rows.text import open_bytes
from queue_service.sdk.jobs.rows.values import MapEntries

_BATCH_BYTES = 4 << 20
_BATCH_ROWS = 2048
_SAMPLE_ROWS = 16
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


def open_parquet(path: Path) -> Table:
    with _opened(path) as file:
        schema, count = file.schema_arrow, file.metadata.num_rows
    if repeated := [name for name, times in Counter(schema.names).items() if times > 1]:
        raise TableError(f"{path} has two columns named {wording.quoted(repeated[0])}. Rename one.")
    data = ArrowData(schema, functools.partial(_batches, path))
    return Table(
        path, "parquet", schema.names, count, lambda: rows_of(path, data.batches()), arrow=data
    )


def rows_of(path: Path, batches: Iterable[Any]) -> Iterator[Row]:
    """Convert Arrow batches to rows, numbered from 1. `path` names them in errors."""
    number = 0
    for batch in batches:
        columns = batch.schema.names
        cells = [_values(path, field, batch[field.name]) for field in batch.schema]
        for values in zip(*cells, strict=True):
            yield Row((number := number + 1), dict(zip(columns, values, strict=True)))


def _batches(path: Path) -> Generator[Any]:
    with _opened(path) as file:
        for index in range(file.num_row_groups):
            size = _BATCH_BYTES // _row_bytes(file, index)
            yield from file.iter_batches(min(size + 1, _BATCH_ROWS), [index], use_threads=False)


def _row_bytes(file: Any, index: int) -> int:
    """Estimate a row's size. The metadata counts a repeated value once, so sample rows too."""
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
        file: Any = stack.enter_context(open_bytes(path))
        if isinstance(packed := file, GzipFile):
            # Parquet is read from its end, and gzip can't seek.
            file = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(packed, file)
        try:
            # With a buffer, a row group is read page by page, however large it is.
            yield pq.ParquetFile(file, buffer_size=1 << 18, pre_buffer=False)
        except (pa.ArrowException, OSError) as error:
            cause = wording.one_line(str(error).encode(), 200)
            raise TableError(f"{path} can't be read as Parquet. Save it again. ({cause})") from None


def _values(path: Path, field: Any, column: Any) -> list[Any]:
    """Convert a column. Narrow floats get their shortest decimal form: 4.7, not 4.6999998."""
    kind = column.type
    if (as_text := _with_float32_as(pa.string(), kind)) != kind:
        column = column.cast(as_text).cast(_with_float32_as(pa.float64(), kind))
    values = _python_values(path, field.name, column)
    if "halffloat" in str(kind) or "map<" in str(kind) or _has_json(field):
        return [_refined(value, field) for value in values]
    return values


def _has_json(field: Any) -> bool:
    inner = map(field.type.field, range(field.type.num_fields))
    return is_json(field) or any(map(_has_json, inner))


def _with_float32_as(other: Any, kind: Any) -> Any:
    """Return the type with every float32 in it, at any depth, replaced by `other`."""
    retyped = functools.partial(_with_float32_as, other)
    if "float" not in str(kind):
        return kind
    if isinstance(kind, pa.BaseExtensionType):
        return retyped(kind.storage_type)
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(retyped(field.type)) for field in kind])
    if pa.types.is_map(kind):
        return pa.map_(retyped(kind.key_type), retyped(kind.item_type))
    if isinstance(kind, _LISTS):
        return pa.large_list(retyped(kind.value_type))
    return other if pa.types.is_float32(kind) else kind


def _refined(value: Any, field: Any) -> Any:
    """Parse JSON text, mark each map as one, and shorten float16, which Arrow prints as float32."""
    if value is None:
        return None
    kind = field.type
    if is_json(field):
        with suppress(strict_json.NotJsonError):
            return strict_json.loads(value.encode())
    if isinstance(kind, pa.BaseExtensionType):
        return _refined(value, field.with_type(kind.storage_type))
    if pa.types.is_struct(kind):
        return {f.name: _refined(value[f.name], f) for f in kind}
    if pa.types.is_map(kind):
        return MapEntries((key, _refined(item, kind.item_field)) for key, item in value)
    if isinstance(kind, _LISTS):
        return [_refined(item, kind.value_field) for item in value]
    return _shortest_float16(struct.pack("e", value)) if pa.types.is_float16(kind) else value


@functools.cache
def _shortest_float16(bits: bytes) -> float:
    [exact] = struct.unpack("e", bits)
    for digits in range(1, 6):
        with suppress(OverflowError):
            if struct.pack("e", short := float(f"{exact:.{digits}g}")) == bits:
                return short
    return float(exact)


def _python_values(path: Path, name: str, column: Any) -> list[Any]:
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
    """Convert a scalar. A time with nanoseconds or beyond year 9999 becomes text."""
    try:
        return scalar.as_py()
    except (ValueError, OverflowError):
        if isinstance(scalar, pa.StructScalar):
            return {key: _value(item) for key, item in scalar.items()}
        if isinstance(scalar, pa.MapScalar):
            return [(_value(pair[0]), _value(pair[1])) for pair in scalar.values]
        if isinstance(scalar, pa.ListScalar):
            return [_value(item) for item in scalar.values]
        if pa.types.is_duration(scalar.type):
            return scalar.value / {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}[scalar.type.unit]
        return scalar.cast(pa.string()).as_py().replace(" ", "T", 1)
