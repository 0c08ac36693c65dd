"""What `queue-service run FILE` prints, and its exit status."""

import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import typer

from queue_service.cli.options import CommandError
from queue_service.cli.printing import print_json, say
from queue_service.sdk.jobs.errors import JobError
from queue_service.sdk.jobs.estimates import estimate_job
from queue_service.sdk.jobs.job import Job
from queue_service.sdk.jobs.outputs import output_at
from queue_service.sdk.jobs.progress import Progress, visible_progress
from queue_service.sdk.jobs.runner import run_job, write_partial
from queue_service.sdk.jobs.steps import InterruptedJob, ServiceAccess


@dataclass(frozen=True)
class FileCommand:
    """The three things that the command can do with a job. Each exits with 1 if a row failed."""

    job: Job
    service: ServiceAccess
    service_options: list[str]
    """The options with which another command reaches the same service."""
    as_json: bool

    def run(self) -> None:
        with self._progress() as progress:
            summary = run_job(self.job, self.service, progress)
        if self.as_json:
            print_json({"output": str(self.job.output)} | summary.document())
        say(f"Wrote {self.job.output}: {summary!r}")
        if summary.open_batches:
            say(f"The rest of an earlier run's work {self._how_to_cancel(summary.open_batches)}")
        if summary.failed:
            say("Run this again to redo only the rows that failed.")
            raise typer.Exit(1)

    def partial(self) -> None:
        target = output_at(self.job.output).partial()
        with self._progress() as progress:
            summary = write_partial(self.job, target, self.service, progress)
        if self.as_json:
            print_json({"output": str(target)} | summary.document())
        say("\n".join([f"Wrote {target}: {summary.counts()}", *summary.problems()]))
        if summary.failed:
            raise typer.Exit(1)

    def estimate(self) -> None:
        with self._progress() as progress:
            estimate = estimate_job(self.job, self.service, progress)
        if self.as_json:
            print_json(estimate.document())
        say(repr(estimate))
        if estimate.sample.failed:
            raise typer.Exit(1)

    @contextmanager
    def _progress(self) -> Iterator[Progress]:
        try:
            yield visible_progress()
        except JobError as error:
            raise CommandError(str(error)) from None
        except InterruptedJob as interruption:
            say("Stopped. To continue, run the same command again.")
            if interruption.batch_ids:
                say(f"The work that was sent {self._how_to_cancel(interruption.batch_ids)}")
            raise typer.Exit(130) from None

    def _how_to_cancel(self, batch_ids: list[str]) -> str:
        where = "whenever its stack runs" if self.service.is_own_stack else "on the service"
        has_own_key = self.service.api_key not in (None, os.environ.get("QS_API_KEY"))
        key = ", adding the same --api-key" if has_own_key else ""
        commands = (
            ["queue-service", "batches", "cancel", each, *self.service_options]
            for each in batch_ids
        )
        return "\n  ".join([f"goes on {where}. To cancel it{key}:", *map(shlex.join, commands)])
