"""Read a pandas, polars or Arrow table as the rows of a job."""

import functools
import struct
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import narwhals.stable.v2 as nw
from narwhals.exceptions import DuplicateError

from queue_service.base import wording
from queue_service.sdk.envelopes import without_numpy
from queue_service.sdk.jobs.errors import JobError
from queue_service.sdk.jobs.rows.table import Row, Table, normalize_name

Frame = nw.DataFrame[Any]

_CHUNK_ROWS = 2048
_NAME = "The table"
_PANDAS_NULLS = ("NAType", "NaTType")


def as_frame(table: Any) -> Frame:
    """Wrap a copy of the table, so that the caller may change it while the job runs."""
    try:
        frame = nw.from_native(table, allow_series=True, pass_through=True)
    except DuplicateError:
        raise JobError(f"{_NAME} has two columns with the same name. Rename one.") from None
    if isinstance(frame, nw.DataFrame):
        return frame.clone()
    advice = "Convert it to one."
    if isinstance(frame, nw.LazyFrame):
        advice = "Load its rows first, as with collect()."
    elif isinstance(frame, nw.Series):
        advice = "Give the table that has this column."
    raise TypeError(
        "A table is a DataFrame of pandas or polars, or an Arrow Table, and this is a "
        f"{type(table).__name__}. {advice}"
    )


def as_table(frame: Frame, used: Collection[str] | None) -> Table:
    """The rows have only the columns that match a name in `used`, or all if that is None."""
    labels = {str(label): label for label in frame.columns}
    wanted = None if used is None else set(map(normalize_name, used))
    names = [name for name in labels if wanted is None or normalize_name(name) in wanted]

    def arrow_rows() -> Iterator[Row]:
        """As from Parquet, with its maps, its times in nanoseconds and its columns of JSON."""
        from queue_service.sdk.jobs.rows.parquet_reading import rows_of

        batches = frame.to_native().select(names or list(labels)[:1]).to_batches(_CHUNK_ROWS)
        return rows_of(Path(_NAME), batches)

    def rows() -> Iterator[Row]:
        columns = {name: frame.get_column(labels[name]) for name in names}
        for start in range(0, len(frame), _CHUNK_ROWS):
            end = min(start + _CHUNK_ROWS, len(frame))
            cells = {name: _values(name, column[start:end]) for name, column in columns.items()}
            for index in range(end - start):
                yield Row(start + index + 1, {name: cells[name][index] for name in names})

    is_arrow = frame.implementation.is_pyarrow() and labels
    return Table(Path(_NAME), "frame", list(labels), len(frame), arrow_rows if is_arrow else rows)


def _values(name: str, column: nw.Series[Any]) -> list[Any]:
    try:
        values = column.to_list()
    except (ValueError, OverflowError) as error:
        raise JobError(
            f"{_NAME}'s column {wording.quoted(name)} has a value that can't be read. "
            f"Convert the column to text. ({wording.one_line(str(error).encode(), 200)})"
        ) from None
    if column.implementation.is_pandas_like():
        values = list(map(_without_pandas, values))
    shorten = _float_shortener(column.dtype)
    return list(map(shorten, values)) if shorten else values


def _without_pandas(value: Any) -> Any:
    if type(value) in (str, int, float):
        return value
    if isinstance(value := without_numpy(value), dict):
        return {key: _without_pandas(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_without_pandas, value))
    return None if type(value).__name__ in _PANDAS_NULLS else value


def _float_shortener(dtype: Any) -> Callable[[Any], Any] | None:
    """A function that gives each float32 in a value its shortest form: 4.7, not 4.6999998."""
    if dtype == nw.Float32:
        return lambda value: value and _shortest_float32(value)
    if isinstance(dtype, nw.List | nw.Array) and _float_shortener(dtype.inner):
        return functools.partial(_in_lists, _float_shortener(dtype.inner))
    if isinstance(dtype, nw.Struct):
        inner = {f.name: each for f in dtype.fields if (each := _float_shortener(f.dtype))}
        if inner:
            return lambda value: value and value | {k: f(value[k]) for k, f in inner.items()}
    return None


def _in_lists(convert: Any, value: Any) -> Any:
    if not isinstance(value, list):
        return convert(value)
    return [_in_lists(convert, each) for each in value]


def _shortest_float32(value: float) -> float:
    bits = struct.pack("f", value)
    # Fewer digits than six give the same number, and nine always suffice.
    forms = (float(f"{value:.{digits}g}") for digits in range(6, 10))
    return next((form for form in forms if struct.pack("f", form) == bits), value)
