"""A job's rows as they were first read, so that an edit during the run can't mix them up."""

import itertools
import pickle
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from queue_service.tools.jobs.items import Item

_GROUP_ITEMS = 500
_GROUP_BYTES = 1 << 20


class Spool:
    """A file with no name, which a kill can't leave behind. One reader at a time."""

    def __init__(self, folder: Path) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._groups = 0

    def keep(self, items: Iterable[Item]) -> Iterator[Item]:
        group, size = [], 0
        for item in items:
            group.append(item)
            size += len(item.request) + len(item.values)
            if len(group) == _GROUP_ITEMS or size > _GROUP_BYTES:
                self._write(group)
                group, size = [], 0
            yield item
        self._write(group)

    def __iter__(self) -> Iterator[Item]:
        self._file.seek(0)
        groups = (pickle.load(self._file) for _ in range(self._groups))
        return map(Item._make, itertools.chain.from_iterable(groups))

    def close(self) -> None:
        self._file.close()

    def _write(self, group: list[Item]) -> None:
        pickle.dump(list(map(tuple, group)), self._file)
        self._groups += 1
