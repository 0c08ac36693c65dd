"""The commands that talk to a running service."""

import itertools
import json
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from queue_service import wording
from queue_service.cli.options import CommandError, Config, Json, Url
from queue_service.limits import MAX_REQUEST_BYTES
from queue_service.sdk.client import Client, Handle
from queue_service.sdk.errors import WaitTimeoutError
from queue_service.sdk.operations import answered
from queue_service.status import State, Status

Prompt = Annotated[str, typer.Argument(help="The prompt, or - to read it from standard input.")]
Model = Annotated[str | None, typer.Option(help="The model's name in the settings.")]
MaxTokens = Annotated[int | None, typer.Option(help="The longest answer, in tokens.")]
Temperature = Annotated[float | None, typer.Option(help="From 0, the likeliest answer, to 2.")]

_REPORT_SECONDS = 5


def run(
    prompt: Prompt,
    url: Url = None,
    model: Model = None,
    max_tokens: MaxTokens = None,
    temperature: Temperature = None,
    config: Config = None,
    data_dir: Annotated[Path | None, typer.Option(help="As for dev.")] = None,
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="As for dev.")] = None,
    as_json: Json = False,
) -> None:
    """Run a prompt and print the answer. Without --url, it starts the service for this."""
    envelope = _envelope(prompt, model=model, max_tokens=max_tokens, temperature=temperature)
    with _service(url, config, data_dir, port) as found, Client(found) as client:
        status = _follow(client, client.submit(envelope), own_stack=url is None)
        if as_json:
            _print_json(status)
        elif status.text is not None:
            _print_answer(status.text)
    answered(status)


def submit(
    prompt: Prompt,
    url: Url = None,
    model: Model = None,
    max_tokens: MaxTokens = None,
    temperature: Temperature = None,
    priority: Annotated[int | None, typer.Option(help="From -10 to 10, higher first.")] = None,
    webhook: Annotated[str | None, typer.Option(help="A URL to call when it ends.")] = None,
    custom_id: Annotated[str | None, typer.Option(help="Your own label.")] = None,
    idempotency_key: Annotated[str | None, typer.Option(help="Makes a repeat harmless.")] = None,
    as_json: Json = False,
) -> None:
    """Submit a prompt and print its id."""
    envelope = _envelope(
        prompt,
        model=model,
        max_tokens=max_tokens,
        temperature=temperature,
        priority=priority,
        webhook=webhook,
        custom_id=custom_id,
        idempotency_key=idempotency_key,
    )
    with Client(url) as client:
        handle = client.submit(envelope)
        if as_json:
            _print_json(handle.status())
        else:
            print(handle.id)


def get(
    request_id: Annotated[str, typer.Argument(metavar="ID")],
    url: Url = None,
    wait: Annotated[float, typer.Option(min=0, help="Seconds to wait for it to end.")] = 0,
    as_json: Json = False,
) -> None:
    """Print a request's state and its answer."""
    with Client(url) as client:
        handle = client.get(request_id)
        try:
            status = handle.wait(wait) if wait else handle.status()
        except WaitTimeoutError:
            status = handle.status()
    if as_json:
        _print_json(status)
        return
    print(f"{status.id} {status.status}")
    if detail := status.error.message if status.error else status.text:
        _print_answer(detail)


def list_requests(
    url: Url = None,
    state: Annotated[State | None, typer.Option("--status")] = None,
    model: Model = None,
    custom_id: str | None = None,
    limit: Annotated[int, typer.Option(min=1)] = 20,
    as_json: Json = False,
) -> None:
    """List requests, newest first."""
    with Client(url) as client:
        matches = client.list(status=state, model=model, custom_id=custom_id)
        found = list(itertools.islice(matches, limit))
    if as_json:
        _print_json({"data": [status.model_dump(mode="json") for status in found]})
        return
    rows = ((s.id, s.status, s.model, f"{s.created_at:%F %TZ}", s.custom_id) for s in found)
    _print_table(("id", "status", "model", "created", "custom id"), rows)


def status(url: Url = None, as_json: Json = False) -> None:
    """Show each model's backlog and replicas."""
    with Client(url) as client:
        fleet = client.fleet()
    if as_json:
        _print_json(fleet)
        return
    rows = []
    for model in fleet["models"]:
        ready = sum(replica["state"] == "ready" for replica in model["replicas"])
        replicas = f"{ready}/{model['desired_replicas']}"
        rows.append(
            (model["name"], model["queued"], model["running"], replicas, model["blocked_reason"])
        )
    _print_table(("model", "queued", "running", "ready", "blocked"), rows)


COMMANDS: list[Callable[..., None]] = [submit, get, list_requests, status]


@contextmanager
def _service(
    url: str | None, config: Path | None, data_dir: Path | None, port: int | None
) -> Iterator[str]:
    if url is not None:
        yield url
        return
    from queue_service.local.stack import running_stack

    with running_stack(config, data_dir, port) as started:
        yield started


def _follow(client: Client, handle: Handle, *, own_stack: bool) -> Status:
    """Wait for the end, and say what holds the request up."""
    said = None
    while True:
        try:
            return handle.wait(_REPORT_SECONDS)
        except WaitTimeoutError:
            now = handle.status()
        model = next((m for m in client.fleet()["models"] if m["name"] == now.model), None)
        states = {replica["state"] for replica in model["replicas"]} if model else set()
        reason = model and model["blocked_reason"]
        if own_stack and states == {"failed"}:
            raise CommandError(f"The model can't start, so {handle.id} stays queued: {reason}")
        if (news := f"{handle.id} is {now.status}. {reason or ''}".strip()) != said:
            print(wording.printable(said := news), file=sys.stderr)


def _envelope(prompt: str, **fields: Any) -> dict[str, Any]:
    if prompt == "-":
        prompt = _decode(sys.stdin.buffer.read(MAX_REQUEST_BYTES + 1))
    return {"prompt": prompt} | {name: value for name, value in fields.items() if value is not None}


def _decode(data: bytes) -> str:
    if len(data) > MAX_REQUEST_BYTES:
        raise CommandError(f"The prompt is over the limit of {MAX_REQUEST_BYTES >> 20} MiB.")
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise CommandError(
            f"Byte {error.start} of the prompt is not valid {error.encoding}."
        ) from None
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\n")


def _print_answer(text: str) -> None:
    print(wording.printable(text) if sys.stdout.isatty() else text)


def _print_json(document: Status | dict[str, Any]) -> None:
    plain = document.model_dump(mode="json") if isinstance(document, Status) else document
    print(json.dumps(plain, indent=2))


def _print_table(headings: tuple[str, ...], rows: Iterable[tuple[Any, ...]]) -> None:
    table = Table(*headings, box=None, pad_edge=False)
    table.columns[0].no_wrap = True
    for row in rows:
        table.add_row(*(Text(wording.printable("" if c is None else str(c))) for c in row))
    Console(width=None if sys.stdout.isatty() else 1000).print(table)
