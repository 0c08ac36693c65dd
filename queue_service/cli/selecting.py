"""The options that select requests, and the report of a bulk action."""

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


Everything = Annotated[bool, _flag("--all", None, "Select all of the tenant's requests.")]
DryRun = Annotated[bool, _flag("--dry-run", None, "Only count the matches, and change nothing.")]
OneId = Annotated[
    str | None,
    typer.Argument(metavar="ID", help="A request's id. For many, use a selector instead."),
]


def _criteria(
    status: Annotated[
        list[str] | None,
        _flag(
            "--status", "STATE", "Only requests in this state. Repeat it to match any of several."
        ),
    ] = None,
    model: Annotated[str | None, _flag("--model", "NAME", "Only requests for this model.")] = None,
    batch: Annotated[str | None, _flag("--batch", "ID", "Only lines of this batch.")] = None,
    custom_id: Annotated[
        str | None, _flag("--custom-id", "TEXT", "Only requests with this custom id.")
    ] = None,
    metadata: Annotated[
        list[str] | None,
        _flag(
            "--metadata",
            "KEY=VALUE",
            "Only requests with this metadata. Repeat it to require several.",
        ),
    ] = None,
    created_after: Annotated[
        str | None,
        _flag("--created-after", "TIME", f"Only requests created at or after this time, {_TIME}."),
    ] = None,
    created_before: Annotated[
        str | None, _flag("--created-before", "TIME", "Only requests created before this time.")
    ] = None,
) -> Criteria:
    """The selector options that were given. The service validates their values."""
    given = {
        "status": status or None,
        "model": model,
        "batch": batch,
        "custom_id": custom_id,
        "metadata": parse_metadata(metadata) if metadata else None,
        "created_after": created_after,
        "created_before": created_before,
    }
    return cast(Criteria, {name: value for name, value in given.items() if value is not None})


def with_selector(command: Callable[..., None]) -> Callable[..., None]:
    """Add the selector options to a command. It receives them together as its first argument."""
    flags = inspect.signature(_criteria).parameters
    _, *own = inspect.signature(command).parameters.values()

    def call(**given: Any) -> None:
        selector = _criteria(**{name: given.pop(name) for name in flags})
        command(selector, **given)

    # Typer reads a command's name, help and options from these.
    call.__name__, call.__doc__ = command.__name__, command.__doc__
    call.__signature__ = inspect.Signature([*flags.values(), *own])  # type: ignore[attr-defined]
    return call


def of_tenant(selector: Criteria, tenant: str | None) -> Criteria:
    return selector if tenant is None else {**selector, "tenant": tenant}


def check_one_or_many(request_id: str | None, selected: bool, dry_run: bool) -> None:
    if request_id is None and not selected:
        raise CommandError("Give a request's id, a selector such as --status failed, or --all.")
    if request_id is not None and (selected or dry_run):
        raise CommandError("An id names one request, so it takes no selector and no --dry-run.")


def working() -> Status:
    """A spinner, since an action on a million requests takes minutes."""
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


def parse_metadata(given: list[str]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for pair in given:
        key, equals, value = pair.partition("=")
        if not equals:
            raise CommandError(f"--metadata takes KEY=VALUE, not {wording.quoted(pair)}.")
        if pairs.setdefault(key, value) != value:
            raise CommandError(f"--metadata gives two values for {wording.quoted(key)}.")
    return pairs
