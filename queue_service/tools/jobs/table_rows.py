"""A job whose rows a template turns into requests."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from queue_service.base import wording
from queue_service.templates import Template, TemplateError, load_template
from queue_service.tools.jobs import schemas
from queue_service.tools.jobs.broken_lines import Broken, open_despite_faults
from queue_service.tools.jobs.columns import Columns
from queue_service.tools.jobs.errors import Fault, JobError
from queue_service.tools.jobs.forms import Job, Write
from queue_service.tools.jobs.items import Item, body_of, make_item
from queue_service.tools.jobs.outcomes import Outcome
from queue_service.tools.jobs.rows.errors import EncodingError, TableError
from queue_service.tools.jobs.rows.reading import open_table
from queue_service.tools.jobs.rows.table import Row, Table, folded, format_named
from queue_service.tools.jobs.rows.values import plain
from queue_service.tools.jobs.rows.writing import check_output, open_writer
from queue_service.tools.jobs.variables import WHOLE_ROW, variables_of

_PROMPT = "prompt"
_PARAMETERS = (
    *("system", "messages", "model", "max_tokens", "max_completion_tokens", "temperature"),
    *("top_p", "stop", "seed", "tools", "response_format", "system_prompt"),
)


class TableRows:
    def __init__(self, job: Job) -> None:
        self._job = job
        check_output(job.output)
        self._template = (
            load_template(job.template) if job.template else Template({_PROMPT: "{{ prompt }}"})
        )
        names = sorted(self._template.names - {WHOLE_ROW})
        wanted = [*names, *filter(None, [job.id_column])]
        self._table = table = _open(job, wanted)
        self.notes = list(table.notes)
        self.place = "row" if table.format in ("parquet", "json") else "line"
        self.count: int | None = table.count
        self._added = Columns()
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
        if self._table.format == "parquet" == format_named(self._job.output):
            # Its cells are then copied from the file itself. Reading it shows if it has changed.
            next(self._table.rows(), None)
        kinds = self._added.kinds(shows_revision)
        with open_writer(self._job.output, self._table, kinds) as writer:
            self.notes += [
                f"The input has a column {name!r}, so the new one is {free!r}."
                for name, free in writer.names.items()
                if name != free
            ]

            def write(item: Item, outcome: Outcome) -> None:
                row = Row(*pickle.loads(item.values))
                writer.write(row, self._added.values(item, outcome, self.place))

            yield write

    def _refuse_unused_data(self) -> None:
        """These would run without a fault, and ask something else than was meant."""
        job, columns = self._job, self._table.columns
        if not job.template:
            unsent = [
                name
                for name in columns
                if folded(name) in _PARAMETERS
                and getattr(job.overrides, folded(name), None) is None
            ]
            if unsent and self._columns:
                raise JobError(
                    f"With no --template only `{_PROMPT}` is sent, and {job.input} also has "
                    f"`{unsent[0]}`. Give --template a YAML file that names each column to send, "
                    f'starting with  {_PROMPT}: "{{{{ {_PROMPT} }}}}"'
                )
        elif not self._template.varies:
            raise JobError(
                f"{job.template} uses no column, so every row would ask the same. "
                "A column is written {{ NAME }}."
            )
        elif WHOLE_ROW in self._template.names - self._template.opened and WHOLE_ROW in columns:
            raise JobError(
                f"{job.template}: {{{{ row }}}} is the whole row, and {job.input} has a column of "
                'that name. Write {{ row["row"] }} for the column, or rename it.'
            )

    def _item(self, row: Row) -> Item:
        values = pickle.dumps(tuple(row))
        if isinstance(row.values, Broken):
            return Item(row.line, fault=row.values.fault, values=values)
        variables = variables_of(self._used(row), self._table, self._aliases)
        try:
            envelope = self._template.render(variables)
        except TemplateError as error:
            self._refuse_missing_column(str(error))
            return Item(row.line, fault=Fault("template_error", str(error)), values=values)
        if emptiness := self._template.describe_if_empty(variables):
            return Item(row.line, fault=Fault("empty_row", emptiness), values=values)
        if self._id_column:
            envelope["custom_id"] = plain(row.values.get(self._id_column))
        item = make_item(row.line, envelope, self._job.overrides, values)
        if item.fault is None:
            self._added.see(envelope, item.schema)
        elif item.fault.code == schemas.INVALID_SCHEMA and self._has_fixed_schema(envelope):
            raise JobError(f"{self._job.template}: {item.fault.message}")
        return item

    def _used(self, row: Row) -> dict[str, Any]:
        """A row that lacks a column is given whole, so that its error can list what it has."""
        if WHOLE_ROW not in self._template.names:
            with suppress(KeyError):
                return {name: row.values[name] for name in self._columns.values()}
        return row.values

    def _has_fixed_schema(self, envelope: dict[str, Any]) -> bool:
        """Whether no data went into it, so that its fault is every row's."""
        written = body_of(self._template.document)
        return bool(schemas.find(body_of(envelope)) == schemas.find(written))

    def _refuse_missing_column(self, complaint: str) -> None:
        """Only once it is needed, since a template may give a default for it."""
        for name in self._missing:
            if any(
                f"Unknown {kind} {wording.quoted(name)}" in complaint for kind in ("name", "key")
            ):
                if self._job.template:
                    raise JobError(f"{self._job.template}: {self._unknown(name)}")
                if self._table.format == "json" and {"custom_id", "body"} <= {*self._table.columns}:
                    raise JobError(
                        f"{self._job.input} is a JSON array of requests. Save one request a line, "
                        "as `jq -c '.[]'` does."
                    )
                columns = ", ".join(map(wording.quoted, self._table.columns[:12]))
                raise JobError(
                    f"{self._job.input} has no column `{_PROMPT}`, only {columns}. Give --template "
                    'a YAML file with a line such as  prompt: "Summarise: {{ COLUMN }}"'
                )

    def _unknown(self, name: str) -> str:
        return f"{wording.unknown('column', name, self._table.columns)} (in {self._job.input})"


def _open(job: Job, wanted: list[str]) -> Table:
    try:
        return open_table(job.input, wanted=wanted, delimiter=job.delimiter, encoding=job.encoding)
    except EncodingError:
        raise
    except TableError:
        if table := open_despite_faults(job):
            return table
        raise
