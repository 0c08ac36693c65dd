"""Run a job from input to output, or write the answers that it has so far.

Both raise `JobError` if they can't finish, and `InterruptedJob` on Ctrl-C.
"""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from queue_service.sdk.errors import NotFoundError
from queue_service.sdk.jobs.batches import ResultCollector
from queue_service.sdk.jobs.errors import JobError
from queue_service.sdk.jobs.job import Job
from queue_service.sdk.jobs.journal_file import is_held, journal_copy
from queue_service.sdk.jobs.outputs import Output, output_at
from queue_service.sdk.jobs.progress import Progress
from queue_service.sdk.jobs.steps import ServiceAccess, Steps, as_job_errors, open_steps
from queue_service.sdk.jobs.summary import JobSummary


def run_job(job: Job, service: ServiceAccess, progress: Progress) -> JobSummary:
    """Run or resume a job."""
    with open_steps(job, progress) as steps:
        steps.read()
        if steps.plan() or steps.outdated():
            with steps.dispatching(service) as dispatcher:
                dispatcher.run()
        steps.keep_foreign_output()
        steps.write(is_final=True)
        return steps.finish()


def write_partial(
    job: Job, target: str | Path | Output, service: ServiceAccess, progress: Progress
) -> JobSummary:
    """Write the finished rows to `target`, while a run of the job may be going on.

    It works on a copy of the journal, and only reads from the service.
    """
    journal = output_at(job.output).journal
    if not journal.exists():
        raise JobError(f"The job has not been run yet: there is no {journal}.")
    with (
        as_job_errors(job),
        journal_copy(journal) as copy,
        open_steps(replace(job, output=target), progress, copy) as steps,
    ):
        steps.read()
        if steps.journal.counts().left and any(batch.id for batch in steps.journal.batches()):
            _fetch_finished(steps, service, is_running=is_held(journal))
        steps.write(is_final=False)
        return steps.finish()


def _fetch_finished(steps: Steps, service: ServiceAccess, is_running: bool) -> None:
    with ExitStack() as stack:
        if not (is_running and service.is_own_stack):
            url, api_key = stack.enter_context(service.reach()), service.api_key
        elif own_url := steps.journal.own_stack():
            # `reach` would wait for the end of a run that has started a stack for itself.
            url, api_key = own_url, service.api_key or service.own_key()
        else:
            raise JobError(
                "The run has not reached a local service yet. Try again in a moment, "
                "or give the --url that it has."
            )
        client = stack.enter_context(steps.connected(url, api_key))
        collector = ResultCollector(steps.journal, client, steps.progress)
        for batch in steps.journal.batches():
            try:
                if batch.id:
                    collector.collect_so_far(batch)
            except NotFoundError:
                steps.progress.say(
                    f"The service doesn't know {batch.id}, so its rows are left out. "
                    "Give the URL and key that the run has."
                )
