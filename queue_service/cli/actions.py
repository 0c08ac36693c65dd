"""The commands that act on a request, or on all that a selector matches."""

import sys
from typing import Annotated, Any

import typer

from queue_service.base import strict_json
from queue_service.cli.options import (
    ApiKey,
    CommandError,
    IdempotencyKey,
    Json,
    MaxTokens,
    Priority,
    RequestId,
    Temperature,
    Tenant,
    Url,
    Webhook,
)
from queue_service.cli.printing import print_json, print_submitted
from queue_service.cli.prompts import envelope
from queue_service.cli.selecting import (
    DryRun,
    Everything,
    OneId,
    check_one_or_many,
    of_tenant,
    report,
    with_selector,
    working,
)
from queue_service.protocol.status import Status
from queue_service.sdk.client import Client
from queue_service.sdk.selecting import Criteria

_CHANGES = """Other fields to change, as JSON such as '{"stop": "END"}'. A null removes one."""


@with_selector
def cancel(
    selector: Criteria,
    request_id: OneId = None,
    url: Url = None,
    api_key: ApiKey = None,
    tenant: Tenant = None,
    everything: Everything = False,
    dry_run: DryRun = False,
    as_json: Json = False,
) -> None:
    """Cancel a request, or all that match a selector.

    A request that has already ended stays unchanged.
    """
    check_one_or_many(request_id, bool(selector or everything), dry_run)
    selector = of_tenant(selector, tenant)
    with Client(url, api_key) as client:
        if request_id is not None:
            _print_cancelled(client.get(request_id, tenant=tenant).cancel(), as_json=as_json)
            return
        with working():
            result = client.cancel(all=everything, dry_run=dry_run, **selector)
    report(result, as_json=as_json)


@with_selector
def retry(
    selector: Criteria,
    request_id: OneId = None,
    url: Url = None,
    api_key: ApiKey = None,
    tenant: Tenant = None,
    everything: Everything = False,
    dry_run: DryRun = False,
    again: Annotated[
        bool, typer.Option("--again", help="Include requests that were already retried.")
    ] = False,
    prompt: Annotated[
        str | None, typer.Option(help="A new prompt, or - to read it from standard input.")
    ] = None,
    max_tokens: MaxTokens = None,
    temperature: Temperature = None,
    priority: Priority = None,
    webhook: Webhook = None,
    idempotency_key: IdempotencyKey = None,
    changes: Annotated[str, typer.Option(metavar="JSON", help=_CHANGES)] = "{}",
    as_json: Json = False,
) -> None:
    """Resubmit a request that has ended, or all that match a selector.

    With an ID, --model and --custom-id change the new request. Without one, they select requests.
    """
    fields = _parse_changes(changes) | envelope(
        prompt, max_tokens=max_tokens, temperature=temperature, priority=priority, webhook=webhook
    )
    if request_id is not None:
        model, custom_id = selector.pop("model", None), selector.pop("custom_id", None)
        fields |= envelope(None, model=model, custom_id=custom_id, idempotency_key=idempotency_key)
    check_one_or_many(request_id, bool(selector or everything), dry_run)
    selector = of_tenant(selector, tenant)
    with Client(url, api_key) as client:
        if request_id is not None:
            print_submitted(client.get(request_id, tenant=tenant).retry(**fields), as_json=as_json)
            return
        with working():
            result = client.retry(
                changes=fields,
                again=again,
                idempotency_key=idempotency_key,
                all=everything,
                dry_run=dry_run,
                **selector,
            )
    report(result, as_json=as_json)


def redeliver(
    request_id: RequestId,
    url: Url = None,
    api_key: ApiKey = None,
    tenant: Tenant = None,
    as_json: Json = False,
) -> None:
    """Send the webhook of a request that has ended again."""
    with Client(url, api_key) as client:
        status = client.get(request_id, tenant=tenant).redeliver()
    if as_json:
        print_json(status)
    else:
        print(f"{status.id} will be delivered again")


@with_selector
def erase(
    selector: Criteria,
    request_id: OneId = None,
    url: Url = None,
    api_key: ApiKey = None,
    tenant: Tenant = None,
    everything: Everything = False,
    dry_run: DryRun = False,
    yes: Annotated[bool, typer.Option("--yes", help="Don't ask for confirmation.")] = False,
    as_json: Json = False,
) -> None:
    """Permanently erase a request and its answer, or all that match a selector.

    Unfinished requests are stopped first.
    """
    check_one_or_many(request_id, bool(selector or everything), dry_run)
    selector = of_tenant(selector, tenant)
    with Client(url, api_key) as client:
        if request_id is not None:
            client.get(request_id, tenant=tenant).erase()
            _print_erased(request_id, as_json=as_json)
            return
        if not (yes or dry_run):
            _confirm(client, selector, everything)
        with working():
            result = client.erase(all=everything, dry_run=dry_run, **selector)
    report(result, as_json=as_json)


def _confirm(client: Client, selector: Criteria, everything: bool) -> None:
    with working():
        count = client.erase(all=everything, dry_run=True, **selector).count
    print(
        f"Permanently erase all that match (now {count})? [y/N] ",
        end="",
        file=sys.stderr,
        flush=True,
    )
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise CommandError("Nothing was erased. To erase without being asked, give --yes.")


def _print_cancelled(status: Status, *, as_json: bool) -> None:
    if as_json:
        print_json(status)
    else:
        note = "" if status.ended else ", and is cancelled when it leaves Kafka"
        print(f"{status.id} {status.status}{note}")


def _print_erased(request_id: str, *, as_json: bool) -> None:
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
