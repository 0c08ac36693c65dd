"""The commands that talk to a running service."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from queue_service import wording
from queue_service.cli.actions import cancel, erase, redeliver, retry
from queue_service.cli.options import (
    ApiKey,
    CommandError,
    Config,
    CustomId,
    ExpiresIn,
    IdempotencyKey,
    Json,
    MaxTokens,
    Model,
    Priority,
    Stream,
    Temperature,
    Url,
    Webhook,
)
from queue_service.cli.pauses import pause, pauses, resume
from queue_service.cli.printing import (
    check_form,
    print_answer,
    print_json,
    print_stream,
    print_submitted,
)
from queue_service.cli.prompts import envelope
from queue_service.cli.reading import get, list_requests, status
from queue_service.cli.selecting import pairs
from queue_service.sdk.client import Client
from queue_service.sdk.errors import PermissionDeniedError, WaitTimeoutError
from queue_service.sdk.handles import Handle
from queue_service.sdk.operations import answered
from queue_service.status import Status

Prompt = Annotated[str, typer.Argument(help="The prompt, or - to read it from standard input.")]

_REPORT_SECONDS = 5


def run(
    prompt: Prompt,
    url: Url = None,
    api_key: ApiKey = None,
    model: Model = None,
    max_tokens: MaxTokens = None,
    temperature: Temperature = None,
    config: Config = None,
    data_dir: Annotated[Path | None, typer.Option(help="As for dev.")] = None,
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="As for dev.")] = None,
    stream: Stream = False,
    as_json: Json = False,
) -> None:
    """Run a prompt and print the answer. Without --url, it starts the service for this."""
    check_form(stream=stream, as_json=as_json)
    asked = envelope(prompt, model=model, max_tokens=max_tokens, temperature=temperature)
    with _service(url, config, data_dir, port) as found, Client(found, api_key) as client:
        handle = client.submit(asked)
        if stream:
            print_stream(handle)
            return
        status = _follow(client, handle, own_stack=url is None)
        if as_json:
            print_json(status)
        elif status.text is not None:
            print_answer(status.text)
    answered(status)


def submit(
    prompt: Prompt,
    url: Url = None,
    api_key: ApiKey = None,
    model: Model = None,
    max_tokens: MaxTokens = None,
    temperature: Temperature = None,
    priority: Priority = None,
    expires_in: ExpiresIn = None,
    webhook: Webhook = None,
    custom_id: CustomId = None,
    metadata: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="Repeat it for several.")
    ] = None,
    idempotency_key: IdempotencyKey = None,
    as_json: Json = False,
) -> None:
    """Submit a prompt and print its id."""
    asked = envelope(
        prompt,
        model=model,
        max_tokens=max_tokens,
        temperature=temperature,
        priority=priority,
        expires_in=expires_in,
        webhook=webhook,
        metadata=pairs(metadata) if metadata else None,
        custom_id=custom_id,
        idempotency_key=idempotency_key,
    )
    with Client(url, api_key) as client:
        print_submitted(client.submit(asked), as_json=as_json)


COMMANDS: list[Callable[..., None]] = [
    submit,
    get,
    list_requests,
    cancel,
    retry,
    redeliver,
    erase,
    pause,
    resume,
    pauses,
    status,
]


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
        model = _fleet_entry(client, now.model)
        states = {replica["state"] for replica in model["replicas"]} if model else set()
        reason = model and model["blocked_reason"]
        if own_stack and states == {"failed"}:
            raise CommandError(f"The model can't start, so {handle.id} stays queued: {reason}")
        if (news := f"{handle.id} is {now.status}. {reason or ''}".strip()) != said:
            print(wording.printable(said := news), file=sys.stderr)


def _fleet_entry(client: Client, model: str | None) -> dict[str, Any] | None:
    try:
        return next((m for m in client.fleet()["models"] if m["name"] == model), None)
    except PermissionDeniedError:
        return None
