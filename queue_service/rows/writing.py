"""Writing a table's rows with more columns, in the format that the output's suffix names."""

import csv
import gzip
import io
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, cast

from queue_service import strict_json
from queue_service.json_lines import as_line
from queue_service.rows.errors import TableError
from queue_service.rows.table import Format, Kind, Row, Style, Table, folded, format_named
from queue_service.rows.values import as_text, plain

__all__ = ["Kind", "Writer", "atomic", "check_output", "open_writer"]

_Put = Callable[[Row, list[Any]], object]
_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r]")
_NUMBER = re.compile(r"\s*[+-]?[0-9.,]*([eE][+-]?[0-9]+)?%?\s*")


@dataclass(frozen=True)
class Writer:
    names: dict[str, str]
    """Each added column's name in the file: `status_2` where the input has a `status`."""
    _put: _Put

    def write(self, row: Row, added_values: dict[str, Any]) -> None:
        """Rows come in the table's order. An added column that is left out is null."""
        self._put(row, [added_values.get(name) for name in self.names])


def check_output(path: Path) -> None:
    """Refuse, before any work is done, an output that could not be written after it."""
    _format_of(path)
    with _as_table_error(path):
        draft = _draft_for(path)
        draft.touch(exist_ok=False)
        draft.unlink()


@contextmanager
def open_writer(path: Path, table: Table, added: Mapping[str, Kind]) -> Iterator[Writer]:
    """The file appears only when the block ends without an error."""
    form, names = _format_of(path), _free_names(table, added)
    kinds = {names[name]: kind for name, kind in added.items()}
    with atomic(path) as file, _format_writer(form, file, table, kinds) as put:
        yield Writer(names, put)


@contextmanager
def atomic(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole, gzipped if the suffix says so."""
    with _as_table_error(path):
        draft, target = _draft_for(path), path.resolve()
        file = draft.open("xb")
    try:
        with file:
            if target.exists():
                shutil.copymode(target, draft)
            with _packed(file) if path.suffix.lower() == ".gz" else nullcontext(file) as inner:
                yield inner
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _packed(file: BinaryIO) -> BinaryIO:
    return io.BufferedWriter(cast(io.RawIOBase, gzip.GzipFile("", "wb", 6, file, mtime=0)), 1 << 17)


def _draft_for(path: Path) -> Path:
    target = path.resolve()
    if target.exists() and not target.is_file():
        what = "a folder" if target.is_dir() else "a pipe or a device"
        raise TableError(f"{path} is {what}. Give a file's name for the output.")
    if not target.parent.is_dir():
        raise TableError(f"Can't write {path}: there is no folder {target.parent}.")
    return target.with_name(f".{target.name[:48]}.{secrets.token_hex(4)}.part")


@contextmanager
def _as_table_error(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TableError(f"Can't write {path}: {error.strerror or error}.") from None


def _format_of(path: Path) -> Format:
    if (form := format_named(path)) is None or form == "lines":
        raise TableError(
            f"Can't tell which format to write to {path}. "
            "End its name in .csv, .tsv, .json or .jsonl, with .gz if you like, or in .parquet."
        )
    return form


def _free_names(table: Table, added: Mapping[str, Kind]) -> dict[str, str]:
    taken, names = set(map(folded, table.columns)), {}
    for name in added:
        free, number = name, 1
        while folded(free) in taken or (free != name and free in added):
            free = f"{name}_{(number := number + 1)}"
        taken.add(folded(free))
        names[name] = free
    return names


def _format_writer(
    form: Format, file: BinaryIO, table: Table, added: dict[str, Kind]
) -> AbstractContextManager[_Put]:
    if form == "parquet":
        return _parquet(file, table, added)
    if form in ("json", "jsonl"):
        return _json(file, table, added, is_array=form == "json")
    style = table.style
    if form == "tsv" or style.delimiter == "\t":
        style = replace(style, delimiter="\t" if form == "tsv" else ",", declares_delimiter=False)
    return _delimited(file, table, added, style)


@contextmanager
def _parquet(file: BinaryIO, table: Table, added: dict[str, Kind]) -> Iterator[_Put]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    rows: list[dict[str, Any]] = []
    yield lambda row, more: rows.append(row.values | dict(zip(added, more, strict=True)))
    pq.write_table(pa.Table.from_pylist(rows), file)


@contextmanager
def _json(file: BinaryIO, table: Table, added: dict[str, Kind], is_array: bool) -> Iterator[_Put]:
    before = b"\n"

    def put(row: Row, more: list[Any]) -> None:
        nonlocal before
        values = plain(row.values) if table.format == "parquet" else row.values
        line = as_line(strict_json.dumps(values | dict(zip(added, more, strict=True))))
        file.write(before + line[:-1] if is_array else line)
        before = b",\n"

    file.write(b"[" if is_array else b"")
    yield put
    file.write(b"\n]\n" if is_array else b"")


@contextmanager
def _delimited(
    file: BinaryIO, table: Table, added: dict[str, Kind], style: Style
) -> Iterator[_Put]:
    text = io.TextIOWrapper(file, "utf-8-sig" if style.has_mark else "utf-8", newline="")
    writer = csv.writer(text, delimiter=style.delimiter, lineterminator=style.newline)
    writer.writerow([*table.columns, *added])
    yield lambda row, more: writer.writerow(
        [*(as_text(row.values.get(name)) for name in table.columns), *map(_guarded, more)]
    )
    text.detach()


def _guarded(value: Any) -> str:
    """A spreadsheet would run a cell that starts like a formula. An apostrophe makes it text."""
    text = as_text(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
