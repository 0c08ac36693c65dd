"""`queue-service keys`: create, list and revoke API keys, directly in Postgres."""

import asyncio
import sys
from collections.abc import Awaitable, Callable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer
from pydantic import TypeAdapter, ValidationError

from queue_service.base import wording
from queue_service.base.validation import describe
from queue_service.cli.operator import DataDir, find_settings
from queue_service.cli.options import Command, CommandError, Config, Group, Json
from queue_service.cli.printing import print_json, print_table, say
from queue_service.protocol.status import timestamp
from queue_service.settings.models import Name

if TYPE_CHECKING:
    from queue_service.ledger.auth.keys import ApiKey
    from queue_service.ledger.db.database import Database

T = TypeVar("T")

MAX_NAME_CHARACTERS = 200

app = typer.Typer(cls=Group, help="Create, list and revoke API keys.", no_args_is_help=True)


@app.command(cls=Command)
def create(
    tenant: Annotated[
        str, typer.Argument(help="The tenant that owns the key. It need not be in the settings.")
    ],
    admin: Annotated[
        bool,
        typer.Option(
            "--admin", help="Allow it to see the fleet and all usage, and pause any work."
        ),
    ] = False,
    name: Annotated[str | None, typer.Option(help="A note on what the key is for.")] = None,
    config: Config = None,
    data_dir: DataDir = None,
    as_json: Json = False,
) -> None:
    """Create an API key and print it.

    Only its hash is stored, so it can't be shown again.
    """
    from queue_service.ledger.auth import keys

    _check_tenant(tenant)
    if name is not None and not (name.isprintable() and len(name) <= MAX_NAME_CHARACTERS):
        raise CommandError(f"--name takes up to {MAX_NAME_CHARACTERS} printable characters.")
    try:
        secret, key = _on_ledger(
            config, data_dir, lambda database: keys.create(database, tenant, admin=admin, name=name)
        )
    except keys.TooManyKeysError as error:
        raise CommandError(str(error)) from None
    if as_json:
        print_json({"key": secret} | _document(key))
        return
    say(f"Created {key.id} for the tenant {tenant}. It is shown only this once.")
    print(secret)


@app.command("list", cls=Command)
def list_keys(
    tenant: Annotated[str | None, typer.Argument(help="List only this tenant's keys.")] = None,
    config: Config = None,
    data_dir: DataDir = None,
    as_json: Json = False,
) -> None:
    """List API keys, oldest first, including revoked ones."""
    from queue_service.ledger.auth import keys

    if tenant is not None:
        _check_tenant(tenant)
    found = _on_ledger(config, data_dir, lambda database: keys.listed(database, tenant))
    if as_json:
        print_json({"data": [_document(key) for key in found]})
        return
    headings = ("id", "tenant", "admin", "hint", "created", "revoked", "name")
    print_table(headings, map(_row, found))


@app.command(cls=Command)
def revoke(
    which: Annotated[
        str,
        typer.Argument(
            metavar="KEY", help="The key's id, the key itself, or - for standard input."
        ),
    ],
    config: Config = None,
    data_dir: DataDir = None,
    as_json: Json = False,
) -> None:
    """Permanently revoke an API key.

    Its requests belong to the tenant, and are not affected.
    """
    from queue_service.ledger.auth import keys

    given = (
        sys.stdin.buffer.read(1000).decode(errors="replace") if which == "-" else which
    ).strip()
    if (key := _on_ledger(config, data_dir, lambda database: keys.revoke(database, given))) is None:
        # Don't echo the argument: it may be a real key with one typo.
        raise CommandError("There is no such key. `queue-service keys list` shows the ids.")
    if as_json:
        print_json(_document(key))
    else:
        print(wording.printable(f"Revoked {key.id} of the tenant {key.tenant}."))


def _check_tenant(tenant: str) -> None:
    try:
        TypeAdapter(Name).validate_python(tenant)
    except ValidationError as error:
        raise CommandError(f"TENANT: {describe(error.errors()[0], tenant)}") from None


def _on_ledger(
    config: Path | None, data_dir: Path | None, step: Callable[["Database"], Awaitable[T]]
) -> T:
    from queue_service.ledger.db.database import LedgerUnavailableError, open_database

    settings = find_settings(config, data_dir)
    if settings.auth == "none":
        say("These settings have `auth: none`, under which keys are ignored.")

    async def run() -> T:
        async with open_database(settings.postgres) as database:
            return await step(database)

    try:
        return asyncio.run(run())
    except LedgerUnavailableError as error:
        raise CommandError(
            f"{error}. Check the setting postgres.url, or give the --data-dir of a running `dev`."
        ) from None


def _document(key: "ApiKey") -> dict[str, Any]:
    times = {"created_at": timestamp(key.created_at), "revoked_at": timestamp(key.revoked_at)}
    return asdict(key) | times


def _row(key: "ApiKey") -> tuple[str | None, ...]:
    times = (f"{time:%F %TZ}" if time else None for time in (key.created_at, key.revoked_at))
    return (key.id, key.tenant, "yes" if key.admin else None, key.hint, *times, key.name)
