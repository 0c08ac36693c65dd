"""The commands that show requests."""

import itertools
from typing import Annotated

import typer

from queue_service.base import wording
from queue_service.cli.options import ApiKey, Json, RequestId, Stream, Tenant, Url
from queue_service.cli.printing import (
    check_form,
    print_answer,
    print_json,
    print_stream,
    print_table,
)
from queue_service.cli.selecting import of_tenant, with_selector
from queue_service.protocol.status import Status
from queue_service.sdk.client import Client
from queue_service.sdk.errors import WaitTimeoutError
from queue_service.sdk.selecting import Criteria


def get(
    request_id: RequestId,
    url: Url = None,
    api_key: ApiKey = None,
    tenant: Tenant = None,
    wait: Annotated[float, typer.Option(min=0, help="Seconds to wait for the request to end.")] = 0,
    stream: Stream = False,
    as_json: Json = False,
) -> None:
    """Show a request's status and answer."""
    check_form(stream=stream, as_json=as_json)
    with Client(url, api_key) as client:
        handle = client.get(request_id, tenant=tenant)
        if stream:
            print_stream(handle, wait or None)
            return
        try:
            status = handle.wait(wait) if wait else handle.status()
        except WaitTimeoutError:
            status = handle.status()
    if as_json:
        print_json(status)
        return
    print(f"{status.id} {status.status}" + (f" ({where})" if (where := _position(status)) else ""))
    if detail := status.error.message if status.error else status.text or status.paused_reason:
        print_answer(detail)


@with_selector
def list_requests(
    selector: Criteria,
    url: Url = None,
    api_key: ApiKey = None,
    tenant: Tenant = None,
    limit: Annotated[int, typer.Option(min=1, help="The most requests to list.")] = 20,
    as_json: Json = False,
) -> None:
    """List requests, newest first."""
    with Client(url, api_key) as client:
        found = list(itertools.islice(client.list(**of_tenant(selector, tenant)), limit))
    if as_json:
        print_json({"data": [status.model_dump(mode="json") for status in found]})
        return
    headings = ("id", "status", "model", "created", "custom id", "place")
    rows = [
        (s.id, s.status, s.model, f"{s.created_at:%F %TZ}", s.custom_id, _position(s))
        for s in found
    ]
    shown = None if any(row[-1] for row in rows) else -1
    print_table(headings[:shown], (row[:shown] for row in rows))


def _position(status: Status) -> str:
    """A queued request's position and ETA, as far as they are known."""
    parts = ["paused"] if status.paused else []
    if status.position is not None:
        parts.append(f"position {status.position}")
    if status.eta_seconds is not None:
        parts.append(f"ETA {wording.duration(status.eta_seconds)}")
    return ", ".join(parts)
