"""Get a result for every row: take up the last run's batches, send the rest, and wait."""

import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from queue_service.protocol.status import Status
from queue_service.sdk.errors import InvalidRequestError, NotFoundError
from queue_service.tools.jobs import sending, wait_reasons
from queue_service.tools.jobs.collecting import Collector
from queue_service.tools.jobs.errors import JobError
from queue_service.tools.jobs.journal import Batch, Journal
from queue_service.tools.jobs.progress import Progress
from queue_service.tools.jobs.remote import Remote
from queue_service.tools.jobs.spool import Spool

MAX_SINGLE_CANCELS = 1000
"""With more lines than this to stop, the batch is cancelled and what is still wanted sent again."""
MAX_ROUNDS = 4
"""A service that loses every batch is not sent the job for ever."""

_ENDED = ("completed", "failed", "expired", "cancelled")
_LONGEST_PAUSE = 1.0


@dataclass(slots=True)
class _Open:
    batch: Batch
    id: str
    is_inherited: bool = False
    is_given_up: bool = False
    """It had ended before this run, or is cancelled for an edit. Only its answers are kept."""
    unwanted: list[int] = field(default_factory=list)
    awaited: set[int] | None = None
    """With --limit, the only lines to wait for. The others go on, for a later run."""
    state: dict[str, Any] = field(default_factory=dict)

    @property
    def left(self) -> int:
        """How many of the lines that this run waits for have not ended."""
        if self.awaited is not None:
            return len(self.awaited)
        counts = self.state.get("request_counts") or {}
        return int(self.batch.count - counts.get("completed", 0) - counts.get("failed", 0))

    def keeps(self, code: str) -> bool:
        """What failed in an earlier run's batch is tried again, unless somebody has stopped it."""
        return not self.is_given_up and (not self.is_inherited or "cancelled" in code)


@dataclass
class Dispatch:
    journal: Journal
    remote: Remote
    spool: Spool
    progress: Progress
    folder: Path
    total: int
    faulty: int
    is_own_stack: bool
    is_limited: bool
    """Whether --limit has left rows unread, which an open batch may be running."""
    mixes_revisions: bool
    _models: list[str | None] = field(default_factory=list)

    def run(self) -> list[str | None]:
        """Returns the models that the service has, and None if it has a default one."""
        names = self.remote.models()
        self._models = [*names, None] if names else []
        waiting = [found for batch in self.journal.batches() if (found := self._take_up(batch))]
        self._wait([each for each in waiting if each.is_given_up])
        self._finish([each for each in waiting if not each.is_given_up])
        if not self.mixes_revisions and self._forget_outdated():
            self._finish([])
        return self._models

    def _finish(self, waiting: list[_Open]) -> None:
        for _ in range(MAX_ROUNDS):
            if not (waiting := waiting + self._send()):
                break
            self._wait(waiting)
            waiting = []

    def _forget_outdated(self) -> bool:
        """Drop the answers of other weights than those of the model's latest answer."""
        has_forgotten = False
        for latest, *earlier in self.journal.mixed_weights():
            for weights in (each for each in earlier if each.is_known):
                self.progress.say(
                    f"Redoing {weights.rows:,} of {self.total:,} rows: {weights} answered them, "
                    f"and the latest answer is from {latest}."
                )
                self.journal.forget_answers(weights)
                has_forgotten = True
        return has_forgotten

    @property
    def _collector(self) -> Collector:
        return Collector(self.journal, self.remote, self.progress)

    def _take_up(self, batch: Batch) -> _Open | None:
        if batch.file_id and not batch.id:
            try:
                sending.create(self.journal, self.remote, batch)
            except (NotFoundError, InvalidRequestError):
                batch.id = None  # Its file has gone, or this is another service.
        if not batch.id or not (state := self.remote.batch(batch.id)):
            if batch.id:
                self.progress.say(
                    f"The service doesn't know {batch.id}, so its rows are sent again. If it is "
                    "under another --url or key, stop it with those: "
                    f"queue-service batches cancel {batch.id}"
                )
            self._collector.drop(batch)
            return None
        counts = state["request_counts"]
        is_through = 0 < counts["total"] == counts["completed"] + counts["failed"]
        if is_through or state["status"] in (*_ENDED, "cancelling"):
            return _Open(batch, batch.id, is_given_up=True)
        unwanted = self.journal.unwanted(batch, MAX_SINGLE_CANCELS + 1)
        if unwanted and self.is_limited:
            self.progress.say(f"Going on with {batch.id}.")
            return _Open(batch, batch.id, is_inherited=True, awaited=self.journal.awaited(batch))
        if len(unwanted) > min(MAX_SINGLE_CANCELS, batch.count - 1):
            self.progress.say(f"Cancelling {batch.id}, whose rows have changed. Its answers stay.")
            self.remote.cancel_batch(batch.id)
            return _Open(batch, batch.id, is_given_up=True)
        self.progress.say(f"Going on with {batch.id}.")
        return _Open(batch, batch.id, is_inherited=True, unwanted=unwanted)

    def _send(self) -> list[_Open]:
        self.journal.serve(self._models)
        sent: list[_Open] = []
        while True:
            items = self.progress.counting("Sending", self.spool, self.total)
            if not (batch := sending.send_next(self.journal, self.remote, items, self.folder)):
                return sent
            self.progress.say(f"Sent {batch.count:,} of {self.total:,} rows as {batch.id}.")
            sent.append(_Open(batch, str(batch.id)))

    def _wait(self, waiting: list[_Open]) -> None:
        if not waiting:
            return
        left, failed = self.journal.counts()
        pause, seen, moved_at = 0.02, None, time.monotonic()
        running = list(waiting)
        while running := [each for each in running if self._look(each)]:
            ended = self._show(waiting, left, failed)
            if (now := (ended, [each.state["status"] for each in running])) != seen:
                seen, moved_at = now, time.monotonic()
                self.progress.held_up("")
            elif time.monotonic() >= moved_at + wait_reasons.REPORT_SECONDS:
                moved_at = time.monotonic()
                self.progress.held_up(self._holdup(running[0]))
            time.sleep(pause := min(pause * 1.2, _LONGEST_PAUSE))

    def _look(self, each: _Open) -> bool:
        """Whether the batch is still open. One that has ended is collected."""
        if (state := self.remote.batch(each.id)) is None:
            self.progress.say(f"The service no longer knows {each.id}.")
            self._collector.drop(each.batch)
            return False
        each.state = state
        if _lacks_default_model(state) and not each.is_given_up:
            self._models = [model for model in self._models if model is not None]
            self._collector.drop(each.batch)
        elif state["status"] in _ENDED:
            self._collector.collect(each.batch, state, each.keeps)
        elif each.awaited is not None:
            if each.awaited and state["status"] == "in_progress":
                self._collector.collect_lines(each.batch, each.awaited, each.keeps)
            return bool(each.awaited)
        elif state["status"] == "in_progress":
            self._cancel_unwanted(each)
        return state["status"] not in _ENDED

    def _cancel_unwanted(self, each: _Open) -> None:
        while each.unwanted:
            status = self.remote.cancel_line(each.id, line := each.unwanted.pop())
            if status == "pending":
                each.unwanted.insert(0, line)
                return
            if status != "succeeded":
                self.journal.disown(each.batch, [line])

    def _show(self, waiting: list[_Open], left: int, failed_before: int) -> int:
        counts = [each.state.get("request_counts") or {} for each in waiting]
        paces = [pace for each in waiting if (pace := each.state.get("progress"))]
        failed = sum(count.get("failed", 0) for count in counts)
        ended = failed + sum(count.get("completed", 0) for count in counts)
        etas = [pace["eta_seconds"] for pace in paces if pace["eta_seconds"] is not None]
        done = self.total - left
        if not any(each.is_given_up for each in waiting):
            done = max(done, self.total - sum(each.left for each in waiting))
        rate = sum(pace["tokens_per_second"] or 0 for pace in paces)
        failed += failed_before + self.faulty
        self.progress.running(done, self.total, failed, rate, max(etas, default=None))
        return ended

    def _holdup(self, each: _Open) -> str:
        if (status := each.state["status"]) != "in_progress":
            advice = " If that lasts, see that `queue-service workers` runs."
            return f"{each.id} is {status}.{'' if self.is_own_stack else advice}"
        queued = self.remote.get("/v1/requests", batch=each.id, status="queued", limit=1)["data"]
        if not queued:
            return ""
        waiting = Status.model_validate(queued[0])
        holdup = wait_reasons.holdup_of(waiting, lambda: self.remote.get("/v1/fleet"))
        if self.is_own_stack and holdup.cannot_start:
            raise JobError(f"The model can't start, so {each.id} stays queued: {holdup.reason}")
        if not holdup.reason and each.state["request_counts"]["completed"]:
            return ""  # Long answers, and no fault.
        return f"{each.id} is waiting for {waiting.model}. {holdup.reason}".strip()


def _lacks_default_model(state: dict[str, Any]) -> bool:
    """No route says whether there is one, so a job learns it from a batch that is refused."""
    faults = {(e["code"], e.get("param")) for e in (state.get("errors") or {}).get("data", ())}
    return bool(faults & {("invalid_request", "model"), ("invalid_request", "body.model")})
