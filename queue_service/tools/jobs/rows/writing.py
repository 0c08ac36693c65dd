"""Writing a table's rows with more columns, in the format that the output's suffix names."""

import codecs
import csv
import errno
import gzip
import hashlib
import io
import os
import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, cast

from queue_service.base import strict_json
from queue_service.protocol.json_lines import as_line
from queue_service.tools.jobs.rows import formulas
from queue_service.tools.jobs.rows.errors import TableError
from queue_service.tools.jobs.rows.parquet_extra import require_pyarrow
from queue_service.tools.jobs.rows.table import (
    Format,
    Kind,
    Row,
    Style,
    Table,
    folded,
    format_named,
    free_name,
)
from queue_service.tools.jobs.rows.values import as_text, plain, whole

_Put = Callable[[Row, list[Any]], object]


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
    except OSError as error:
        # Any other may come from the caller's own work inside the block.
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise TableError(f"Can't write {path}: {error.strerror}. Make room for it.") from None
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
    return target.with_name(f"{_stem(target)}.{secrets.token_hex(4)}.part")


def remove_drafts(path: Path) -> None:
    """Those that a killed `atomic` has left. Only for whoever alone writes `path`."""
    target = path.resolve()
    for draft in target.parent.glob(f"{_stem(target)}.{'[0-9a-f]' * 8}.part"):
        draft.unlink(missing_ok=True)


def _stem(target: Path) -> str:
    """The target's own name may be as long as any can be."""
    if len(target.name) <= 48:
        return f".{target.name}"
    return f".{target.name[:32]}{hashlib.sha256(os.fsencode(target.name)).hexdigest()[:16]}"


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
    if form == "parquet":
        require_pyarrow(path)
    return form


def _free_names(table: Table, added: Mapping[str, Kind]) -> dict[str, str]:
    own = set(map(folded, table.columns))
    taken = own | set(map(folded, added))
    return {name: free_name(name, taken) if folded(name) in own else name for name in added}


def _format_writer(
    form: Format, file: BinaryIO, table: Table, added: dict[str, Kind]
) -> AbstractContextManager[_Put]:
    if form == "parquet":
        from queue_service.tools.jobs.rows.parquet_writing import parquet_writer

        return parquet_writer(file, table, added)
    if form in ("json", "jsonl"):
        return _json(file, table, added, is_array=form == "json")
    style = table.style
    if form == "tsv" or style.delimiter == "\t":
        style = replace(style, delimiter="\t" if form == "tsv" else ",", declares_delimiter=False)
    return _delimited(file, table, added, style)


@contextmanager
def _json(file: BinaryIO, table: Table, added: dict[str, Kind], is_array: bool) -> Iterator[_Put]:
    before = b"\n"

    def put(row: Row, more: list[Any]) -> None:
        nonlocal before
        values = plain(row.values) if table.format == "parquet" else row.saved or row.values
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
    # The writer quotes only those line breaks that are in its own line end, so it is given both.
    format_row = csv.writer(_Echo(), delimiter=style.delimiter, lineterminator="\r\n").writerow

    def write(cells: list[str]) -> None:
        line = format_row(map(formulas.escaped, cells))[:-2] + style.newline
        try:
            file.write(line.encode())
        except UnicodeEncodeError:
            file.write(whole(line).encode())

    def put(row: Row, more: list[Any]) -> None:
        cells = map((row.saved or row.values).get, table.columns)
        write([*map(as_text, cells), *map(as_text, more)])

    file.write(codecs.BOM_UTF8 if style.has_mark else b"")
    if style.declares_delimiter:
        file.write(f"sep={style.delimiter}{style.newline}".encode())
    write([*(style.header or table.columns), *added])
    yield put


class _Echo:
    def write(self, line: str) -> str:
        return line
