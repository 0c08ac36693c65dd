"""Get a result for every row: resume the last run's batches, send the other rows, and wait."""

import math
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from queue_service.protocol.status import SIMULATED, Status
from queue_service.sdk.errors import BudgetSpentError, InvalidRequestError, NotFoundError
from queue_service.sdk.jobs import batches, limits, wait_reasons
from queue_service.sdk.jobs.batches import ResultCollector
from queue_service.sdk.jobs.client import JobClient
from queue_service.sdk.jobs.errors import JobError
from queue_service.sdk.jobs.items import Spool
from queue_service.sdk.jobs.journal import Journal, JournalBatch, RowCounts
from queue_service.sdk.jobs.progress import Progress

MAX_SINGLE_CANCELS = 1000
"""With more lines than this to cancel, the whole batch is cancelled and the rest sent again."""
MAX_ROUNDS = 4
"""How often rows are sent to a service that keeps losing their batch."""

_ENDED = ("completed", "failed", "expired", "cancelled")
_LONGEST_PAUSE = 1.0


@dataclass(slots=True)
class _OpenBatch:
    """A batch that this run is waiting for."""

    batch: JournalBatch
    id: str
    is_inherited: bool = False
    """Whether an earlier run sent it."""
    is_abandoned: bool = False
    """It ended before this run, or was cancelled after an edit. Only its successes are kept."""
    unwanted: list[int] = field(default_factory=list)
    awaited: set[int] | None = None
    """With --limit, the only lines to wait for. The others keep running, for a later run."""
    state: dict[str, Any] = field(default_factory=dict)

    @property
    def left(self) -> int:
        """How many of the lines that this run waits for have not ended."""
        if self.awaited is not None:
            return len(self.awaited)
        counts = self.state.get("request_counts") or {}
        return int(self.batch.count - counts.get("completed", 0) - counts.get("failed", 0))

    def keeps_failure(self, code: str) -> bool:
        """Whether a failure is final. Those of an earlier run are retried, unless cancelled."""
        return not self.is_abandoned and (not self.is_inherited or "cancelled" in code)


@dataclass
class BatchDispatcher:
    """Sends a job's unsent rows as batches, and polls them until they end."""

    journal: Journal
    client: JobClient
    spool: Spool
    progress: Progress
    folder: Path
    total: int
    invalid: int
    """How many rows failed validation, and so are never sent."""
    is_own_stack: bool
    is_limited: bool
    """Whether the job may have other rows than this run's, which an open batch may be running."""
    mixes_revisions: bool
    follows_models: bool
    models: list[str | None] = field(default_factory=list)
    """The service's models, including None if it has a default."""
    collected: list[dict[str, Any]] = field(default_factory=list)
    """The last state of each batch that this run has collected."""
    _is_sampling: bool = False
    _real_models: set[str | None] = field(default_factory=set)

    def run(self) -> None:
        self._read_models()
        waiting = [found for batch in self.journal.batches() if (found := self._resume(batch))]
        self._wait([each for each in waiting if each.is_abandoned])
        self._send_and_wait([each for each in waiting if not each.is_abandoned])
        if self._discard_simulated() or (not self.mixes_revisions and self._discard_outdated()):
            self._send_and_wait([])

    def collect_ended(self) -> None:
        """Collect the batches of earlier runs that are over, and leave the others as they are."""
        self._read_models()
        for batch in self.journal.batches():
            state = self.client.batch(batch.id) if batch.id else None
            if state and _is_over(state):
                self._wait([_OpenBatch(batch, state["id"], is_abandoned=True)])
            elif not state and (batch.id or not batch.file_id):
                self._resume(batch)

    def run_sample(self, count: int) -> tuple[list[dict[str, Any]], int]:
        """Run some unsent rows. Returns their batches' states, and the bytes that were sent."""
        before, self._is_sampling = len(self.collected), True
        with self.journal.only_sample(count) as size:
            self._send_and_wait([])
        self._is_sampling = False
        return self.collected[before:], size

    def _read_models(self) -> None:
        fingerprints = self.client.models()
        self.models = list(fingerprints)
        self.journal.set_models(self.models)
        self._real_models = {m for m, its in fingerprints.items() if its not in (None, SIMULATED)}
        self._discard_simulated()
        if self.follows_models and self.journal.follow_models(fingerprints):
            self.progress.say("The model has other weights now, so every row runs again.")

    def _discard_simulated(self) -> bool:
        """Discard the answers of a rehearsal, once their model is a real one."""
        simulated = [
            weights
            for weights in self.journal.weights()
            if weights.revision == SIMULATED and weights.asked_model in self._real_models
        ]
        for weights in simulated:
            self.progress.say(f"Redoing {weights.rows:,} rows, whose answers were simulated.")
            self.journal.discard_answers(weights)
        return bool(simulated)

    def _send_and_wait(self, waiting: list[_OpenBatch]) -> None:
        for _ in range(MAX_ROUNDS):
            if not (waiting := waiting + self._send()):
                break
            self._wait(waiting)
            waiting = []

    def _discard_outdated(self) -> bool:
        """Discard answers whose weights differ from those of the model's latest answer."""
        has_discarded = False
        for latest, *earlier in self.journal.mixed_weights():
            for weights in (each for each in earlier if each.is_known):
                self.progress.say(
                    f"Redoing {weights.rows:,} of {self.total:,} rows: {weights} answered them, "
                    f"and the latest answer is from {latest}."
                )
                self.journal.discard_answers(weights)
                has_discarded = True
        return has_discarded

    @property
    def _collector(self) -> ResultCollector:
        return ResultCollector(self.journal, self.client, self.progress)

    def _resume(self, batch: JournalBatch) -> _OpenBatch | None:
        if batch.file_id and not batch.id:
            try:
                batches.create(self.journal, self.client, batch)
            except (NotFoundError, InvalidRequestError, BudgetSpentError):
                batch.id = None  # It doesn't exist, and can't be created from that file now.
        if not batch.id or not (state := self.client.batch(batch.id)):
            if batch.id:
                self.progress.say(
                    f"The service doesn't know {batch.id}, so its rows are sent again. If it is "
                    "under another --url or key, stop it with those: "
                    f"queue-service batches cancel {batch.id}"
                )
            batches.drop(self.journal, self.client, batch)
            return None
        if _is_over(state):
            return _OpenBatch(batch, batch.id, is_abandoned=True)
        unwanted = self.journal.unwanted(batch, MAX_SINGLE_CANCELS + 1)
        if unwanted and self.is_limited:
            self.progress.say(f"Resuming {batch.id}.")
            return _OpenBatch(
                batch, batch.id, is_inherited=True, awaited=self.journal.awaited(batch)
            )
        if len(unwanted) > min(MAX_SINGLE_CANCELS, batch.count - 1):
            self.progress.say(f"Cancelling {batch.id}, whose rows have changed. Answers are kept.")
            self.client.cancel_batch(batch.id)
            return _OpenBatch(batch, batch.id, is_abandoned=True)
        self.progress.say(f"Resuming {batch.id}.")
        return _OpenBatch(batch, batch.id, is_inherited=True, unwanted=unwanted)

    def _send(self) -> list[_OpenBatch]:
        sent: list[_OpenBatch] = []
        while True:
            items = self.progress.counting("Sending", self.spool, self.total)
            if not (batch := batches.send_next(self.journal, self.client, items, self.folder)):
                return sent
            what = f"a sample of {batch.count:,}" if self._is_sampling else f"{batch.count:,}"
            self.progress.say(f"Sent {what} of {self.total:,} rows as {batch.id}.")
            sent.append(_OpenBatch(batch, str(batch.id)))
            if note := limits.rate_note(self.client.tenant(), batch.count):
                self.progress.say(note)

    def _wait(self, waiting: list[_OpenBatch]) -> None:
        if not waiting:
            return
        before = self.journal.counts()
        pause, seen, changed_at = 0.02, None, time.monotonic()
        running = list(waiting)
        while running := [each for each in running if self._poll(each)]:
            ended = self._show_progress(waiting, before)
            if (now := (ended, [each.state["status"] for each in running])) != seen:
                seen, changed_at = now, time.monotonic()
                self.progress.report_wait("")
            elif time.monotonic() >= changed_at + wait_reasons.REPORT_SECONDS:
                changed_at = time.monotonic()
                self.progress.report_wait(self._wait_reason(running[0]))
            time.sleep(pause := min(pause * 1.2, _LONGEST_PAUSE))

    def _poll(self, each: _OpenBatch) -> bool:
        """Return whether the batch is still open, and collect it if it has ended."""
        if (state := self.client.batch(each.id)) is None:
            self.progress.say(f"The service no longer knows {each.id}.")
            batches.drop(self.journal, self.client, each.batch)
            return False
        each.state = state
        if state["status"] in _ENDED:
            self._collector.collect(each.batch, state, each.keeps_failure)
            self.collected.append(state)
        elif each.awaited is not None:
            if each.awaited and state["status"] == "in_progress":
                self._collector.collect_lines(each.batch, each.awaited, each.keeps_failure)
            return bool(each.awaited)
        elif state["status"] == "in_progress":
            self._cancel_unwanted(each)
        return state["status"] not in _ENDED

    def _cancel_unwanted(self, each: _OpenBatch) -> None:
        while each.unwanted:
            status = self.client.cancel_line(each.id, line := each.unwanted.pop())
            if status == "pending":
                each.unwanted.insert(0, line)
                return
            if status != "succeeded":
                self.journal.mark_unsent(each.batch, [line])

    def _show_progress(self, waiting: list[_OpenBatch], before: RowCounts) -> int:
        counts = [each.state.get("request_counts") or {} for each in waiting]
        reports = [report for each in waiting if (report := each.state.get("progress"))]
        failed = sum(count.get("failed", 0) for count in counts)
        ended = failed + sum(count.get("completed", 0) for count in counts)
        etas = [report["eta_seconds"] for report in reports if report["eta_seconds"] is not None]
        rate = sum(report["tokens_per_second"] or 0 for report in reports)
        eta = max(etas, default=None)
        if self._is_sampling:
            total = sum(each.batch.count for each in waiting)
            self.progress.running("Sampling", ended, total, failed, rate, eta)
            return ended
        left = before.left
        if not any(each.is_abandoned for each in waiting):
            # The service counts requests, and each stands for its share of the duplicates.
            rows_each = before.left / max(before.left - before.duplicates, 1)
            left = min(left, math.ceil(rows_each * sum(each.left for each in waiting)))
        failed += before.failed + self.invalid
        self.progress.running("Running", self.total - left, self.total, failed, rate, eta)
        return ended

    def _wait_reason(self, each: _OpenBatch) -> str:
        if (status := each.state["status"]) != "in_progress":
            advice = " If that lasts, check that `queue-service workers` is running."
            return f"{each.id} is {status}.{'' if self.is_own_stack else advice}"
        queued = self.client.get("/v1/requests", batch=each.id, status="queued", limit=1)["data"]
        if not queued:
            return ""
        waiting = Status.model_validate(queued[0])
        why = wait_reasons.diagnose(waiting, lambda: self.client.get("/v1/fleet"))
        if self.is_own_stack and why.cannot_start:
            raise JobError(f"The model can't start, so {each.id} stays queued: {why.reason}")
        if not why.reason and each.state["request_counts"]["completed"]:
            return ""  # The answers are just long.
        return f"{each.id} is waiting for {waiting.model}. {why.reason}".strip()


def _is_over(state: dict[str, Any]) -> bool:
    """Whether a batch will start no more lines."""
    counts = state["request_counts"]
    is_done = 0 < counts["total"] == counts["completed"] + counts["failed"]
    return is_done or state["status"] in (*_ENDED, "cancelling")
