"""Run a job from input to output: read the rows, send them, wait, and write the answers."""

import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import dataclass

import orjson

from queue_service.base import wording
from queue_service.sdk.jobs.client import JobClient
from queue_service.sdk.jobs.dispatch import BatchDispatcher
from queue_service.sdk.jobs.errors import JobError, RowFailure
from queue_service.sdk.jobs.inputs import open_input
from queue_service.sdk.jobs.items import Item, Spool
from queue_service.sdk.jobs.job import Job, JobInput
from queue_service.sdk.jobs.journal import Journal, open_journal
from queue_service.sdk.jobs.outcomes import RowOutcome, check_result
from queue_service.sdk.jobs.outputs import Output, output_at
from queue_service.sdk.jobs.progress import Progress
from queue_service.sdk.jobs.rows.table import TableError
from queue_service.sdk.jobs.summary import JobSummary
from queue_service.templates import TemplateError


@dataclass(frozen=True, slots=True)
class ServiceAccess:
    """How a job connects to the service."""

    reach: Callable[[], AbstractContextManager[str]]
    """Yields the URL. It may start a local stack, so it is called only if there is work."""
    api_key: str | None
    is_own_stack: bool


class InterruptedJob(KeyboardInterrupt):
    """Ctrl-C stopped a job. `batch_ids` are its batches that are still running."""

    def __init__(self, batch_ids: list[str]) -> None:
        self.batch_ids = batch_ids


def run_job(job: Job, service: ServiceAccess) -> JobSummary:
    """Run or resume a job. Raises `JobError` if it can't finish, and `InterruptedJob` on Ctrl-C."""
    try:
        with ExitStack() as stack:
            source, output = stack.enter_context(open_input(job)), output_at(job.output)
            journal = Journal(stack.enter_context(open_journal(output.journal)))
            spool = stack.enter_context(closing(Spool(output.scratch)))
            try:
                return _Run(job, source, output, journal, spool).execute(service)
            except KeyboardInterrupt:
                raise InterruptedJob(_open_batches(journal)) from None
    except (TableError, TemplateError) as error:
        raise JobError(str(error)) from None
    except OSError as error:
        raise JobError(f"{error.filename or job.output}: {error.strerror or error}.") from None


def _open_batches(journal: Journal) -> list[str]:
    return [batch.id for batch in journal.batches() if batch.id]


@dataclass
class _Run:
    """The steps of one run of a job."""

    job: Job
    source: JobInput
    output: Output
    journal: Journal
    spool: Spool
    total: int = 0
    invalid: int = 0

    def execute(self, service: ServiceAccess) -> JobSummary:
        models: list[str | None] = []
        with Progress() as progress:
            left = self._read(progress)
        if left or self.journal.batches() or self._has_outdated():
            # Hide the bar while a local stack starts and stops, since it prints its own progress.
            with service.reach() as url, Progress() as progress:
                models = self._dispatch(url, service, progress)
        with Progress() as progress:
            return self._write(models, progress)

    def _has_outdated(self) -> bool:
        mixed = [] if self.job.mixes_revisions else self.journal.mixed_weights()
        return any(weights.is_known for _, *earlier in mixed for weights in earlier)

    def _read(self, progress: Progress) -> int:
        """Read the input into the journal and the spool. Returns how many rows lack a result."""
        self._say_notes(progress)
        items = self._counted(itertools.islice(self.source.items(), self.job.limit))
        expected = min(filter(None, [self.source.count, self.job.limit]), default=None)
        self.journal.add_items(self.spool.keep(progress.counting("Reading", items, expected)))
        if not self.total:
            raise JobError(f"{self.job.input} has no rows.")
        if repeat := self.journal.repeat():
            progress.say(
                f"Repeated ids: {repeat.rows:,}, such as {wording.quoted(repeat.custom_id)} in "
                f"{self.source.unit}s {repeat.first_line} and {repeat.line}. "
                "Each row is run, and gets its own answer."
            )
        self.journal.discard_failures()
        left, _ = self.journal.counts()
        if done := self.total - self.invalid - left:
            progress.say(f"{done:,} of {self.total:,} rows are done already.")
        if not left and (known := [each for each in self.journal.weights() if each.revision]):
            progress.say(
                f"Their answers are from {', '.join(map(str, known))}. If the weights have changed "
                f"since, delete {self.output.journal} to ask again."
            )
        return left

    def _counted(self, items: Iterator[Item]) -> Iterator[Item]:
        for item in items:
            self.total += 1
            self.invalid += item.failure is not None
            yield item

    def _dispatch(self, url: str, service: ServiceAccess, progress: Progress) -> list[str | None]:
        folder = self.output.scratch
        with closing(JobClient(url, service.api_key, progress.report_wait)) as client:
            return BatchDispatcher(
                *(self.journal, client, self.spool, progress, folder, self.total, self.invalid),
                is_own_stack=service.is_own_stack,
                is_limited=self.total == self.job.limit,
                mixes_revisions=self.job.mixes_revisions,
            ).run()

    def _write(self, models: list[str | None], progress: Progress) -> JobSummary:
        output, summary = self.output, JobSummary(self.source.unit)
        output.remove_temp_files()
        if (stamp := output.stamp()) and not self.journal.wrote(stamp):
            kept = output.back_up()
            progress.say(f"{output} has content from outside this job. Saved a copy as {kept}.")
        summary.open_batches = _open_batches(self.journal)
        for group in (mixed := self.journal.mixed_weights()):
            counts = ", ".join(f"{weights.rows:,} from {weights}" for weights in group)
            progress.say(f"The weights differ, so each row names its `revision`: {counts}.")
        with self.source.writing(shows_revision=bool(mixed)) as write:
            for item, outcome in progress.counting("Writing", self._outcomes(models), self.total):
                write(item, outcome)
                summary.add(item.line, outcome)
            self.journal.commit()
        self.journal.record_output(output.stamp() or "")
        self._say_notes(progress)
        return summary

    def _outcomes(self, models: list[str | None]) -> Iterator[tuple[Item, RowOutcome]]:
        stored = self.journal.results()
        for item in self.spool:
            number, result = (None, None) if item.failure else next(stored)
            if number is None or result is None:
                yield item, RowOutcome(item.failure or _why_unsent(item, models))
                continue
            outcome = check_result(orjson.loads(result), item)
            if outcome.failure:
                self.journal.reject(number)
            yield item, outcome

    def _say_notes(self, progress: Progress) -> None:
        while self.source.notes:
            progress.say(self.source.notes.pop(0))


def _why_unsent(item: Item, models: list[str | None]) -> RowFailure:
    if item.model in models:
        return RowFailure("unfinished", "The service kept losing this row's batch. Check its logs.")
    if not (names := [name for name in models if name]):
        return RowFailure("model_not_found", "The service has no models.")
    return _unknown_model(item.model, tuple(names))


@functools.lru_cache(maxsize=128)
def _unknown_model(model: str | None, names: tuple[str, ...]) -> RowFailure:
    cause = f"No model is named, and none is the default. Choose from: {', '.join(names[:12])}."
    if model is not None:
        cause = wording.unknown("model", model, names)
    advice = "Set `model`, or give --model NAME to run every row on one model."
    return RowFailure("model_not_found", f"{cause} {advice}")
