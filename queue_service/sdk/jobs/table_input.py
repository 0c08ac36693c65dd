"""Input that is a table, whose rows a template turns into requests."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from queue_service.base import wording
from queue_service.sdk.jobs import schemas
from queue_service.sdk.jobs.errors import JobError, RowFailure
from queue_service.sdk.jobs.items import Item, body_of, make_item
from queue_service.sdk.jobs.job import Job, Write
from queue_service.sdk.jobs.locations.input_files import InputFiles
from queue_service.sdk.jobs.outcomes import RowOutcome
from queue_service.sdk.jobs.output_columns import OutputColumns
from queue_service.sdk.jobs.outputs import output_at
from queue_service.sdk.jobs.rows.table import Row, Table, normalize_name
from queue_service.sdk.jobs.rows.values import to_json_value
from queue_service.sdk.jobs.sheet_limits import SheetLimits
from queue_service.sdk.jobs.table_files import InvalidLine, read_table
from queue_service.sdk.jobs.variables import WHOLE_ROW, RowVariables
from queue_service.templates import Template, TemplateError, load_template

_PROMPT = "prompt"
_PARAMETERS = (
    *("system", "messages", "model", "max_tokens", "max_completion_tokens", "temperature"),
    *("top_p", "stop", "seed", "tools", "response_format", "system_prompt"),
)


class TableInput:
    """A table and its template. The output is the same table with answer columns added."""

    def __init__(self, job: Job, files: InputFiles | None = None) -> None:
        """`files` are the input's, unless that is a table in memory."""
        self._job = job
        self._output = output_at(job.output)
        self._output.check_format()
        template = job.template or Template({_PROMPT: "{{ prompt }}"})
        self._template = template if isinstance(template, Template) else load_template(template)
        wanted = [*sorted(self._template.names - {WHOLE_ROW}), *filter(None, [job.id_column])]
        if isinstance(job.input, Table):
            table = job.input
        else:
            assert files is not None
            table = read_table(job, files, wanted)
        self._table = table
        self.notes = list(table.notes)
        self.unit = "row" if table.format in ("parquet", "xlsx", "json", "frame") else "line"
        self.count: int | None = table.count
        output_format = self._output.format_for(table)
        self._added = OutputColumns(is_typed=output_format in ("parquet", "frame"))
        self._limits = None
        if output_format == "xlsx":
            self._limits = SheetLimits(self._output, min(table.count, job.limit or table.count))
        self._id_column = job.id_column and table.find(job.id_column)
        if job.id_column and not self._id_column and table.count:
            raise JobError(f"--id-column: {self._unknown(job.id_column)}")
        self._variables = RowVariables(self._template, table)
        self._refuse_unused_data()

    def items(self) -> Iterator[Item]:
        for row in self._table.rows():
            item = self._item(row)
            if self._limits:
                self._limits.check_width(len(self._table.columns) + self._added.most_columns)
                self._limits.check_cells(row.saved or row.values, self.place(row.line))
            yield item

    def place(self, line: int) -> str:
        return self._table.numbering.place(self.unit, line)

    @contextmanager
    def writing(self, shows_revision: bool) -> Iterator[Write]:
        taken = set(map(normalize_name, self._table.columns))
        with self._output.open_table(self._table, self._added.kinds(shows_revision)) as writer:
            self.notes += [
                f"The input has a column {name!r}, so the new one is {free!r}."
                for name, free in writer.names.items()
                if name != free and normalize_name(name) in taken
            ]

            def write(item: Item, outcome: RowOutcome) -> None:
                place = self.place(item.line)
                added = self._added.values(item, outcome, place)
                if self._limits:
                    added |= self._limits.marks(added, place)
                writer.write(Row(*pickle.loads(item.values)), added)

            yield write
        self.notes += self._limits.notes() if self._limits else []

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
            if unsent and self._variables.columns:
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
        if failure := self._variables.failure(row.values):
            return Item(row.line, failure=failure, values=values)
        variables = self._variables.of(row.values)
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

    def _has_fixed_schema(self, envelope: dict[str, Any]) -> bool:
        """Whether the schema uses no row data, in which case it is invalid for every row."""
        written = body_of(self._template.document)
        return bool(schemas.find(body_of(envelope)) == schemas.find(written))

    def _refuse_missing_column(self, message: str) -> None:
        """Stop the job if rendering failed on a column that the table lacks.

        This isn't checked up front, since the template may have a default for the column.
        """
        for name in self._variables.missing:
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
