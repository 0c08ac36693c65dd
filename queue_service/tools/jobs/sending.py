"""Send the rows that have no number as new batches.

The journal hears of each step before the next is taken: the key, then the file, then the batch. So
after a kill, a batch with a file is created again under its key, which finds it if it exists, and
one without a file can't exist.
"""

import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

import orjson

from queue_service.protocol.json_lines import as_line
from queue_service.protocol.limits import MAX_BATCH_LINES, MAX_FILE_BYTES
from queue_service.tools.jobs.items import Item, label_text
from queue_service.tools.jobs.journal import Batch, Journal
from queue_service.tools.jobs.remote import Remote


def send_next(
    journal: Journal, remote: Remote, items: Iterable[Item], folder: Path
) -> Batch | None:
    """As many unsent rows as one batch can hold. None if there are none."""
    with tempfile.TemporaryFile(dir=folder) as file:
        if (last := _fill(file, _unsent_lines(journal, items))) is None:
            return None
        file.flush()
        batch = journal.open_batch(last)
        batch.file_id = remote.upload(file, batch.key)
    journal.save(batch)
    create(journal, remote, batch)
    return batch


def create(journal: Journal, remote: Remote, batch: Batch) -> None:
    assert batch.file_id is not None
    try:
        batch.id = remote.create_batch(batch.file_id, batch.key)
    except KeyboardInterrupt:
        # The batch may exist by now, and the user needs its id to cancel it.
        batch.id = remote.create_batch_once(batch.file_id, batch.key)
        raise
    finally:
        journal.save(batch)


def _fill(file: IO[bytes], lines: Iterator[tuple[int, bytes]]) -> int | None:
    """The position of the last row that fits."""
    last, size = None, 0
    for count, (position, line) in enumerate(lines, 1):
        if (size := size + len(line)) > MAX_FILE_BYTES or count > MAX_BATCH_LINES:
            break
        file.write(line)
        last = position
    return last


def _unsent_lines(journal: Journal, items: Iterable[Item]) -> Iterator[tuple[int, bytes]]:
    placed = enumerate(items)
    for position, occurrence, is_repeat in journal.unsent():
        item = next(item for place, item in placed if place == position)
        # A batch needs ids that are unique. Results are matched to rows by line, not by these.
        custom_id = None if is_repeat else label_text(item.label)
        custom_id = custom_id or f"{item.fingerprint.hex()}-{occurrence}"
        line = b'{"custom_id":%b,%b' % (orjson.dumps(custom_id), item.request[1:])
        yield position, as_line(line)
