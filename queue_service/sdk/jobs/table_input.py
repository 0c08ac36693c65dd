"""Input that is a table, whose rows a template turns into requests."""

import json
import math
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from decimal import Decimal
from typing import Any

from queue_service.base import strict_json, wording
from queue_service.sdk.jobs import schemas
from queue_service.sdk.jobs.errors import JobError, RowFailure
from queue_service.sdk.jobs.items import Item, body_of, make_item
from queue_service.sdk.jobs.job import Job, Write, parsed_lines
from queue_service.sdk.jobs.outcomes import RowOutcome
from queue_service.sdk.jobs.output_columns import OutputColumns
from queue_service.sdk.jobs.outputs import output_at
from queue_service.sdk.jobs.rows.json_reading import DuplicateKeyError, reject_duplicate_keys
from queue_service.sdk.jobs.rows.reading import open_table, while_unchanged
from queue_service.sdk.jobs.rows.table import (
    MAX_COLUMNS,
    EncodingError,
    Row,
    Table,
    TableError,
    format_from_suffix,
    normalize_name,
)
from queue_service.sdk.jobs.rows.values import MapEntries, as_text, to_json_value
from queue_service.templates import Cell, SemicolonCell, Template, TemplateError, load_template

_PROMPT = "prompt"
_PARAMETERS = (
    *("system", "messages", "model", "max_tokens", "max_completion_tokens", "temperature"),
    *("top_p", "stop", "seed", "tools", "response_format", "system_prompt"),
)

WHOLE_ROW = "row"

_NO_OBJECT = RowFailure("invalid_json", "A row must be a JSON object.")
_TOO_DEEP = f"{strict_json.MAX_DEPTH} levels."


class TableInput:
    """A table and its template. The output is the same table with answer columns added."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._output = output_at(job.output)
        self._output.check()
        template = job.template or Template({_PROMPT: "{{ prompt }}"})
        self._template = template if isinstance(template, Template) else load_template(template)
        names = sorted(self._template.names - {WHOLE_ROW})
        wanted = [*names, *filter(None, [job.id_column])]
        self._table = table = _open_input_table(job, wanted)
        self.notes = list(table.notes)
        self.unit = "row" if table.format in ("parquet", "json", "frame") else "line"
        self.count: int | None = table.count
        self._added = OutputColumns()
        self._id_column = job.id_column and table.find(job.id_column)
        if job.id_column and not self._id_column and table.count:
            raise JobError(f"--id-column: {self._unknown(job.id_column)}")
        self._columns = {name: column for name in names if (column := table.find(name))}
        if table.format == "lines" and len(names) == 1:
            self._columns = dict(zip(names, table.columns, strict=False))
        self._aliases = {name: c for name, c in self._columns.items() if name != c}
        self._missing = [name for name in names if name not in self._columns]
        self._refuse_unused_data()

    def items(self) -> Iterator[Item]:
        return map(self._item, self._table.rows())

    @contextmanager
    def writing(self, shows_revision: bool) -> Iterator[Write]:
        if self._table.format == "parquet" == self._output.format:
            # The writer copies cells from the input file, so check that it hasn't changed.
            next(self._table.rows(), None)
        kinds = self._added.kinds(shows_revision)
        with self._output.open_table(self._table, kinds) as writer:
            self.notes += [
                f"The input has a column {name!r}, so the new one is {free!r}."
                for name, free in writer.names.items()
                if name != free
            ]

            def write(item: Item, outcome: RowOutcome) -> None:
                row = Row(*pickle.loads(item.values))
                writer.write(row, self._added.values(item, outcome, self.unit))

            yield write

    def _refuse_unused_data(self) -> None:
        """Reject setups that would run without error but send something the user didn't mean."""
        job, columns = self._job, self._table.columns
        if not job.template:
            unsent = [
                name
                for name in columns
                if normalize_name(name) in _PARAMETERS
                and getattr(job.overrides, normalize_name(name), None) is None
            ]
            if unsent and self._columns:
                raise JobError(
                    f"With no --template only `{_PROMPT}` is sent, and {job.input} also has "
                    f"`{unsent[0]}`. Give --template a YAML file that names each column to send, "
                    f'starting with  {_PROMPT}: "{{{{ {_PROMPT} }}}}"'
                )
        elif not self._template.varies:
            raise JobError(
                f"{job.template} uses no column, so every row would send the same request. "
                "To insert a column, write {{ NAME }}."
            )
        elif WHOLE_ROW in self._template.names - self._template.indexed and WHOLE_ROW in columns:
            raise JobError(
                f"{job.template}: {{{{ row }}}} is the whole row, and {job.input} has a column of "
                'that name. Write {{ row["row"] }} for the column, or rename it.'
            )

    def _item(self, row: Row) -> Item:
        values = pickle.dumps(tuple(row))
        if isinstance(row.values, InvalidLine):
            return Item(row.line, failure=row.values.failure, values=values)
        variables = variables_of(self._used(row), self._table, self._aliases)
        try:
            envelope = self._template.render(variables)
        except TemplateError as error:
            self._refuse_missing_column(str(error))
            return Item(row.line, failure=RowFailure("template_error", str(error)), values=values)
        if empty_message := self._template.describe_if_empty(variables):
            return Item(row.line, failure=RowFailure("empty_row", empty_message), values=values)
        if self._id_column:
            envelope["custom_id"] = to_json_value(row.values.get(self._id_column))
        item = make_item(row.line, envelope, self._job.overrides, values)
        if item.failure is None:
            self._added.add_request(envelope, item.schema)
        elif item.failure.code == schemas.INVALID_SCHEMA and self._has_fixed_schema(envelope):
            raise JobError(f"{self._job.template}: {item.failure.message}")
        return item

    def _used(self, row: Row) -> dict[str, Any]:
        """The cells that the template uses. If one is missing, all, so the error can list them."""
        if WHOLE_ROW not in self._template.names:
            with suppress(KeyError):
                return {name: row.values[name] for name in self._columns.values()}
        return row.values

    def _has_fixed_schema(self, envelope: dict[str, Any]) -> bool:
        """Whether the schema uses no row data, in which case it is invalid for every row."""
        written = body_of(self._template.document)
        return bool(schemas.find(body_of(envelope)) == schemas.find(written))

    def _refuse_missing_column(self, message: str) -> None:
        """Stop the job if rendering failed on a column that the table lacks.

        This isn't checked up front, since the template may have a default for the column.
        """
        for name in self._missing:
            if any(f"Unknown {kind} {wording.quoted(name)}" in message for kind in ("name", "key")):
                if self._job.template:
                    raise JobError(f"{self._job.template}: {self._unknown(name)}")
                if self._table.format == "json" and {"custom_id", "body"} <= {*self._table.columns}:
                    raise JobError(
                        f"{self._job.input} is a JSON array of requests. Save one request per "
                        "line, as `jq -c '.[]'` does."
                    )
                columns = ", ".join(map(wording.quoted, self._table.columns[:12]))
                raise JobError(
                    f"{self._job.input} has no column `{_PROMPT}`, only {columns}. Give --template "
                    'a YAML file with a line such as  prompt: "Summarise: {{ COLUMN }}"'
                )

    def _unknown(self, name: str) -> str:
        return f"{wording.unknown('column', name, self._table.columns)} (in {self._job.input})"


def _open_input_table(job: Job, wanted: list[str]) -> Table:
    if isinstance(job.input, Table):
        return job.input
    try:
        return open_table(job.path, wanted=wanted, delimiter=job.delimiter, encoding=job.encoding)
    except EncodingError:
        raise
    except TableError:
        if table := open_with_invalid_lines(job):
            return table
        raise


class _Object(dict[str, Any]):
    """A dict that also resolves the keys in `unlisted`, without iterating or printing them."""

    unlisted: dict[str, Any]

    def __missing__(self, key: str) -> Any:
        return self.unlisted[key]


def variables_of(values: dict[str, Any], table: Table, aliases: dict[str, str]) -> dict[str, Any]:
    """Make a row's template variables. `aliases` maps the template's spellings to columns."""
    convert: Callable[[Any], Any] = (
        _of_parquet if table.format in ("parquet", "frame") else _of_json
    )
    if table.format in ("csv", "tsv"):
        convert = SemicolonCell if table.style.delimiter == ";" else Cell
    row = _Object({name: convert(value) for name, value in values.items()})
    row.unlisted = {name: row[column] for name, column in aliases.items() if column in row}
    return row | row.unlisted | {WHOLE_ROW: row}


def _of_json(value: Any) -> Any:
    """Data frames write NaN for an empty cell."""
    return None if isinstance(value, float) and math.isnan(value) else value


def _of_parquet(value: Any) -> Any:
    """Convert a Parquet value. A struct has every row's fields, so its null ones are hidden."""
    if isinstance(value, dict):
        own = _Object({key: _of_parquet(item) for key, item in value.items() if item is not None})
        own.unlisted = dict.fromkeys(value)
        return own
    if isinstance(value, MapEntries):
        by_key = {as_text(key): _of_parquet(item) for key, item in value}
        if len(by_key) == len(value):
            return by_key
    if isinstance(value, list | tuple):
        return [_of_parquet(item) for item in value]
    if isinstance(value, float):
        return _of_json(value)
    return Cell(to_json_value(value)) if isinstance(value, Decimal) else to_json_value(value)


class InvalidLine(dict[str, Any]):
    """A placeholder for the values of a JSON line that is not a valid row."""

    failure: RowFailure


def open_with_invalid_lines(job: Job) -> Table | None:
    """Open a JSON lines table in which each invalid line fails alone.

    Returns None if over half of the lines are invalid, since the whole file is then at fault.
    """
    if (named := format_from_suffix(job.path)) not in ("jsonl", "json", None):
        return None
    guard = while_unchanged(job.path)

    def rows() -> Iterator[Row]:
        return (
            Row(line, _row_values(document)) for line, document in parsed_lines(job, _load_line)
        )

    columns: dict[str, Any] = {}
    count = broken = 0
    for row in rows():
        count, broken = count + 1, broken + isinstance(row.values, InvalidLine)
        columns |= dict.fromkeys(row.values)
        # With another suffix, the file counts as JSON lines only if its first line is a row.
        if len(columns) > MAX_COLUMNS or (count == broken and named != "jsonl"):
            return None
    is_table = 0 < broken <= count / 2
    return guard(Table(job.path, "jsonl", list(columns), count, rows)) if is_table else None


def _load_line(line: bytes) -> Any:
    document = strict_json.loads(line)
    try:
        json.loads(line, object_pairs_hook=reject_duplicate_keys)
    except DuplicateKeyError as error:
        return RowFailure("invalid_json", str(error))
    except RecursionError:
        pass  # `_row_values` reports the depth.
    return document


def _row_values(document: Any) -> dict[str, Any]:
    broken = InvalidLine()
    if not isinstance(document, dict):
        broken.failure = document if isinstance(document, RowFailure) else _NO_OBJECT
    elif (problem := strict_json.find_problem(document)) and problem.endswith(_TOO_DEEP):
        broken.failure = RowFailure("invalid_json", problem)
    else:
        return document
    return broken
