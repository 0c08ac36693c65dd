"""Write a table with added columns, in the format that the output's suffix names."""

import codecs
import csv
import errno
import gzip
import hashlib
import io
import itertools
import os
import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, ParamSpec, cast

from queue_service.base import strict_json
from queue_service.base.formulas import escape_formula
from queue_service.protocol.json_lines import as_line
from queue_service.sdk.jobs.rows.kinds import Kind
from queue_service.sdk.jobs.rows.table import (
    TYPED_FORMATS,
    CsvStyle,
    Format,
    Row,
    Table,
    TableError,
    earlier_answers,
    format_from_suffix,
    normalize_name,
    require_excel,
    require_pyarrow,
    unique_name,
)
from queue_service.sdk.jobs.rows.values import (
    as_text,
    replace_surrogates,
    to_json_value,
)

P = ParamSpec("P")

PART_ROWS = 100_000
PART_BYTES = 256 << 20

_Put = Callable[[Row, list[Any]], object]
_Encode = Callable[[BinaryIO], AbstractContextManager[_Put]]


@dataclass(frozen=True)
class TableWriter:
    """Writes each input row together with its added columns."""

    names: dict[str, str]
    """Each added column's name in the file: `status_2` where the input has a `status`."""
    _put: _Put

    def write(self, row: Row, added_values: dict[str, Any]) -> None:
        """Write the next row, in the table's order. An omitted added column is null."""
        self._put(row, [added_values.get(name) for name in self.names])


def check_output(path: Path) -> None:
    """Check that the output can be written, before any work is done."""
    format_of(path)
    with _as_table_error(path):
        temp = _temp_path(path)
        temp.touch(exist_ok=False)
        temp.unlink()


@contextmanager
def open_writer(path: Path, table: Table, added: Mapping[str, Kind]) -> Iterator[TableWriter]:
    """Open the output table. The file appears only if the block ends without an error."""
    names = unique_names(table, added)
    kinds = {names[name]: kind for name, kind in added.items()}
    with _encoder(format_of(path), table, kinds) as encode:  # noqa: SIM117
        with atomic(path) as file, encode(file) as put:
            yield TableWriter(names, put)


@contextmanager
def open_parts_writer(
    folder: Path, suffix: str, table: Table, added: Mapping[str, Kind]
) -> Iterator[TableWriter]:
    """Open an output table that is split into numbered files."""
    names = unique_names(table, added)
    kinds = {names[name]: kind for name, kind in added.items()}
    with _encoder(format_of(part_name(0, suffix)), table, kinds) as encode:  # noqa: SIM117
        with in_parts(folder, suffix, encode) as put:
            yield TableWriter(names, put)


@contextmanager
def in_parts(
    folder: Path,
    suffix: str,
    encode: Callable[[BinaryIO], AbstractContextManager[Callable[P, Any]]],
) -> Iterator[Callable[P, None]]:
    """Write rows to a numbered file, and go on in the next whenever one is full."""
    numbers, rows = itertools.count(), 0
    with ExitStack() as current:

        def start() -> tuple[BinaryIO, Callable[P, Any]]:
            current.close()
            file = current.enter_context(atomic(folder / part_name(next(numbers), suffix)))
            return file, current.enter_context(encode(file))

        file, write = start()

        def put(*row: P.args, **named: P.kwargs) -> None:
            nonlocal file, write, rows
            if rows == PART_ROWS or file.tell() >= PART_BYTES:
                (file, write), rows = start(), 0
            write(*row, **named)
            rows += 1

        yield put


def part_name(number: int, suffix: str) -> str:
    return f"part-{number:05}{suffix}"


@contextmanager
def atomic(path: Path) -> Iterator[BinaryIO]:
    """Open a file that replaces `path` once complete. It is gzipped if the suffix is .gz."""
    with _as_table_error(path):
        temp, target = _temp_path(path), path.resolve()
        file = temp.open("xb")
    try:
        with file:
            if target.exists():
                shutil.copymode(target, temp)
            with _gzipped(file) if path.suffix.lower() == ".gz" else nullcontext(file) as inner:
                yield inner
            file.flush()
            os.fsync(file.fileno())
        temp.replace(target)
    except OSError as error:
        # Other errors may come from the caller's code inside the block.
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise TableError(f"Can't write {path}: {error.strerror}. Free some space.") from None
    finally:
        temp.unlink(missing_ok=True)


def _gzipped(file: BinaryIO) -> BinaryIO:
    return io.BufferedWriter(cast(io.RawIOBase, gzip.GzipFile("", "wb", 6, file, mtime=0)), 1 << 17)


def _temp_path(path: Path) -> Path:
    target = path.resolve()
    if target.exists() and not target.is_file():
        what = "a folder" if target.is_dir() else "a pipe or a device"
        raise TableError(f"{path} is {what}. Give a file's name for the output.")
    if not target.parent.is_dir():
        raise TableError(f"Can't write {path}: there is no folder {target.parent}.")
    return target.with_name(f"{_stem(target)}.{secrets.token_hex(4)}.part")


@contextmanager
def temp_folder(path: Path) -> Iterator[Path]:
    """Make a folder beside `path`, which `remove_temp_files` finds if the process is killed."""
    with _as_table_error(path):
        (folder := _temp_path(path)).mkdir()
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def remove_temp_files(path: Path) -> None:
    """Delete what a killed writer left behind. The caller must be the only writer of `path`."""
    target = path.resolve()
    for temp in target.parent.glob(f"{_stem(target)}.{'[0-9a-f]' * 8}.part"):
        if temp.is_dir():
            shutil.rmtree(temp)
        else:
            temp.unlink(missing_ok=True)


def _stem(target: Path) -> str:
    """The temporary name's prefix, shortened since the target's name may be at the length limit."""
    if len(target.name) <= 48:
        return f".{target.name}"
    return f".{target.name[:32]}{hashlib.sha256(os.fsencode(target.name)).hexdigest()[:16]}"


@contextmanager
def _as_table_error(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TableError(f"Can't write {path}: {error.strerror or error}.") from None


def format_of(name: str | Path) -> Format:
    """The format that an output's name asks for. Raises if it can't be written."""
    file_format = format_from_suffix(Path(name))
    is_packed_twice = file_format == "xlsx" and str(name).lower().endswith(".gz")
    if file_format is None or file_format == "lines" or is_packed_twice:
        raise TableError(
            f"Can't tell which format to write to {name}. End its name in .csv, .tsv, .json or "
            ".jsonl, with .gz if you like, or in .xlsx or .parquet. For a folder, end it in /."
        )
    if file_format == "parquet":
        require_pyarrow(name)
    elif file_format == "xlsx":
        require_excel(name)
    return file_format


def unique_names(table: Table, added: Mapping[str, Kind]) -> dict[str, str]:
    """Name each added column, with a number if the input has a column of its name."""
    own = set(map(normalize_name, table.columns))
    taken = own | set(map(normalize_name, added))
    follows_a_job = bool(earlier_answers(table.columns))
    names: dict[str, str] = {}
    for name in added:
        # Otherwise `answer.NAME` would seem to be part of the earlier job's `answer`.
        parent, dot, key = name.partition(".")
        meant = f"{names.get(parent, parent)}.{key}" if dot and follows_a_job else name
        names[name] = unique_name(meant, taken) if normalize_name(meant) in own else meant
    return names


@contextmanager
def _encoder(file_format: Format, table: Table, added: dict[str, Kind]) -> Iterator[_Encode]:
    """Yield a function that opens a file for the table's next rows."""
    if file_format == "parquet":
        from queue_service.sdk.jobs.rows.parquet_writing import ParquetEncoder

        with closing(ParquetEncoder(table, added)) as encoder:
            yield encoder.open
    elif file_format == "xlsx":
        from queue_service.sdk.jobs.rows.xlsx_writing import xlsx_writer

        yield lambda file: xlsx_writer(file, table, added)
    elif file_format in ("json", "jsonl"):
        yield lambda file: _json(file, table, added, is_array=file_format == "json")
    else:
        style = table.style
        if file_format == "tsv" or style.delimiter == "\t":
            style = replace(
                style, delimiter="\t" if file_format == "tsv" else ",", declares_delimiter=False
            )
        yield lambda file: _delimited(file, table, added, style)


@contextmanager
def _json(file: BinaryIO, table: Table, added: dict[str, Kind], is_array: bool) -> Iterator[_Put]:
    before = b"\n"

    def put(row: Row, more: list[Any]) -> None:
        nonlocal before
        values = row.saved or row.values
        values = to_json_value(values) if table.format in TYPED_FORMATS else values
        line = as_line(strict_json.dumps(values | dict(zip(added, more, strict=True))))
        file.write(before + line[:-1] if is_array else line)
        before = b",\n"

    file.write(b"[" if is_array else b"")
    yield put
    file.write(b"\n]\n" if is_array else b"")


@contextmanager
def _delimited(
    file: BinaryIO, table: Table, added: dict[str, Kind], style: CsvStyle
) -> Iterator[_Put]:
    # csv quotes only the line breaks that are in its terminator, so that has both CR and LF.
    format_row = csv.writer(_Echo(), delimiter=style.delimiter, lineterminator="\r\n").writerow

    def write(cells: list[str]) -> None:
        line = format_row(map(escape_formula, cells))[:-2] + style.newline
        try:
            file.write(line.encode())
        except UnicodeEncodeError:
            file.write(replace_surrogates(line).encode())

    def put(row: Row, more: list[Any]) -> None:
        cells = map((row.saved or row.values).get, table.columns)
        write([*map(as_text, cells), *map(as_text, more)])

    file.write(codecs.BOM_UTF8 if style.has_bom else b"")
    if style.declares_delimiter:
        file.write(f"sep={style.delimiter}{style.newline}".encode())
    write([*(style.header or table.columns), *added])
    yield put


class _Echo:
    """A file whose `write` returns its argument, so that `writerow` returns the formatted line."""

    def write(self, line: str) -> str:
        return line
