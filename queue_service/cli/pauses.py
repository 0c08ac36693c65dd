"""The commands that pause and resume work."""

from collections.abc import Iterable
from typing import Annotated, cast

import typer

from queue_service.base import wording
from queue_service.cli.options import ApiKey, CommandError, Json, Model, Url
from queue_service.cli.printing import print_json, print_table
from queue_service.protocol.pauses import Pause
from queue_service.sdk.client import Client
from queue_service.sdk.pauses import PauseScope

Tenant = Annotated[
    str | None,
    typer.Option(help="The tenant. An admin key defaults to all tenants, except with --batch."),
]
Source = Annotated[str | None, typer.Option(help="A Kafka topic that requests are read from.")]
Batch = Annotated[str | None, typer.Option(help="A batch's id.")]
Everything = Annotated[
    bool, typer.Option("--all", help="All of the tenant's work; with an admin key, everyone's.")
]


def pause(
    url: Url = None,
    api_key: ApiKey = None,
    tenant: Tenant = None,
    model: Model = None,
    source: Source = None,
    batch: Batch = None,
    everything: Everything = False,
    as_json: Json = False,
) -> None:
    """Pause matching work.

    Its requests are still accepted, but don't start. Running requests finish.
    """
    names = _names(everything, tenant=tenant, model=model, source=source, batch=batch)
    with Client(url, api_key) as client:
        created = client.pause(**names)
    if as_json:
        print_json(created)
    else:
        print(wording.printable(f"Paused {created.subject}: {created.unfinished} unfinished."))


def resume(
    url: Url = None,
    api_key: ApiKey = None,
    tenant: Tenant = None,
    model: Model = None,
    source: Source = None,
    batch: Batch = None,
    everything: Everything = False,
    as_json: Json = False,
) -> None:
    """Remove the pause that was created with the same options."""
    names = _names(everything, tenant=tenant, model=model, source=source, batch=batch)
    with Client(url, api_key) as client:
        outcome = client.resume(**names)
    if as_json:
        print_json(outcome)
    else:
        print(wording.printable(outcome.message))


def pauses(url: Url = None, api_key: ApiKey = None, as_json: Json = False) -> None:
    """List the pauses that affect your tenant.

    An admin key lists those of all tenants.
    """
    with Client(url, api_key) as client:
        found = client.pauses()
    if as_json:
        print_json({"data": [one.model_dump(mode="json") for one in found]})
    else:
        print_pauses(found)


def print_pauses(found: Iterable[Pause]) -> None:
    rows = (
        (p.subject, "admin" if p.by_admin else "tenant", f"{p.created_at:%F %TZ}", p.unfinished)
        for p in found
    )
    print_table(("paused", "by", "since", "unfinished"), rows)


def _names(everything: bool, **flags: str | None) -> PauseScope:
    given = {name: value for name, value in flags.items() if value is not None}
    if not (given or everything):
        raise CommandError("Give any of --tenant, --model, --source and --batch, or give --all.")
    return cast(PauseScope, given | {"all": everything})
