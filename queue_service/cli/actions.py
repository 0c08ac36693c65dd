"""The commands that act on a request: cancel, retry, redeliver and erase."""

from typing import Annotated, Any

import typer

from queue_service import strict_json
from queue_service.cli.options import (
    ApiKey,
    CommandError,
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
from queue_service.cli.printing import print_json, print_submitted
from queue_service.cli.prompts import envelope
from queue_service.sdk.client import Client

_CHANGES = """Any other fields, as JSON: '{"stop": "END", "webhook": null}'. A null removes one."""


def cancel(
    request_id: RequestId, url: Url = None, api_key: ApiKey = None, as_json: Json = False
) -> None:
    """Cancel a request and print its state. One that has ended stays as it is."""
    with Client(url, api_key) as client:
        status = client.get(request_id).cancel()
    if as_json:
        print_json(status)
    else:
        note = "" if status.ended else ", and is cancelled when it leaves Kafka"
        print(f"{status.id} {status.status}{note}")


def retry(
    request_id: RequestId,
    url: Url = None,
    api_key: ApiKey = None,
    prompt: Annotated[str | None, typer.Option(help="A new prompt, or - to read one.")] = None,
    model: Model = None,
    max_tokens: MaxTokens = None,
    temperature: Temperature = None,
    priority: Priority = None,
    webhook: Webhook = None,
    custom_id: CustomId = None,
    idempotency_key: IdempotencyKey = None,
    changes: Annotated[str, typer.Option(metavar="JSON", help=_CHANGES)] = "{}",
    as_json: Json = False,
) -> None:
    """Make a new request from one that has ended, with any changes, and print its id."""
    fields = _parse_changes(changes) | envelope(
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
        print_submitted(client.get(request_id).retry(**fields), as_json=as_json)


def redeliver(
    request_id: RequestId, url: Url = None, api_key: ApiKey = None, as_json: Json = False
) -> None:
    """Send the webhook of an ended request again."""
    with Client(url, api_key) as client:
        status = client.get(request_id).redeliver()
    if as_json:
        print_json(status)
    else:
        print(f"{status.id} will be delivered again")


def erase(
    request_id: RequestId, url: Url = None, api_key: ApiKey = None, as_json: Json = False
) -> None:
    """Erase a request and its answer for good, and stop it if it has not ended."""
    with Client(url, api_key) as client:
        client.get(request_id).erase()
    if as_json:
        print_json({"id": request_id, "object": "request", "deleted": True})
    else:
        print(f"{request_id} erased")


def _parse_changes(text: str) -> dict[str, Any]:
    try:
        changes = strict_json.loads(text.encode(errors="surrogateescape"))
    except strict_json.NotJsonError as error:
        raise CommandError(f"--changes: {error}") from None
    if not isinstance(changes, dict):
        raise CommandError('--changes takes a JSON object such as {"max_tokens": 500}.')
    return changes
