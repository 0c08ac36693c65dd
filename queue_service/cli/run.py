"""`queue-service run`: run a prompt or a file to completion, on a service or a local stack."""

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Annotated, TypeVar

import typer

from queue_service.cli.operator import DEFAULT_DATA_DIR
from queue_service.cli.options import (
    ApiKey,
    CommandError,
    Config,
    Json,
    MaxTokens,
    Model,
    Stream,
    Temperature,
    Url,
)
from queue_service.cli.printing import check_form, print_answer, print_json, print_stream, say
from queue_service.cli.prompts import envelope
from queue_service.sdk.client import Client
from queue_service.sdk.envelopes import Prompt
from queue_service.sdk.errors import RequestFailedError, WaitTimeoutError
from queue_service.sdk.handles import Handle
from queue_service.sdk.jobs import wait_reasons
from queue_service.sdk.operations import require_success

T = TypeVar("T")


def _for_files(*names: str, metavar: str, help: str, min: int | None = None) -> object:
    return typer.Option(*names, metavar=metavar, help=help, min=min, rich_help_panel="Files")


Subject = Annotated[
    str | None,
    typer.Argument(
        metavar="PROMPT | FILE",
        help="A prompt, or with -o a file, folder, glob, or s3:// or gs:// URL. "
        "Use - for standard input.",
    ),
]
Output = Annotated[
    str | None,
    _for_files(
        "-o",
        "--output",
        "--output-file",
        metavar="OUT",
        help="The file, folder or URL to write answers to.",
    ),
]
Input = Annotated[
    str | None,
    _for_files(
        "-i",
        "--input-file",
        metavar="FILE",
        help="The input file, as an option like that of vllm run-batch.",
    ),
]
TemplateFile = Annotated[
    Path | None,
    _for_files(metavar="YAML", help="A request template, with {{ column }} for a row's values."),
]
IdColumn = Annotated[
    str | None, _for_files(metavar="NAME", help="The column that identifies each row.")
]
Sheet = Annotated[
    str | None, _for_files(metavar="NAME", help="The workbook's sheet, by name or number.")
]
Limit = Annotated[int | None, _for_files(metavar="N", help="Run only the first N rows.", min=1)]
Delimiter = Annotated[
    str | None, _for_files(metavar="CHAR", help="The column delimiter, if it is detected wrongly.")
]
Encoding = Annotated[
    str | None, _for_files(metavar="NAME", help="The input file's encoding, if it is not Unicode.")
]
MixRevisions = Annotated[
    bool,
    typer.Option(
        "--mix-revisions",
        help="When resuming, keep answers from an earlier revision of the model.",
        rich_help_panel="Files",
    ),
]
EstimateFlag = Annotated[
    bool,
    typer.Option(
        "--estimate",
        help="Check every row, run a small sample, and estimate the rest's tokens, cost and time.",
        rich_help_panel="Files",
    ),
]
PartialFlag = Annotated[
    bool,
    typer.Option(
        "--partial",
        help="Write the rows that have finished beside OUT, and leave the job as it is.",
        rich_help_panel="Files",
    ),
]


def run(
    subject: Subject = None,
    output: Output = None,
    input_file: Input = None,
    template: TemplateFile = None,
    id_column: IdColumn = None,
    sheet: Sheet = None,
    limit: Limit = None,
    estimate: EstimateFlag = False,
    partial: PartialFlag = False,
    delimiter: Delimiter = None,
    encoding: Encoding = None,
    mix_revisions: MixRevisions = False,
    url: Url = None,
    api_key: ApiKey = None,
    model: Model = None,
    max_tokens: MaxTokens = None,
    temperature: Temperature = None,
    config: Config = None,
    data_dir: Annotated[
        Path | None, typer.Option(help="The local service's data folder, as for `dev`.")
    ] = None,
    port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="The local service's API port.")
    ] = None,
    stream: Stream = False,
    as_json: Json = False,
) -> None:
    """Run a prompt, or every row of a file, and wait for the answers.

    Without --url, this starts the service on this machine. Running a file again redoes only the
    rows that are unfinished, failed or changed.
    """
    if (subject is None) == (input_file is None):
        raise CommandError("Give one prompt, or one file and -o OUT.")
    reach = functools.partial(_service, url, config, data_dir, port)
    if output is not None:
        if stream:
            raise CommandError("--stream prints one answer, so it can't go with -o.")
        if estimate and partial:
            raise CommandError("Give --estimate or --partial, and not both.")
        from queue_service.cli.run_file import FileCommand
        from queue_service.sdk.jobs.items import Overrides
        from queue_service.sdk.jobs.job import Job
        from queue_service.sdk.jobs.steps import ServiceAccess

        source = input_file or subject or ""
        overrides = Overrides(model, max_tokens, temperature)
        job = Job(
            source,
            output,
            template,
            id_column,
            limit,
            delimiter,
            encoding,
            overrides,
            mix_revisions,
            sheet,
        )
        service = ServiceAccess(reach, api_key, url is None, functools.partial(_own_key, data_dir))
        command = FileCommand(job, service, _service_options(url, config, data_dir), as_json)
        return command.estimate() if estimate else command.partial() if partial else command.run()
    reading = (input_file, template, id_column, sheet, limit, delimiter, encoding)
    if any([*reading, mix_revisions, estimate, partial]):
        raise CommandError("A file needs -o OUT, which says where the answers go.")
    _refuse_file_as_prompt(subject or "")
    check_form(stream=stream, as_json=as_json)
    asked = envelope(subject, model=model, max_tokens=max_tokens, temperature=temperature)
    with reach() as found, Client(found, api_key) as client:
        _run_prompt(client, asked, url is None, stream=stream, as_json=as_json)
    return None


def _service_options(url: str | None, config: Path | None, data_dir: Path | None) -> list[str]:
    """The options with which another command reaches this service from any directory."""
    if url is not None:
        return ["--url", url]
    folder = (data_dir or DEFAULT_DATA_DIR).expanduser().absolute()
    return ["--data-dir", str(folder), *(["--config", str(config.absolute())] if config else [])]


def _refuse_file_as_prompt(subject: str) -> None:
    # Unlike Path.is_file, this does not raise for a prompt that is too long to be a file name.
    if subject != "-" and os.path.isfile(subject):  # noqa: PTH113
        raise CommandError(
            f"{subject} is a file. To run its rows, add -o OUT. "
            "To make its text one prompt, pipe it to `queue-service run -`."
        )


def _run_prompt(
    client: Client, asked: Prompt, is_own_stack: bool, *, stream: bool, as_json: bool
) -> None:
    if stream:
        handle = client.submit(asked)
        _reporting(client, handle, is_own_stack, functools.partial(_wait_for_start, handle))
        print_stream(handle)
        return
    try:
        status = client.run(asked, timeout=wait_reasons.REPORT_SECONDS)
    except RequestFailedError as error:
        status = error.status
    except WaitTimeoutError as error:
        handle = client.get(error.request_id or "")
        status = _reporting(client, handle, is_own_stack, handle.wait, first_seconds=0)
    if as_json:
        print_json(status)
    elif status.text is not None:
        print_answer(status.text)
    require_success(status)


@contextmanager
def _service(
    url: str | None, config: Path | None, data_dir: Path | None, port: int | None
) -> Iterator[str]:
    if url is not None:
        yield url
        return
    from queue_service.tools.local.stack import running_stack

    with running_stack(config, data_dir, port) as started:
        yield started


def _own_key(data_dir: Path | None) -> str | None:
    from queue_service.tools.local.api_key import read_own_key
    from queue_service.tools.local.folder import DataFolder

    return os.environ.get("QS_API_KEY") or read_own_key(DataFolder(data_dir))


def _wait_for_start(handle: Handle, timeout: float) -> None:
    with closing(handle.events(timeout)) as events:
        for event in events:
            if not event.status or event.status.status not in ("pending", "queued"):
                return


def _reporting(
    client: Client,
    handle: Handle,
    is_own_stack: bool,
    wait: Callable[[float], T],
    first_seconds: float | None = None,
) -> T:
    """Call `wait` until it returns, and meanwhile report why the request is waiting."""
    said, seconds = None, first_seconds
    while True:
        with suppress(WaitTimeoutError):
            return wait(wait_reasons.REPORT_SECONDS if seconds is None else seconds)
        now, seconds = handle.status(), None
        why = wait_reasons.diagnose(now, client.fleet)
        if is_own_stack and why.cannot_start:
            raise CommandError(f"The model can't start, so {handle.id} stays queued: {why.reason}")
        if (news := f"{handle.id} is {now.status}. {why.reason}".strip()) != said:
            say(said := news)
