"""Number the lines of several files as one series, and find a number's file again."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


class Numbering:
    """Where each file starts in the series. With no files, a number is just a line."""

    def __init__(self) -> None:
        self._names: list[str] = []
        self._offsets: list[int] = []

    def add(self, name: str, offset: int) -> None:
        self._names.append(name)
        self._offsets.append(offset)

    def chain(
        self, files: Iterable[tuple[str, Iterable[tuple[int, T]]]]
    ) -> Iterator[tuple[int, T]]:
        """Yield the numbered lines of each named file, with numbers that go on rising."""
        number = 0
        for index, (name, lines) in enumerate(files):
            offset = number
            if index == len(self._names):
                self.add(name, offset)
            for line, content in lines:
                yield (number := offset + line), content

    def locate(self, number: int) -> tuple[str | None, int]:
        """The file of a number that has been given out, and its line in that file."""
        if not self._names:
            return None, number
        index = bisect_left(self._offsets, number) - 1
        return self._names[index], number - self._offsets[index]

    def place(self, unit: str, number: int) -> str:
        name, line = self.locate(number)
        return f"{unit} {line} of {name}" if name else f"{unit} {line}"
