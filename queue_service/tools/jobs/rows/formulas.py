"""Keeping a spreadsheet from running a cell of CSV as a formula."""

import re

_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r]")
_HARMLESS = re.compile(r"\s*([+-]?[$€£¥]?[.,]?[0-9][0-9.,]*([eE][+-]?[0-9]+)?( ?[%$€£¥])?|-+)\s*")
"""Numbers, amounts, and the dash that stands for no value."""


def escaped(cell: str) -> str:
    """An apostrophe makes it text. A cell that has one already gets no second."""
    return f"'{cell}" if _FORMULA.match(cell) and not _HARMLESS.fullmatch(cell) else cell


def unescaped(cell: str) -> str:
    return cell[1:] if cell[:1] == "'" and escaped(cell[1:]) == cell else cell
