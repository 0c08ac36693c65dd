"""`queue-service batches`: list, show and cancel batches."""

import itertools
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

import typer

from queue_service.base import wording
from queue_service.cli.options import (
    ApiKey,
    Command,
    CommandError,
    Config,
    Group,
    Json,
    Tenant,
    Url,
)
from queue_service.cli.printing import print_json, print_table
from queue_service.sdk.client import Client

BatchId = Annotated[str, typer.Argument(metavar="ID", help="The batch's id.")]
DataDir = Annotated[
    Path | None,
    typer.Option(help="Use this local data folder, not --url. Starts its service if needed."),
]

_STOP_SECONDS = 60

app = typer.Typer(cls=Group, help="List, show and cancel batches.", no_args_is_help=True)


@app.command("list", cls=Command)
def list_batches(
    url: Url = None,
    api_key: ApiKey = None,
    tenant: Tenant = None,
    limit: Annotated[int, typer.Option(min=1, help="The most batches to list.")] = 20,
    as_json: Json = False,
) -> None:
    """List the tenant's batches, newest first."""
    with Client(url, api_key) as client:
        found = list(itertools.islice(client.batches(tenant=tenant), limit))
    if as_json:
        print_json({"data": found})
        return
    headings = ("id", "status", "model", "created", "total", "completed", "failed")
    print_table(headings, map(_row, found))


@app.command(cls=Command)
def get(
    batch_id: BatchId,
    url: Url = None,
    api_key: ApiKey = None,
    tenant: Tenant = None,
    as_json: Json = False,
) -> None:
    """Show a batch's state, counts and output files."""
    with Client(url, api_key) as client:
        _print_batch(client.get_batch(batch_id, tenant=tenant), as_json=as_json)


@app.command(cls=Command)
def cancel(
    batch_id: BatchId,
    url: Url = None,
    api_key: ApiKey = None,
    tenant: Tenant = None,
    data_dir: DataDir = None,
    config: Config = None,
    as_json: Json = False,
) -> None:
    """Cancel a batch. The answers so far are kept."""
    if data_dir is not None:
        batch = _cancel_in_folder(batch_id, data_dir, config, api_key, tenant)
    else:
        with Client(url, api_key) as client:
            batch = client.cancel_batch(batch_id, tenant=tenant)
    _print_batch(batch, as_json=as_json)


def _cancel_in_folder(
    batch_id: str, data_dir: Path, config: Path | None, api_key: str | None, tenant: str | None
) -> dict[str, Any]:
    """Cancel through the folder's running `dev`, or start a stack until the batch has stopped."""
    from queue_service.tools.local.stack import running_stack

    if not data_dir.expanduser().is_dir():
        raise CommandError(f"There is no data folder {data_dir}.")
    with running_stack(config, data_dir, None) as url, Client(url, api_key) as client:
        batch = client.cancel_batch(batch_id, tenant=tenant)
        deadline = time.monotonic() + _STOP_SECONDS
        while batch["status"] == "cancelling" and time.monotonic() < deadline:
            time.sleep(0.2)
            batch = client.get_batch(batch_id, tenant=tenant)
    return batch


def _row(batch: dict[str, Any]) -> tuple[Any, ...]:
    created = f"{datetime.fromtimestamp(batch['created_at'], UTC):%F %TZ}"
    counts = (batch["request_counts"][name] for name in ("total", "completed", "failed"))
    return (batch["id"], batch["status"], batch["model"], created, *counts)


def _print_batch(batch: dict[str, Any], *, as_json: bool) -> None:
    if as_json:
        print_json(batch)
        return
    counts = "{completed} completed and {failed} failed of {total}".format(
        **batch["request_counts"]
    )
    if (eta := (batch["progress"] or {}).get("eta_seconds")) is not None:
        counts += f", ETA {wording.duration(eta)}"
    print(f"{batch['id']} {batch['status']} ({counts})")
    if reason := batch["paused_reason"]:
        print(wording.printable(reason))
    for kind in ("output", "error"):
        if file_id := batch[f"{kind}_file_id"]:
            print(f"{kind} file: {file_id}")
    for problem in (batch["errors"] or {}).get("data", ()):
        place = f"line {problem['line']}: " if problem["line"] else ""
        print(wording.printable(f"{place}{problem['message']}"))
