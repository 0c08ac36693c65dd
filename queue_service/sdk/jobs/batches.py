"""Send unsent rows as a new batch, and collect a batch's results.

Each step of sending is journalled before the next begins: the key, then the file, then the batch.
After a crash, a batch that has a file is created again with the same idempotency key, which returns
it if it exists. A batch without a file can't exist on the service.
"""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from itertools import takewhile
from pathlib import Path
from typing import IO, Any

import orjson

from queue_service.protocol.json_lines import as_line
from queue_service.protocol.limits import MAX_BATCH_LINES, MAX_FILE_BYTES
from queue_service.sdk.errors import BudgetSpentError, NotFoundError
from queue_service.sdk.jobs.client import JobClient
from queue_service.sdk.jobs.items import Item, custom_id_text
from queue_service.sdk.jobs.journal import Journal, JournalBatch
from queue_service.sdk.jobs.outcomes import reported_failure
from queue_service.sdk.jobs.progress import Progress

_GROUP_RESULTS = 5000
_GROUP_BYTES = 2 << 20

Results = Iterator[tuple[dict[str, Any], bytes]]


def send_next(
    journal: Journal, client: JobClient, items: Iterable[Item], folder: Path
) -> JournalBatch | None:
    """Send as many unsent rows as one batch can hold. Returns None if there are none."""
    with tempfile.TemporaryFile(dir=folder) as file:
        if (last := _fill(file, _unsent_lines(journal, items))) is None:
            return None
        file.flush()
        batch = journal.open_batch(last)
        batch.file_id = client.upload(file, batch.key)
    journal.save(batch)
    try:
        create(journal, client, batch)
    except BudgetSpentError:
        # Otherwise its rows would count as sent, and run later even if they have changed.
        drop(journal, client, batch)
        raise
    return batch


def create(journal: Journal, client: JobClient, batch: JournalBatch) -> None:
    """Create the batch from its uploaded file, and record its id."""
    assert batch.file_id is not None
    try:
        batch.id = client.create_batch(batch.file_id, batch.key)
    except KeyboardInterrupt:
        # The batch may exist by now, and the user needs its id to cancel it.
        batch.id = client.create_batch_once(batch.file_id, batch.key)
        raise
    finally:
        journal.save(batch)


def drop(journal: Journal, client: JobClient, batch: JournalBatch, *more_files: str | None) -> None:
    """Delete the batch's files from the service, and close it in the journal."""
    inputs = [batch.file_id] if batch.file_id else client.uploads(batch.key)
    for file_id in filter(None, [*inputs, *more_files]):
        client.delete_file(file_id)
    journal.close_batch(batch)


def _fill(file: IO[bytes], lines: Iterator[tuple[int, bytes]]) -> int | None:
    """Write lines up to a batch's limits, and return the position of the last one written."""
    last, size = None, 0
    for count, (position, line) in enumerate(lines, 1):
        if (size := size + len(line)) > MAX_FILE_BYTES or count > MAX_BATCH_LINES:
            break
        file.write(line)
        last = position
    return last


def _unsent_lines(journal: Journal, items: Iterable[Item]) -> Iterator[tuple[int, bytes]]:
    numbered = enumerate(items)
    for position, occurrence, is_repeat in journal.unsent():
        item = next(item for index, item in numbered if index == position)
        # A batch needs ids that are unique. Results are matched to rows by line, not by these.
        custom_id = None if is_repeat else custom_id_text(item.custom_id)
        custom_id = custom_id or f"{item.fingerprint.hex()}-{occurrence}"
        line = b'{"custom_id":%b,%b' % (orjson.dumps(custom_id), item.request[1:])
        yield position, as_line(line)


class ResultCollector:
    """Copies a batch's results into the journal, then deletes the batch's files."""

    def __init__(self, journal: Journal, client: JobClient, progress: Progress) -> None:
        self._journal = journal
        self._client = client
        self._progress = progress

    def collect(
        self, batch: JournalBatch, state: dict[str, Any], keeps_failure: Callable[[str], bool]
    ) -> None:
        """Collect a batch that has ended.

        `keeps_failure` says whether a failure with a given code is final. If it isn't, the row is
        marked unsent.
        """
        after = self._journal.stored_up_to(batch)
        if state["status"] == "failed" and not state["request_counts"]["total"]:
            results = _rejected_results(batch, state, after)
        else:
            results = self._client.results(state["id"], after)
        with suppress(NotFoundError):
            self._store(
                batch, self._progress.counting("Fetching", results, batch.count), keeps_failure
            )
        outputs = state.get("output_file_id"), state.get("error_file_id")
        drop(self._journal, self._client, batch, *outputs)

    def collect_lines(
        self, batch: JournalBatch, lines: set[int], keeps_failure: Callable[[str], bool]
    ) -> None:
        """Collect some lines of an open batch, and remove those that have ended from `lines`."""
        last = max(lines)
        results = self._client.results(str(batch.id), min(lines) - 1)
        with suppress(NotFoundError), closing(results):
            within = takewhile(lambda pair: pair[0]["line"] <= last, results)
            self._store(batch, _select_lines(within, lines), keeps_failure)

    def collect_so_far(self, batch: JournalBatch) -> None:
        """Collect the lines that have ended so far, and change nothing on the service."""
        results = self._client.results(str(batch.id), self._journal.stored_up_to(batch))
        counted = self._progress.counting("Fetching", results, batch.count)
        self._store(batch, counted, lambda code: "cancelled" not in code)

    def _store(
        self, batch: JournalBatch, results: Results, keeps_failure: Callable[[str], bool]
    ) -> None:
        group, size, dropped = [], 0, []
        for result, encoded in results:
            failure = reported_failure(result)
            if failure is None or keeps_failure(failure.code):
                group.append((result["line"], failure is not None, encoded))
                size += len(encoded)
            else:
                dropped.append(result["line"])
            if len(group) == _GROUP_RESULTS or size > _GROUP_BYTES:
                self._journal.store(batch, group)
                group, size = [], 0
        self._journal.store(batch, group)
        self._journal.mark_unsent(batch, dropped)


def _select_lines(results: Results, lines: set[int]) -> Results:
    for result, encoded in results:
        if result["line"] in lines:
            lines.remove(result["line"])
            yield result, encoded


def _rejected_results(batch: JournalBatch, state: dict[str, Any], after: int) -> Results:
    """Make a failed result for each line of a rejected batch, none of which has run.

    Lines that the batch's errors name get their own error.
    """
    errors = (state.get("errors") or {}).get("data") or [{}]
    named = {error.get("line"): error for error in errors}
    cause = errors[0].get("message") or "It gave no reason."
    others = {"code": "batch_failed", "message": f"The service refused the whole batch: {cause}"}
    for line in range(after + 1, batch.count + 1):
        result = {"line": line, "response": None, "error": named.get(line, others)}
        yield result, orjson.dumps(result)
