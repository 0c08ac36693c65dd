"""Read the rows of a workbook's sheets with openpyxl, in constant memory.

Even when read-only, openpyxl loads all of a workbook's text, and keeps up to a kilobyte for each
row that it has read. So the text is kept on disk here, and openpyxl is given a sheet one page of
rows at a time.
"""

import io
import re
import struct
import tempfile
import warnings
import zipfile
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple
from xml.etree import ElementTree

from openpyxl.cell.read_only import EMPTY_CELL
from openpyxl.reader.excel import ExcelReader
from openpyxl.utils.cell import range_boundaries
from openpyxl.xml.constants import SHARED_STRINGS

from queue_service.base import wording
from queue_service.sdk.jobs.rows.table import NumberFormat, TableError
from queue_service.sdk.jobs.rows.text import open_bytes
from queue_service.sdk.jobs.rows.values import UNCALCULATED, BadCell
from queue_service.sdk.jobs.rows.xlsx_cells import format_of, value_of

_PAGE_BYTES = 1 << 18
_OFFSETS = struct.Struct("2Q")
_START = re.compile(rb"(<([\w.-]+:|)worksheet\b[^>]*>).*?(<\2sheetData\b[^>]*>)", re.DOTALL)
_ROW_NUMBER = re.compile(rb"""\s*<[^>]*\sr=["'](\d+)""")
_HIDDEN_ROW = re.compile(rb"""row\s[^<>]*\bhidden=["'](?:1|true)["'][^<>]*(?<!/)>""")
_FORMULA = re.compile(rb"<(?:[\w.-]+:)?f[\s/>]")
_MERGED = re.compile(rb"""mergeCell\s[^<>]*\bref=["']([A-Z]+\d+:[A-Z]+\d+)""")


class SheetRow(NamedTuple):
    """A row with at least one value."""

    number: int
    values: dict[int, Any]
    """The cells that have a value, by their column's index from 0."""
    formats: dict[int, NumberFormat]
    """The number format of each number and date."""


class Merge(NamedTuple):
    """Cells of one column that are shown as one, with the value of the first."""

    first: int
    last: int
    column: int


@dataclass
class Sheet:
    """A worksheet. The last two fields are known once all of its rows have been read."""

    name: str
    is_visible: bool
    part: str
    hidden_rows: int = 0
    merges: list[Merge] = field(default_factory=list)


class _SharedStrings:
    """The workbook's list of texts, which cells refer to by index, in two temporary files."""

    def __init__(self, files: ExitStack) -> None:
        self._texts = files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._offsets = files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115

    def load(self, source: IO[bytes]) -> None:
        events = ElementTree.iterparse(source, ("start", "end"))
        (_, root), end = next(events), 0
        namespace = root.tag.removesuffix("sst")
        item, text, run = (namespace + name for name in ("si", "t", "r"))
        for event, node in events:
            if event == "end" and node.tag == item:
                runs = (each.findtext(text, "") for each in [node, *node.findall(run)])
                start, end = end, end + self._texts.write("".join(runs).encode())
                self._offsets.write(_OFFSETS.pack(start, end))
                root.clear()

    def __getitem__(self, index: int) -> str:
        self._offsets.seek(index * _OFFSETS.size)
        start, end = _OFFSETS.unpack(self._offsets.read(_OFFSETS.size))
        self._texts.seek(start)
        return self._texts.read(end - start).decode()


class _PagedArchive(zipfile.ZipFile):
    """A workbook's archive, in which each sheet appears to hold only its current page.

    The whole sheet is opened by its `ZipInfo`.
    """

    pages: dict[str, bytes]

    def open(self, name: Any, *args: Any, **options: Any) -> IO[bytes]:
        if name in self.pages:
            return io.BytesIO(self.pages[name])
        return super().open(name, *args, **options)


class _Reader(ExcelReader):
    """Loads a workbook's structure and styles, and none of its text or rows."""

    def __init__(self, archive: _PagedArchive, strings: Any, has_values: bool) -> None:
        assert archive.fp is not None
        super().__init__(archive.fp, read_only=True, data_only=has_values, keep_links=False)
        self.archive, self.shared_strings = archive, strings
        self._pages = archive.pages
        self.sheets: list[Sheet] = []
        self.read()

    def cells(self, sheet: Sheet, first: int | None) -> Iterator[tuple[Any, ...]]:
        return iter(self.wb[sheet.name].iter_rows(min_row=first))

    def read_strings(self) -> None:
        pass

    def read_properties(self) -> None:
        pass

    def read_custom(self) -> None:
        pass

    def read_chartsheet(self, sheet: Any, rel: Any) -> None:
        self.wb.create_chartsheet(sheet.name)

    def read_worksheets(self) -> None:
        for sheet, link in self.parser.find_sheets():
            if link.Type.endswith("/worksheet"):
                self.sheets.append(Sheet(sheet.name, sheet.state in (None, "visible"), link.target))
                self._pages[link.target] = b"<worksheet/>"
        super().read_worksheets()


class Book:
    """An open workbook."""

    def __init__(self, path: Path, file: IO[bytes], files: ExitStack) -> None:
        self._path = path
        self._archive = files.enter_context(_PagedArchive(file))
        self._archive.pages = {}
        strings = _SharedStrings(files)
        self._values = _Reader(self._archive, strings, has_values=True)
        self._formulas = _Reader(self._archive, strings, has_values=False)
        self.sheets = self._values.sheets
        for part in self._values.package.Override:
            if part.ContentType == SHARED_STRINGS:
                with self._archive.open(part.PartName.lstrip("/")) as source:
                    strings.load(source)

    def rows(self, sheet: Sheet) -> Generator[SheetRow]:
        last = 0
        with _as_table_error(self._path):
            for page, first in self._pages(sheet):
                self._archive.pages[sheet.part] = page
                with warnings.catch_warnings(action="ignore"):
                    rows, last = self._rows_of_page(sheet, page, first, last)
                yield from (row for row in rows if row.values)

    def _rows_of_page(
        self, sheet: Sheet, page: bytes, first: int | None, before: int
    ) -> tuple[list[SheetRow], int]:
        """Read the rows, and the last one's number. `before` is that of the page before."""
        start, last, rows = first or before + 1, before, []
        blanks: list[tuple[SheetRow, int]] = []
        for last, cells in enumerate(self._values.cells(sheet, first), start):
            if cells:
                rows.append(row := SheetRow(last, {}, {}))
            for index, cell in enumerate(cells):
                if cell.value is not None and cell.value != "":
                    row.values[index] = value = value_of(cell, self._values.wb.epoch)
                    if not isinstance(value, str | bool):
                        row.formats[index] = format_of(cell)
                elif cell is not EMPTY_CELL and cell.data_type == "n":
                    blanks.append((row, index))
        # A formula that was never calculated looks like an empty cell.
        if blanks and _FORMULA.search(page):
            written = list(self._formulas.cells(sheet, first))
            for row, index in blanks:
                if written[row.number - start][index].data_type == "f":
                    row.values[index] = BadCell(UNCALCULATED)
        return rows, last

    def _pages(self, sheet: Sheet) -> Iterator[tuple[bytes, int | None]]:
        """Yield sheets that each hold the next rows, with the first row's number if it has one."""
        sheet.hidden_rows, sheet.merges = 0, []
        with self._archive.open(self._archive.getinfo(sheet.part)) as source:
            data = b""
            while not (start := _START.search(data)):
                data += _read_more(source)
            root, prefix, opening = start.groups()
            if opening.endswith(b"/>"):
                return
            closing, data, is_last = b"</%bsheetData>" % prefix, data[start.end() :], False
            while not is_last:
                if not (is_last := (end := data.find(closing)) >= 0):
                    end = max(data.rfind(b"<%brow" % prefix), 0)
                rows, data = data[:end], data[end:]
                sheet.hidden_rows += len(_HIDDEN_ROW.findall(rows)) if b"hidden=" in rows else 0
                first = _ROW_NUMBER.match(rows)
                page = b"%b%b%b%b</%bworksheet>" % (root, opening, rows, closing, prefix)
                yield page, int(first[1]) if first else None
                data += b"" if is_last else _read_more(source)
            while True:
                tags, _, data = data.rpartition(b">")
                sheet.merges += _merges_in(tags)
                if not (more := source.read(_PAGE_BYTES)):
                    return
                data += more


def _read_more(source: IO[bytes]) -> bytes:
    if not (data := source.read(_PAGE_BYTES)):
        raise ValueError("A sheet stops before its end.")
    return data


def _merges_in(tags: bytes) -> Iterator[Merge]:
    for reference in _MERGED.findall(tags):
        column, first, _, last = (each or 0 for each in range_boundaries(reference.decode()))
        if last > first:
            yield Merge(first, last, column - 1)


@contextmanager
def open_book(path: Path) -> Iterator[Book]:
    with ExitStack() as files:
        file = files.enter_context(open_bytes(path))
        with _as_table_error(path), warnings.catch_warnings(action="ignore"):
            book = Book(path, file, files)
        yield book


@contextmanager
def _as_table_error(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # openpyxl raises whatever a damaged file happens to cause.
        cause = wording.one_line(str(error.__cause__ or error).encode(errors="replace"), 200)
        raise TableError(
            f"{path} can't be read as a workbook. Save it again as .xlsx. ({cause})"
        ) from None
