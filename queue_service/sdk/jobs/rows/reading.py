"""Open a table of any format. The file's content counts for more than its suffix."""

import re
import stat
import zipfile
from collections.abc import Callable, Collection, Generator, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from queue_service.sdk.jobs.rows.csv_layout import CsvLayout, find_layout
from queue_service.sdk.jobs.rows.csv_reading import open_delimited
from queue_service.sdk.jobs.rows.json_reading import open_json
from queue_service.sdk.jobs.rows.table import (
    CsvStyle,
    EmptyError,
    Row,
    Table,
    TableError,
    format_from_suffix,
    normalize_name,
    require_excel,
    require_pyarrow,
)
from queue_service.sdk.jobs.rows.text import TextFile, open_bytes, open_text

T = TypeVar("T")

_HEAD = 4096
_ZIP = b"PK\x03\x04"
_JSON = re.compile(r'\s*(\[\s*)?\{\s*"([^"\\\n]|\\.)*"\s*:')
_MARKUP = re.compile(r"\s*<(\?xml|!doctype html|html)", re.IGNORECASE)
_CONTROL = re.compile("[\x01-\x08\x0e-\x19]")


def open_table(
    path: Path,
    *,
    wanted: Collection[str] = (),
    delimiter: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
) -> Table:
    """Find a file's columns. A text file is read to its end, to find errors before any row runs.

    `wanted` names the columns that will be used, which helps to detect the separator and the
    header.
    """
    guard = while_unchanged(path)
    with open_bytes(path) as file:
        head = file.read(_HEAD)
    if head.startswith(_ZIP) and _is_workbook(path):
        require_excel(path)
        from queue_service.sdk.jobs.rows.xlsx_reading import open_workbook

        # Its rows are copied as it opens, so it may be saved again meanwhile.
        return open_workbook(path, wanted, sheet)
    table = _open(path, head, wanted, delimiter, encoding)
    if sheet is not None:
        raise TableError(f"{path} is not a workbook, so it has no sheets. Leave out --sheet.")
    return guard(table)


def while_unchanged(path: Path) -> Callable[[Table], Table]:
    """Return a wrapper for the file's table, which raises if the file changes after this call."""
    version = _version(path)

    def check_unchanged() -> None:
        if _version(path) != version:
            raise TableError(f"{path} changed while it was in use. Run the command again.")

    def checked(read: Callable[[], Iterator[T]]) -> Generator[T]:
        check_unchanged()
        yield from read()
        check_unchanged()

    def guard(table: Table) -> Table:
        arrow = table.arrow and replace(table.arrow, batches=partial(checked, table.arrow.batches))
        return replace(table, rows=partial(checked, table.rows), arrow=arrow)

    return guard


def _is_workbook(path: Path) -> bool:
    with open_bytes(path) as file:
        try:
            names = zipfile.ZipFile(file).namelist()
        except zipfile.BadZipFile:
            return format_from_suffix(path) == "xlsx"
    return any(re.fullmatch(r"xl/workbook\d*\.xml", name) for name in names)


def _version(path: Path) -> tuple[int, int]:
    try:
        status = path.stat()
    except OSError as error:
        raise TableError(f"Can't read {path}: {error.strerror}.") from None
    if stat.S_ISDIR(status.st_mode):
        raise TableError(f"{path} is a folder. Give one of its files.")
    if not stat.S_ISREG(status.st_mode):
        raise TableError(f"{path} is a pipe or a device, and can't be read twice. Save it first.")
    return status.st_size, status.st_mtime_ns


def _open(
    path: Path, head: bytes, wanted: Collection[str], delimiter: str | None, encoding: str | None
) -> Table:
    if head.startswith(b"PAR1\x15") or (head and format_from_suffix(path) == "parquet"):
        require_pyarrow(path)
        from queue_service.sdk.jobs.rows.parquet_reading import open_parquet

        return open_parquet(path)
    notes: list[str] = []
    table = _open_text(open_text(path, head, encoding), wanted, delimiter, notes)
    if table is None or not (table.columns or table.count):
        raise EmptyError(f"{path} is empty: it has no columns and no rows.")
    return table


def _open_text(
    text: TextFile, wanted: Collection[str], delimiter: str | None, notes: list[str]
) -> Table | None:
    named = format_from_suffix(text.path)
    with text.open() as file:
        head = file.read(_HEAD)
    if len(_CONTROL.findall(head)) > 8 + len(head) // 50:
        raise TableError(f"{text.path} is not text. Save it as CSV, JSON or Parquet.")
    if _MARKUP.match(head) and named != "lines":
        raise TableError(f"{text.path} is a web page or XML. Save the table as CSV.")
    wants_more = any(normalize_name(name) != "text" for name in wanted)
    if named in ("json", "jsonl") or (_JSON.match(head) and (named != "lines" or wants_more)):
        return open_json(text, wanted, notes)
    layout = find_layout(text, wanted, delimiter)
    if named in ("csv", "tsv", "xlsx") or delimiter:
        return open_delimited(text, layout, wanted, notes) if layout else None
    if layout and _is_table(layout, wants_more, is_named_lines=named == "lines"):
        notes.append(f"Read as a table, with its header on line {layout.start + 1}.")
        return open_delimited(text, layout, wanted, notes)
    if _JSON.match(head):
        notes.append("Read as plain lines. If it is JSON, end its name in .jsonl.")
    elif named is None:
        notes.append("Read as plain lines. If it is a table, end its name in .csv.")
    return _open_lines(text, notes)


def _is_table(layout: CsvLayout, wants_more: bool, is_named_lines: bool) -> bool:
    """Whether a file with no table suffix is a table. Excel saves tab-separated ones as .txt."""
    is_regular = layout.fits and layout.width > 1
    if layout.matches and wants_more:
        return is_regular or layout.start == 0
    if wants_more and is_regular and layout.delimiter == "\t" and layout.start == 0:
        return True  # Otherwise a misspelt column name would get the whole line.
    return is_regular and not layout.is_spaced and (layout.matches > 0 or not is_named_lines)


def _open_lines(text: TextFile, notes: list[str]) -> Table | None:
    def rows() -> Iterator[Row]:
        for number, line in enumerate(text.lines(), 1):
            if line.strip() not in ("", "\x1a"):
                yield Row(number, {"text": line.rstrip()})

    style = CsvStyle(has_bom=text.encoding != "utf-8")
    count = sum(1 for _ in rows())
    return Table(text.path, "lines", ["text"], count, rows, notes, style) if count else None
