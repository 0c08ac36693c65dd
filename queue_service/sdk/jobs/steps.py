"""The steps of a job, which a run, an estimate and partial answers each put together."""

import functools
import itertools
import random
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import orjson

from queue_service.base import wording
from queue_service.protocol.status import SIMULATED
from queue_service.sdk.errors import BudgetSpentError, QueueServiceError
from queue_service.sdk.jobs.client import JobClient
from queue_service.sdk.jobs.dispatch import BatchDispatcher
from queue_service.sdk.jobs.errors import JobError, RowFailure
from queue_service.sdk.jobs.inputs import open_input
from queue_service.sdk.jobs.items import Item, Spool
from queue_service.sdk.jobs.job import Job, JobInput
from queue_service.sdk.jobs.journal import Journal
from queue_service.sdk.jobs.journal_file import JournalBusyError, open_journal
from queue_service.sdk.jobs.outcomes import RowOutcome, check_result
from queue_service.sdk.jobs.outputs import Output, output_at
from queue_service.sdk.jobs.progress import Progress
from queue_service.sdk.jobs.rows.table import TableError
from queue_service.sdk.jobs.summary import JobSummary, Spending, shortened
from queue_service.templates import TemplateError

_LOST = RowFailure("unfinished", "The service kept losing this row's batch. Check its logs.")


@dataclass(frozen=True, slots=True)
class ServiceAccess:
    """How a job connects to the service."""

    reach: Callable[[], AbstractContextManager[str]]
    """Yields the URL. It may start a local stack, so it is called only if there is work."""
    api_key: str | None
    is_own_stack: bool = False
    own_key: Callable[[], str | None] = lambda: None
    """The API key of a local stack that another run has started."""


class InterruptedJob(KeyboardInterrupt):
    """Ctrl-C stopped a job. `batch_ids` are its batches that are still running."""

    def __init__(self, batch_ids: list[str]) -> None:
        self.batch_ids = batch_ids


@contextmanager
def as_job_errors(job: Job) -> Iterator[None]:
    try:
        yield
    except (TableError, TemplateError) as error:
        raise JobError(str(error)) from None
    except BudgetSpentError as error:
        error.add_advice("Run the job again then. It keeps the answers that it has.")
        raise
    except OSError as error:
        if isinstance(error, QueueServiceError):
            raise  # A wait's timeout.
        raise JobError(f"{error.filename or job.output}: {error.strerror or error}.") from None


@contextmanager
def open_steps(job: Job, progress: Progress, journal_path: Path | None = None) -> Iterator["Steps"]:
    """Open the job's input and its journal, or else the journal at `journal_path`."""
    began = time.monotonic()
    with as_job_errors(job), ExitStack() as stack:
        source, output = stack.enter_context(open_input(job, progress.say)), output_at(job.output)
        journal = _lock(stack, journal_path or output.journal, job, progress)
        if journal_path is None:
            journal.record_own_stack(None)
        spool = stack.enter_context(closing(Spool(output.scratch)))
        try:
            yield Steps(job, source, output, journal, spool, progress, began)
        except KeyboardInterrupt:
            raise InterruptedJob(_open_batches(journal)) from None


def _lock(stack: ExitStack, path: Path, job: Job, progress: Progress) -> Journal:
    while True:
        try:
            return Journal(stack.enter_context(open_journal(path)))
        except JournalBusyError:
            if not job.waits_for_journal:
                raise
        progress.report_wait(f"Waiting for another run, which holds the journal {path}.")
        time.sleep(random.uniform(0.05, 0.5))  # Two that try together can both be refused.


def _open_batches(journal: Journal) -> list[str]:
    return [batch.id for batch in journal.batches() if batch.id]


@dataclass
class Steps:
    """An open job. Its rows must be read before any other step."""

    job: Job
    source: JobInput
    output: Output
    journal: Journal
    spool: Spool
    progress: Progress
    began: float
    total: int = 0
    invalid: int = 0
    summary: JobSummary = field(default_factory=JobSummary)
    _first_invalid: Item | None = None
    _models: list[str | None] | None = None

    def read(self, check: Callable[[Item], Item] = lambda item: item) -> None:
        """Read the input into the journal and the spool."""
        with self.progress:
            self._say_notes()
            items = self._counted(map(check, itertools.islice(self.source.items(), self.job.limit)))
            expected = min(filter(None, [self.source.count, self.job.limit]), default=None)
            shown = self.progress.counting("Reading", items, expected)
            self.journal.add_items(self.spool.keep(shown))
        if not self.total:
            raise JobError(f"{self.job.input} has no rows.")

    def plan(self) -> bool:
        """Make the failed rows unsent, say what is left, and return whether there is any work."""
        say = self.progress.say
        if repeat := self.journal.repeat():
            say(
                f"Repeated ids: {repeat.rows:,}, such as {wording.quoted(repeat.custom_id)} in "
                f"{self.source.place(repeat.first_line)} and {self.source.place(repeat.line)}. "
                "Each row gets an answer."
            )
        self.journal.discard_failures()
        left, duplicates, _ = self.journal.counts()
        if left and (first := self._first_invalid) and first.failure:
            say(
                f"{self.invalid:,} of {self.total:,} rows can't be sent. The first is "
                f"{self.source.place(first.line)}: {shortened(first.failure.message)}"
            )
        if done := self.total - self.invalid - left:
            say(f"{done:,} of {self.total:,} rows are done already.")
        if duplicates:
            say(f"{duplicates:,} of {self.total:,} rows repeat another, and will share its answer.")
        known = [] if left else [each for each in self.journal.weights() if each.revision]
        if (done and self._follows_models) or any(each.revision == SIMULATED for each in known):
            return True  # The service may have other weights by now.
        if known:
            say(
                f"Their answers are from {', '.join(map(str, known))}. If the weights have changed "
                f"since, delete {self.output.journal} to ask again."
            )
        return bool(left or self.journal.batches())

    def outdated(self) -> int:
        """How many rows have an answer from other weights than their model's latest answer."""
        mixed = [] if self.job.mixes_revisions else self.journal.mixed_weights()
        return sum(each.rows for _, *earlier in mixed for each in earlier if each.is_known)

    @contextmanager
    def dispatching(self, service: ServiceAccess) -> Iterator[BatchDispatcher]:
        """Connect to the service. Afterwards, the summary has what the block has spent."""
        # Hide the bar while a local stack starts and stops, since it prints its own progress.
        with service.reach() as url, self.connected(url, service.api_key) as client:
            self.journal.record_own_stack(url if service.is_own_stack else None)
            dispatcher = BatchDispatcher(
                *(self.journal, client, self.spool, self.progress, self.output.scratch),
                *(self.total, self.invalid),
                is_own_stack=service.is_own_stack,
                is_limited=self.job.shares_journal or self.total == self.job.limit,
                mixes_revisions=self.job.mixes_revisions,
                follows_models=self._follows_models,
            )
            yield dispatcher
            self._models = dispatcher.models
            spent = Spending.total([client.spending(state) for state in dispatcher.collected])
            self.summary = replace(self.summary, **spent._asdict())

    @contextmanager
    def connected(self, url: str, api_key: str | None) -> Iterator[JobClient]:
        with self.progress, closing(JobClient(url, api_key, self.progress.report_wait)) as client:
            yield client

    def keep_foreign_output(self) -> None:
        """Back the output up, unless this job wrote it."""
        self.output.remove_temp_files()
        if (stamp := self.output.stamp()) and not self.journal.wrote(stamp):
            kept = self.output.back_up()
            self.progress.say(
                f"{self.output} has content from outside this job. Saved a copy as {kept}."
            )

    def write(self, *, is_final: bool) -> None:
        """Write the rows. An unfinished one has failed if this is final, and is left out if not."""
        for group in (mixed := self.journal.mixed_weights()):
            counts = ", ".join(f"{weights.rows:,} from {weights}" for weights in group)
            self.progress.say(f"The weights differ, so each row names its `revision`: {counts}.")
        with self.progress, self.source.writing(shows_revision=bool(mixed)) as write:
            for item, outcome in self._outcomes("Writing", is_final):
                write(item, outcome)
        self.journal.record_output(self.output.stamp() or "")
        self._say_notes()

    def check_answers(self) -> None:
        """Count the rows as `write` does, and write nothing."""
        with self.progress:
            for _ in self._outcomes("Checking", is_final=False):
                pass

    def has_good_answer(self) -> bool:
        """Whether any row has an answer that passes its checks."""
        valid = (item for item in self.spool if item.failure is None)
        return any(
            result and not check_result(orjson.loads(result), item, self.job.convert_answer).failure
            for item, (_, result, _) in zip(valid, self.journal.results(), strict=True)
        )

    def finish(self) -> JobSummary:
        self.summary.open_batches = _open_batches(self.journal)
        self.summary.seconds = time.monotonic() - self.began
        return self.summary

    @property
    def _follows_models(self) -> bool:
        """Nobody sees a shared journal, so it must not answer for weights that were replaced."""
        return self.job.shares_journal and not self.job.mixes_revisions

    def _counted(self, items: Iterator[Item]) -> Iterator[Item]:
        for item in items:
            self.total += 1
            if item.failure:
                self.invalid, self._first_invalid = self.invalid + 1, self._first_invalid or item
            yield item

    def _outcomes(self, step: str, is_final: bool) -> Iterator[tuple[Item, RowOutcome]]:
        """Yield the rows that have an outcome, and count all of them in the summary."""
        stored = self.journal.results()
        for item in self.progress.counting(step, self.spool, self.total):
            number, result, is_duplicate = (None, None, False) if item.failure else next(stored)
            if number is not None and result is not None:
                outcome = self._checked(item, number, orjson.loads(result), is_duplicate)
            elif failure := item.failure or self._why_unsent(item, is_final):
                outcome = RowOutcome(failure)
            else:
                self.summary.unfinished += 1
                continue
            self.summary.add(item.line, outcome, self.source.place)
            yield item, outcome
        self.journal.commit()

    def _checked(
        self, item: Item, number: int, result: dict[str, Any], is_duplicate: bool
    ) -> RowOutcome:
        if is_duplicate:
            self.summary.duplicates += 1
            result["id"] = None  # Each line of an output has an id of its own.
        outcome = check_result(result, item, self.job.convert_answer)
        if outcome.failure:
            self.journal.reject(number)
        return outcome

    def _why_unsent(self, item: Item, is_final: bool) -> RowFailure | None:
        if self._models is None or item.model in self._models:
            return _LOST if is_final else None
        if not (names := [name for name in self._models if name]):
            return RowFailure("model_not_found", "The service has no models.")
        return _unknown_model(item.model, tuple(names))

    def _say_notes(self) -> None:
        while self.source.notes:
            self.progress.say(self.source.notes.pop(0))


@functools.lru_cache(maxsize=128)
def _unknown_model(model: str | None, names: tuple[str, ...]) -> RowFailure:
    cause = f"No model is named, and none is the default. Choose from: {', '.join(names[:12])}."
    if model is not None:
        cause = wording.unknown("model", model, names)
    advice = "Set `model`, or give --model NAME to run every row on one model."
    return RowFailure("model_not_found", f"{cause} {advice}")
