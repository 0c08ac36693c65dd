"""Move the results of a batch that has ended into the journal, and clear it off the service."""

from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from itertools import takewhile
from typing import Any

import orjson

from queue_service.sdk.errors import NotFoundError
from queue_service.tools.jobs.journal import Batch, Journal
from queue_service.tools.jobs.outcomes import fault_of
from queue_service.tools.jobs.progress import Progress
from queue_service.tools.jobs.remote import Remote

_GROUP_RESULTS = 5000
_GROUP_BYTES = 2 << 20

Results = Iterator[tuple[dict[str, Any], bytes]]


class Collector:
    def __init__(self, journal: Journal, remote: Remote, progress: Progress) -> None:
        self._journal = journal
        self._remote = remote
        self._progress = progress

    def collect(self, batch: Batch, state: dict[str, Any], keeps: Callable[[str], bool]) -> None:
        """`keeps` says by its code whether a failure stands. Otherwise its row is unsent again."""
        after = self._journal.stored_up_to(batch)
        if state["status"] == "failed" and not state["request_counts"]["total"]:
            results = _refusals(batch, state, after)
        else:
            results = self._remote.results(state["id"], after)
        with suppress(NotFoundError):
            self._store(batch, self._progress.counting("Fetching", results, batch.count), keeps)
        self.drop(batch, state.get("output_file_id"), state.get("error_file_id"))

    def collect_lines(self, batch: Batch, lines: set[int], keeps: Callable[[str], bool]) -> None:
        """Of a batch that is still open. The lines that have ended are taken out of `lines`."""
        last = max(lines)
        results = self._remote.results(str(batch.id), min(lines) - 1)
        with suppress(NotFoundError), closing(results):
            within = takewhile(lambda pair: pair[0]["line"] <= last, results)
            self._store(batch, _taking(within, lines), keeps)

    def drop(self, batch: Batch, *more_files: str | None) -> None:
        inputs = [batch.file_id] if batch.file_id else self._remote.uploads(batch.key)
        for file_id in filter(None, [*inputs, *more_files]):
            self._remote.delete_file(file_id)
        self._journal.close_batch(batch)

    def _store(self, batch: Batch, results: Results, keeps: Callable[[str], bool]) -> None:
        group, size, dropped = [], 0, []
        for result, encoded in results:
            fault = fault_of(result)
            if fault is None or keeps(fault.code):
                group.append((result["line"], fault is not None, encoded))
                size += len(encoded)
            else:
                dropped.append(result["line"])
            if len(group) == _GROUP_RESULTS or size > _GROUP_BYTES:
                self._journal.store(batch, group)
                group, size = [], 0
        self._journal.store(batch, group)
        self._journal.disown(batch, dropped)


def _taking(results: Results, lines: set[int]) -> Results:
    for result, encoded in results:
        if result["line"] in lines:
            lines.remove(result["line"])
            yield result, encoded


def _refusals(batch: Batch, state: dict[str, Any], after: int) -> Results:
    """A batch that was refused has run no line. Those that it names get their own error."""
    errors = (state.get("errors") or {}).get("data") or [{}]
    named = {error.get("line"): error for error in errors}
    cause = errors[0].get("message") or "It gave no reason."
    others = {"code": "batch_failed", "message": f"The service refused the whole batch: {cause}"}
    for line in range(after + 1, batch.count + 1):
        result = {"line": line, "response": None, "error": named.get(line, others)}
        yield result, orjson.dumps(result)
