"""The summary and exit status of `queue-service run FILE`."""

import os
import shlex

import typer

from queue_service.cli.options import CommandError
from queue_service.cli.printing import print_json, say
from queue_service.sdk.jobs.errors import JobError
from queue_service.sdk.jobs.job import Job
from queue_service.sdk.jobs.runner import InterruptedJob, ServiceAccess, run_job


def run_file(
    job: Job, service: ServiceAccess, service_options: list[str], *, as_json: bool
) -> None:
    """`service_options` are the options with which another command reaches the same service."""
    try:
        summary = run_job(job, service)
    except JobError as error:
        raise CommandError(str(error)) from None
    except InterruptedJob as interruption:
        say("Stopped. To continue, run the same command again.")
        if batch_ids := interruption.batch_ids:
            say(f"The work that was sent {_how_to_cancel(batch_ids, service, service_options)}")
        raise typer.Exit(130) from None
    if as_json:
        print_json({"output": str(job.output)} | summary.document())
    say(f"Wrote {job.output}: {summary.succeeded:,} succeeded, {summary.failed:,} failed.")
    if cut_short := summary.cut_short():
        say(cut_short)
    if batch_ids := summary.open_batches:
        how = _how_to_cancel(batch_ids, service, service_options)
        say(f"The rest of an earlier run's work {how}")
    if summary.failed:
        say("\n".join([*summary.causes(), "Run this again to redo only the rows that failed."]))
        raise typer.Exit(1)


def _how_to_cancel(batch_ids: list[str], service: ServiceAccess, service_options: list[str]) -> str:
    where = "whenever its stack runs" if service.is_own_stack else "on the service"
    has_own_key = service.api_key not in (None, os.environ.get("QS_API_KEY"))
    key = ", adding the same --api-key" if has_own_key else ""
    commands = (
        ["queue-service", "batches", "cancel", each, *service_options] for each in batch_ids
    )
    return "\n  ".join([f"goes on {where}. To cancel it{key}:", *map(shlex.join, commands)])
