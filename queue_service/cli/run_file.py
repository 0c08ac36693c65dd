"""How `queue-service run FILE` ends: what it says, and its exit status."""

import codecs

import typer

from queue_service import wording
from queue_service.cli.options import CommandError
from queue_service.cli.printing import print_json, say
from queue_service.jobs.errors import JobError
from queue_service.jobs.forms import Job
from queue_service.jobs.running import InterruptedJob, Service, run_job

_GO_ON = "To go on from here, run the same command again."


def run_file(job: Job, service: Service, *, as_json: bool) -> None:
    _check_encoding(job.encoding)
    try:
        summary = run_job(job, service)
    except JobError as error:
        raise CommandError(str(error)) from None
    except InterruptedJob as interruption:
        say(_how_to_go_on(interruption.batch_ids, service.is_own_stack))
        raise typer.Exit(130) from None
    if as_json:
        print_json({"output": str(job.output)} | summary.document())
    say(f"Wrote {job.output}: {summary.succeeded:,} succeeded, {summary.failed:,} failed.")
    if cut_short := summary.cut_short():
        say(cut_short)
    if summary.failed:
        say("\n".join([*summary.causes(), "Run this again to redo only the rows that failed."]))
        raise typer.Exit(1)


def _check_encoding(encoding: str | None) -> None:
    try:
        b"a".decode(codecs.lookup(encoding or "utf-8").name, "ignore")
    except (LookupError, UnicodeError):
        raise CommandError(
            f"Unknown --encoding {wording.quoted(encoding)}. Try utf-8, utf-16 or cp1252."
        ) from None


def _how_to_go_on(batch_ids: list[str], is_own_stack: bool) -> str:
    if not batch_ids:
        return f"Stopped. {_GO_ON}"
    where = "whenever its stack runs" if is_own_stack else "on the service"
    cancels = "".join(f"\n  queue-service cancel --batch {each}" for each in batch_ids)
    return (
        f"Stopped, but the work that was sent goes on {where}. {_GO_ON} "
        f"To cancel it, with the service's --url:{cancels}"
    )
