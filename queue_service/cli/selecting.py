"""The selector's flags, and how a command reports on many requests."""

import sys
from typing import Annotated, Any, cast

import typer
from rich.console import Console
from rich.status import Status

from queue_service import wording
from queue_service.cli.options import CommandError
from queue_service.cli.printing import print_json
from queue_service.sdk.selecting import Criteria
from queue_service.selector import BulkResult

_TIME = "such as 2027-01-04T09:30:00Z"
_DONE = {"cancel": "cancelled", "retry": "retried", "erase": "erased"}


def _flag(name: str, metavar: str | None, text: str) -> Any:
    return typer.Option(name, metavar=metavar, help=text, rich_help_panel="Selector")


States = Annotated[list[str] | None, _flag("--status", "STATE", "Repeat it for any of several.")]
OfModel = Annotated[str | None, _flag("--model", "NAME", "Those of one model.")]
OfBatch = Annotated[str | None, _flag("--batch", "ID", "Those of one batch.")]
OfCustomId = Annotated[str | None, _flag("--custom-id", "TEXT", "Those with this label.")]
Metadata = Annotated[
    list[str] | None, _flag("--metadata", "KEY=VALUE", "Repeat it for all of several.")
]
CreatedAfter = Annotated[str | None, _flag("--created-after", "TIME", f"From a time, {_TIME}.")]
CreatedBefore = Annotated[str | None, _flag("--created-before", "TIME", "Until a time.")]
Everything = Annotated[bool, _flag("--all", None, "Every request of the tenant.")]
DryRun = Annotated[bool, _flag("--dry-run", None, "Count them, and change nothing.")]
OneId = Annotated[
    str | None, typer.Argument(metavar="ID", help="One request. For many, give a selector.")
]


def criteria(
    status: list[str] | None,
    model: str | None,
    batch: str | None,
    custom_id: str | None,
    metadata: list[str] | None,
    created_after: str | None,
    created_before: str | None,
) -> Criteria:
    """The flags that were given. The service checks their values."""
    given = {
        "status": status or None,
        "model": model,
        "batch": batch,
        "custom_id": custom_id,
        "metadata": pairs(metadata) if metadata else None,
        "created_after": created_after,
        "created_before": created_before,
    }
    return cast(Criteria, {name: value for name, value in given.items() if value is not None})


def check_one_or_many(request_id: str | None, selected: bool, dry_run: bool) -> None:
    if request_id is None and not selected:
        raise CommandError("Give a request's id, a selector such as --status failed, or --all.")
    if request_id is not None and (selected or dry_run):
        raise CommandError("An id names one request, so it takes no selector and no --dry-run.")


def working() -> Status:
    """A million requests take minutes, in which a terminal should show that something goes on."""
    return Console(stderr=True).status("Working")


def report(result: BulkResult, *, as_json: bool) -> None:
    if as_json:
        print_json(result)
    else:
        print(f"{result.count} {'would be ' if result.dry_run else ''}{_DONE[result.action]}")
        for reason in result.skipped:
            line = f"{reason.count} skipped ({reason.code}), such as {reason.id}: {reason.message}"
            print(wording.printable(line))
    if result.intake_behind:
        sys.stdout.flush()
        raise CommandError(
            "Intake is behind or Kafka is down, so any requests still on Kafka were left out. "
            "Run this again when intake has caught up."
        )


def pairs(given: list[str]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for pair in given:
        key, equals, value = pair.partition("=")
        if not equals:
            raise CommandError(f"--metadata takes KEY=VALUE, not {wording.quoted(pair)}.")
        if pairs.setdefault(key, value) != value:
            raise CommandError(f"--metadata gives two values for {wording.quoted(key)}.")
    return pairs
