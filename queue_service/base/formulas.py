"""Keep a CSV cell from running as a formula in a spreadsheet."""

import re

_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r]")
_HARMLESS = re.compile(r"\s*([+-]?[$€£¥]?[.,]?[0-9][0-9.,]*([eE][+-]?[0-9]+)?( ?[%$€£¥])?|-+)\s*")
"""Numbers, amounts, and a dash that means no value."""


def escape_formula(cell: str) -> str:
    """Prefix an apostrophe if a spreadsheet would run the cell as a formula."""
    return f"'{cell}" if _FORMULA.match(cell) and not _HARMLESS.fullmatch(cell) else cell


def unescape_formula(cell: str) -> str:
    return cell[1:] if cell[:1] == "'" and escape_formula(cell[1:]) == cell else cell
