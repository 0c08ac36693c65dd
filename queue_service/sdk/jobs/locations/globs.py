"""Choose a folder's files by a glob, or as the data of a whole folder."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from queue_service.sdk.jobs.rows.table import format_from_suffix

_MAGIC = re.compile(r"[*?[]")
_DIGITS = re.compile(r"([0-9]+)")
_OWN_FILES = re.compile(r"\.(journal(-wal|-shm)?|old\d*)$")


@dataclass(frozen=True)
class Glob:
    """A folder and a pattern within it. With no pattern, it stands for all of its tables."""

    folder: str
    pattern: tuple[str, ...] = ()

    @classmethod
    def parse(cls, text: str) -> "Glob | None":
        steps = text.split("/")
        first = next((index for index, step in enumerate(steps) if _MAGIC.search(step)), None)
        if first is None:
            return None
        folder = "/".join(steps[:first]) or ("/" if first else ".")
        return cls(folder, tuple(filter(None, steps[first:])))

    @property
    def depth(self) -> int | None:
        return None if not self.pattern or "**" in self.pattern else len(self.pattern)

    def matches(self, name: str) -> bool:
        """Whether it chooses the file with this path within the folder."""
        if _OWN_FILES.search(name):
            return False
        if self.pattern:
            return _matches(self.pattern, name.split("/"))
        is_table = format_from_suffix(Path(name)) not in (None, "lines")
        return is_table and _matches(("**",), name.split("/"))


def _matches(pattern: tuple[str, ...], steps: list[str]) -> bool:
    if not pattern or not steps:
        return not pattern and not steps
    if pattern[0] == "**":
        if pattern[1:] and _matches(pattern[1:], steps):
            return True
        return not _is_hidden(steps[0]) and (
            _matches(pattern, steps[1:]) or len(pattern) == len(steps) == 1
        )
    is_allowed = not _is_hidden(steps[0]) or pattern[0][0] == steps[0][0]
    return is_allowed and fnmatchcase(steps[0], pattern[0]) and _matches(pattern[1:], steps[1:])


def _is_hidden(step: str) -> bool:
    """As Spark has it: `_SUCCESS` and `.part.crc` are hidden, and the partition `_id=1` isn't."""
    return step.startswith(".") or (step.startswith("_") and "=" not in step)


def natural_order(name: str) -> list[str | int]:
    """A sort key that puts part-2 before part-10."""
    return [int(piece) if index % 2 else piece for index, piece in enumerate(_DIGITS.split(name))]
