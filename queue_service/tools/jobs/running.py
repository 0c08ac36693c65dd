"""A job from its input to its output: read, send, wait, write."""

import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import dataclass, replace

import orjson

from queue_service.base import wording
from queue_service.templates import TemplateError
from queue_service.tools.jobs import paths
from queue_service.tools.jobs.dispatch import Dispatch
from queue_service.tools.jobs.errors import Fault, JobError
from queue_service.tools.jobs.forms import Form, Job, holds_requests
from queue_service.tools.jobs.items import Item
from queue_service.tools.jobs.journal import Journal
from queue_service.tools.jobs.journal_file import journal_path, open_journal
from queue_service.tools.jobs.outcomes import Outcome, judge
from queue_service.tools.jobs.progress import Progress
from queue_service.tools.jobs.remote import Remote
from queue_service.tools.jobs.request_lines import RequestLines
from queue_service.tools.jobs.rows.errors import TableError
from queue_service.tools.jobs.rows.text import codec_named
from queue_service.tools.jobs.rows.writing import remove_drafts
from queue_service.tools.jobs.spool import Spool
from queue_service.tools.jobs.summary import Summary


@dataclass(frozen=True, slots=True)
class Service:
    reach: Callable[[], AbstractContextManager[str]]
    """Gives its URL. Called only if there is work for it, since it may start a stack."""
    api_key: str | None
    is_own_stack: bool


class InterruptedJob(KeyboardInterrupt):
    def __init__(self, batch_ids: list[str]) -> None:
        self.batch_ids = batch_ids


def run_job(job: Job, service: Service) -> Summary:
    try:
        with ExitStack() as stack:
            paths.check_paths(job)
            job = replace(job, encoding=job.encoding and codec_named(job.encoding))
            job = replace(job, input=stack.enter_context(paths.rereadable(job.input)))
            form = _form_of(job)
            journal = Journal(stack.enter_context(open_journal(journal_path(job.output))))
            spool = stack.enter_context(closing(Spool(job.output.resolve().parent)))
            try:
                return _Run(job, form, journal, spool).through(service)
            except KeyboardInterrupt:
                raise InterruptedJob(_open_batches(journal)) from None
    except (TableError, TemplateError) as error:
        raise JobError(str(error)) from None
    except OSError as error:
        raise JobError(f"{error.filename or job.output}: {error.strerror or error}.") from None


def _open_batches(journal: Journal) -> list[str]:
    return [batch.id for batch in journal.batches() if batch.id]


def _form_of(job: Job) -> Form:
    if holds_requests(job):
        return RequestLines(job)
    from queue_service.tools.jobs.table_rows import TableRows

    return TableRows(job)


@dataclass
class _Run:
    job: Job
    form: Form
    journal: Journal
    spool: Spool
    total: int = 0
    faulty: int = 0

    def through(self, service: Service) -> Summary:
        models: list[str | None] = []
        with Progress() as progress:
            left = self._read(progress)
        if left or self.journal.batches() or self._has_outdated():
            # The bar is down while a stack starts and stops, since that has its own say.
            with service.reach() as url, Progress() as progress:
                models = self._dispatch(url, service, progress)
        with Progress() as progress:
            return self._write(models, progress)

    def _has_outdated(self) -> bool:
        mixed = [] if self.job.mixes_revisions else self.journal.mixed_weights()
        return any(weights.is_known for _, *earlier in mixed for weights in earlier)

    def _read(self, progress: Progress) -> int:
        """Returns how many rows need the service."""
        self._say_notes(progress)
        items = self._counted(itertools.islice(self.form.items(), self.job.limit))
        most = min(filter(None, [self.form.count, self.job.limit]), default=None)
        self.journal.take_in(self.spool.keep(progress.counting("Reading", items, most)))
        if not self.total:
            raise JobError(f"{self.job.input} has no rows.")
        if repeat := self.journal.repeat():
            progress.say(
                f"Repeated ids: {repeat.rows:,}, such as {wording.quoted(repeat.label)} in "
                f"{self.form.place}s {repeat.first_line} and {repeat.line}. "
                "Each row is run, and gets its own answer."
            )
        self.journal.forget_failures()
        left, _ = self.journal.counts()
        if done := self.total - self.faulty - left:
            progress.say(f"{done:,} of {self.total:,} rows are done already.")
        if not left and (known := [each for each in self.journal.weights() if each.revision]):
            progress.say(
                f"Their answers are from {', '.join(map(str, known))}. If the weights have changed "
                f"since, delete {journal_path(self.job.output)} to ask again."
            )
        return left

    def _counted(self, items: Iterator[Item]) -> Iterator[Item]:
        for item in items:
            self.total += 1
            self.faulty += item.fault is not None
            yield item

    def _dispatch(self, url: str, service: Service, progress: Progress) -> list[str | None]:
        folder = self.job.output.resolve().parent
        with closing(Remote(url, service.api_key, progress.held_up)) as remote:
            return Dispatch(
                *(self.journal, remote, self.spool, progress, folder, self.total, self.faulty),
                is_own_stack=service.is_own_stack,
                is_limited=self.total == self.job.limit,
                mixes_revisions=self.job.mixes_revisions,
            ).run()

    def _write(self, models: list[str | None], progress: Progress) -> Summary:
        output, summary = self.job.output, Summary(self.form.place)
        remove_drafts(output)
        if (stamp := paths.stamp(output)) and not self.journal.wrote(stamp):
            kept = paths.set_aside(output)
            progress.say(f"{output} is not as this job left it, so a copy is kept as {kept}.")
        summary.open_batches = _open_batches(self.journal)
        for group in (mixed := self.journal.mixed_weights()):
            shares = ", ".join(f"{weights.rows:,} from {weights}" for weights in group)
            progress.say(f"The weights differ, so each row names its `revision`: {shares}.")
        with self.form.writing(shows_revision=bool(mixed)) as write:
            for item, outcome in progress.counting("Writing", self._outcomes(models), self.total):
                write(item, outcome)
                summary.add(item.line, outcome)
            self.journal.commit()
        self.journal.note_output(paths.stamp(output) or "")
        self._say_notes(progress)
        return summary

    def _outcomes(self, models: list[str | None]) -> Iterator[tuple[Item, Outcome]]:
        stored = self.journal.results()
        for item in self.spool:
            number, result = (None, None) if item.fault else next(stored)
            if number is None or result is None:
                yield item, Outcome(item.fault or _why_unsent(item, models))
                continue
            outcome = judge(orjson.loads(result), item)
            if outcome.fault:
                self.journal.reject(number)
            yield item, outcome

    def _say_notes(self, progress: Progress) -> None:
        while self.form.notes:
            progress.say(self.form.notes.pop(0))


def _why_unsent(item: Item, models: list[str | None]) -> Fault:
    if item.model in models:
        return Fault("unfinished", "The service kept losing the batch that held this row.")
    if not (names := [name for name in models if name]):
        return Fault("model_not_found", "The service has no models.")
    return _unknown_model(item.model, tuple(names))


@functools.lru_cache(maxsize=128)
def _unknown_model(model: str | None, names: tuple[str, ...]) -> Fault:
    cause = f"No model is named, and none is the default. Choose from: {', '.join(names[:12])}."
    if model is not None:
        cause = wording.unknown("model", model, names)
    advice = "Set `model`, or give --model NAME to run every row on one model."
    return Fault("model_not_found", f"{cause} {advice}")
