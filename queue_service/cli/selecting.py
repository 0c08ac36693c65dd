"""The selector's flags, and how a command reports on many requests."""

import inspect
import sys
from collections.abc import Callable
from typing import Annotated, Any, cast

import typer
from rich.console import Console
from rich.status import Status

from queue_service.base import wording
from queue_service.cli.options import CommandError
from queue_service.cli.printing import print_json
from queue_service.protocol.selector import BulkResult
from queue_service.sdk.selecting import Criteria

_TIME = "such as 2027-01-04T09:30:00Z"
_DONE = {"cancel": "cancelled", "retry": "retried", "erase": "erased"}


def _flag(name: str, metavar: str | None, text: str) -> Any:
    return typer.Option(name, metavar=metavar, help=text, rich_help_panel="Selector")


Everything = Annotated[bool, _flag("--all", None, "Every request of the tenant.")]
DryRun = Annotated[bool, _flag("--dry-run", None, "Count them, and change nothing.")]
OneId = Annotated[
    str | None, typer.Argument(metavar="ID", help="One request. For many, give a selector.")
]


def _criteria(
    status: Annotated[
        list[str] | None, _flag("--status", "STATE", "Repeat it for any of several.")
    ] = None,
    model: Annotated[str | None, _flag("--model", "NAME", "Those of one model.")] = None,
    batch: Annotated[str | None, _flag("--batch", "ID", "Those of one batch.")] = None,
    custom_id: Annotated[str | None, _flag("--custom-id", "TEXT", "Those with this label.")] = None,
    metadata: Annotated[
        list[str] | None, _flag("--metadata", "KEY=VALUE", "Repeat it for all of several.")
    ] = None,
    created_after: Annotated[
        str | None, _flag("--created-after", "TIME", f"From a time, {_TIME}.")
    ] = None,
    created_before: Annotated[
        str | None, _flag("--created-before", "TIME", "Until a time.")
    ] = None,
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


def with_selector(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the selector's flags, which reach it as its first argument."""
    flags = inspect.signature(_criteria).parameters
    _, *own = inspect.signature(command).parameters.values()

    def call(**given: Any) -> None:
        selector = _criteria(**{name: given.pop(name) for name in flags})
        command(selector, **given)

    # Typer reads a command's name, help and options from these.
    call.__name__, call.__doc__ = command.__name__, command.__doc__
    call.__signature__ = inspect.Signature([*flags.values(), *own])  # type: ignore[attr-defined]
    return call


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
        would = "would be " if result.dry_run else ""
        for batch_id in result.stopped_batches:
            print(f"{batch_id} {would}stopped")
        # A batch whose file is still being checked has no lines to count.
        if result.count or not result.stopped_batches:
            print(f"{result.count} {would}{_DONE[result.action]}")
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
