"""Hold a job whose output is a workbook to Excel's limits."""

from typing import Any

from queue_service.base import wording
from queue_service.sdk.jobs.errors import JobError
from queue_service.sdk.jobs.outputs import Output
from queue_service.sdk.jobs.rows.values import as_text

MAX_ROWS = 1_048_575
"""Not counting the header."""
MAX_COLUMNS = 16_384
MAX_CELL = 32_767
"""In UTF-16 units, of which an emoji takes two."""

_ADVICE = "Write CSV, JSON lines or Parquet instead."


class SheetLimits:
    """Refuses input that a sheet can't hold, and marks the answers that have to be cut."""

    def __init__(self, output: Output, rows: int) -> None:
        self._output = output
        self._cut, self._first_cut = 0, ""
        self._check(rows, MAX_ROWS, "rows below its header")

    def check_width(self, columns: int) -> None:
        self._check(columns, MAX_COLUMNS, "columns")

    def check_cells(self, cells: dict[str, Any], place: str) -> None:
        if excess := _first_excess(cells):
            raise JobError(f"Can't write {place} to {self._output}: {excess} {_ADVICE}")

    def marks(self, added: dict[str, Any], place: str) -> dict[str, str]:
        """The status and error of a row that has succeeded, if a cell won't hold its answer."""
        if added.get("error") or not (excess := _first_excess(added)):
            return {}
        self._cut, self._first_cut = self._cut + 1, self._first_cut or place
        return {"status": "truncated", "error": f"cell_too_long: {excess} ({place})"}

    def notes(self) -> list[str]:
        if not self._cut:
            return []
        return [
            f"Answers cut to Excel's limit of {MAX_CELL:,} characters: {self._cut:,}, the first in "
            f"{self._first_cut}. To get them whole at no cost, copy {self._output.journal} to "
            "whole.jsonl.journal, and run this again with -o whole.jsonl."
        ]

    def _check(self, count: int, limit: int, what: str) -> None:
        if count > limit:
            raise JobError(
                f"{self._output} would have {count:,} {what}, and Excel's limit is {limit:,}. "
                f"{_ADVICE}"
            )


def _first_excess(cells: dict[str, Any]) -> str | None:
    for column, cell in cells.items():
        text = as_text(cell) if isinstance(cell, str | bytes | list | dict) else ""
        if len(text) > MAX_CELL // 2 and (length := _utf16_length(text)) > MAX_CELL:
            return (
                f"The column {wording.quoted(column)} has {length:,} characters, and Excel's "
                f"limit for a cell is {MAX_CELL:,}."
            )
    return None


def _utf16_length(text: str) -> int:
    return len(text.encode("utf-16-le", "surrogatepass")) // 2
