"""Give the Parquet files of one table a common schema."""

from collections.abc import Generator, Mapping
from dataclasses import replace
from typing import Any

import pyarrow as pa

from queue_service.base import wording
from queue_service.sdk.jobs.rows.parquet_reading import rows_of
from queue_service.sdk.jobs.rows.table import ArrowData, Table, TableError

_Partitions = Mapping[str, str | None]


def with_one_schema(table: Table, parts: list[tuple[str, Table, _Partitions]]) -> Table:
    """Widen each column to hold every file's values. A file that lacks it gets nulls."""
    files = [(name, part.arrow, values) for name, part, values in parts if part.arrow]
    offset = 0
    for name, part, _ in parts:
        table.numbering.add(name, offset)
        offset += part.count
    # Arrow can't join a categorical column with a plain one.
    plain = {key for *_, partitions in files for key in partitions} | {
        field.name
        for _, data, _ in files
        for field in data.schema
        if not pa.types.is_dictionary(field.type)
    }
    schema = pa.schema([], files[0][1].schema.metadata)
    for name, data, partitions in files:
        own = [_decoded(field) if field.name in plain else field for field in data.schema]
        own += [pa.field(key, pa.string()) for key in partitions]
        try:
            schema = pa.unify_schemas([schema, pa.schema(own)], promote_options="permissive")
        except pa.ArrowException as error:
            raise _mismatch(table, name, error) from None
    fields = (schema.field(name).with_nullable(True) for name in table.columns)
    schema = pa.schema(fields, schema.metadata)

    def batches() -> Generator[Any]:
        for name, data, partitions in files:
            for batch in data.batches():
                try:
                    columns = [_column(batch, field, partitions) for field in schema]
                except pa.ArrowException as error:
                    raise _mismatch(table, name, error) from None
                yield pa.RecordBatch.from_arrays(columns, schema=schema)

    arrow = ArrowData(schema, batches)
    return replace(table, arrow=arrow, rows=lambda: rows_of(table.path, batches()))


def _decoded(field: Any) -> Any:
    return field.with_type(field.type.value_type) if pa.types.is_dictionary(field.type) else field


def _column(batch: Any, field: Any, partitions: _Partitions) -> Any:
    if field.name in batch.schema.names:
        column = batch[field.name]
        return column if column.type == field.type else column.cast(field.type)
    if (value := partitions.get(field.name)) is not None:
        return pa.repeat(value, len(batch)).cast(field.type)
    return pa.nulls(len(batch), field.type)


def _mismatch(table: Table, name: str, error: Exception) -> TableError:
    return TableError(
        f"{table}: A column of {name} has a type that doesn't go with the other files'. Save them "
        f"with the same types. ({wording.one_line(str(error).encode(), 200)})"
    )
