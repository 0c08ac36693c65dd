"""The commands that talk to a running service."""

import itertools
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
    IdempotencyKey,
    Json,
    MaxTokens,
    Model,
    Priority,
    RequestId,
    Temperature,
    Url,
    Webhook,
)
from queue_service.cli.printing import print_answer, print_json, print_submitted, print_table
from queue_service.cli.prompts import envelope
from queue_service.sdk.client import Client
from queue_service.sdk.errors import PermissionDeniedError, WaitTimeoutError
from queue_service.sdk.handles import Handle
from queue_service.sdk.operations import answered
from queue_service.status import State, Status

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
    as_json: Json = False,
) -> None:
    """Run a prompt and print the answer. Without --url, it starts the service for this."""
    asked = envelope(prompt, model=model, max_tokens=max_tokens, temperature=temperature)
    with _service(url, config, data_dir, port) as found, Client(found, api_key) as client:
        status = _follow(client, client.submit(asked), own_stack=url is None)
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
    webhook: Webhook = None,
    custom_id: CustomId = None,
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
        webhook=webhook,
        custom_id=custom_id,
        idempotency_key=idempotency_key,
    )
    with Client(url, api_key) as client:
        print_submitted(client.submit(asked), as_json=as_json)


def get(
    request_id: RequestId,
    url: Url = None,
    api_key: ApiKey = None,
    wait: Annotated[float, typer.Option(min=0, help="Seconds to wait for it to end.")] = 0,
    as_json: Json = False,
) -> None:
    """Print a request's state and its answer."""
    with Client(url, api_key) as client:
        handle = client.get(request_id)
        try:
            status = handle.wait(wait) if wait else handle.status()
        except WaitTimeoutError:
            status = handle.status()
    if as_json:
        print_json(status)
        return
    print(f"{status.id} {status.status}")
    if detail := status.error.message if status.error else status.text:
        print_answer(detail)


def list_requests(
    url: Url = None,
    api_key: ApiKey = None,
    state: Annotated[State | None, typer.Option("--status")] = None,
    model: Model = None,
    custom_id: str | None = None,
    limit: Annotated[int, typer.Option(min=1)] = 20,
    as_json: Json = False,
) -> None:
    """List requests, newest first."""
    with Client(url, api_key) as client:
        matches = client.list(status=state, model=model, custom_id=custom_id)
        found = list(itertools.islice(matches, limit))
    if as_json:
        print_json({"data": [status.model_dump(mode="json") for status in found]})
        return
    rows = ((s.id, s.status, s.model, f"{s.created_at:%F %TZ}", s.custom_id) for s in found)
    print_table(("id", "status", "model", "created", "custom id"), rows)


def status(url: Url = None, api_key: ApiKey = None, as_json: Json = False) -> None:
    """Show each model's backlog and replicas. This needs an admin key."""
    with Client(url, api_key) as client:
        fleet = client.fleet()
    if as_json:
        print_json(fleet)
        return
    rows = []
    for model in fleet["models"]:
        ready = sum(replica["state"] == "ready" for replica in model["replicas"])
        replicas = f"{ready}/{model['desired_replicas']}"
        rows.append(
            (model["name"], model["queued"], model["running"], replicas, model["blocked_reason"])
        )
    print_table(("model", "queued", "running", "ready", "blocked"), rows)


COMMANDS: list[Callable[..., None]] = [
    submit,
    get,
    list_requests,
    cancel,
    retry,
    redeliver,
    erase,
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
