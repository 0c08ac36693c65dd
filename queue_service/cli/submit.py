"""`queue-service submit`: queue one prompt."""

from typing import Annotated

import typer

from queue_service.cli.options import (
    ApiKey,
    CustomId,
    ExpiresIn,
    IdempotencyKey,
    Json,
    MaxTokens,
    Model,
    Priority,
    Temperature,
    Url,
    Webhook,
)
from queue_service.cli.printing import print_submitted
from queue_service.cli.prompts import envelope
from queue_service.cli.selecting import parse_metadata
from queue_service.sdk.client import Client

Prompt = Annotated[str, typer.Argument(help="The prompt, or - to read it from standard input.")]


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
        list[str] | None,
        typer.Option(
            metavar="KEY=VALUE", help="Metadata to store with the request. Can be repeated."
        ),
    ] = None,
    idempotency_key: IdempotencyKey = None,
    as_json: Json = False,
) -> None:
    """Submit a prompt and print the request's id, without waiting for the answer."""
    asked = envelope(
        prompt,
        model=model,
        max_tokens=max_tokens,
        temperature=temperature,
        priority=priority,
        expires_in=expires_in,
        webhook=webhook,
        metadata=parse_metadata(metadata) if metadata else None,
        custom_id=custom_id,
        idempotency_key=idempotency_key,
    )
    with Client(url, api_key) as client:
        print_submitted(client.submit(asked), as_json=as_json)
