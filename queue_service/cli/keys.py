"""`queue-service keys`: create, list and revoke API keys, directly in Postgres."""

import asyncio
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer
from pydantic import AfterValidator, TypeAdapter, ValidationError

from queue_service.base import wording
from queue_service.base.validation import describe
from queue_service.cli.operator import DataDir, find_settings
from queue_service.cli.options import Command, CommandError, Config, Group, Json
from queue_service.cli.printing import print_json, print_table, say
from queue_service.protocol.status import timestamp
from queue_service.settings.durations import Retention
from queue_service.settings.models import Name

if TYPE_CHECKING:
    from queue_service.ledger.auth.keys import ApiKey
    from queue_service.ledger.db.database import Database

T = TypeVar("T")

app = typer.Typer(cls=Group, help="Create, list and revoke API keys.", no_args_is_help=True)


@app.command(cls=Command)
def create(
    tenant: Annotated[
        str, typer.Argument(help="The tenant that owns the key. It need not be in the settings.")
    ],
    admin: Annotated[
        bool,
        typer.Option("--admin", help="Let it act on every tenant, and create keys."),
    ] = False,
    name: Annotated[str | None, typer.Option(help="A note on what the key is for.")] = None,
    expires_in: Annotated[
        str | None, typer.Option(metavar="TIME", help="How long it works, such as 90d or 12h.")
    ] = None,
    config: Config = None,
    data_dir: DataDir = None,
    as_json: Json = False,
) -> None:
    """Create an API key and print it.

    Only its hash is stored, so it can't be shown again.
    """
    from queue_service.ledger.auth import keys

    _checked("TENANT", Name, tenant)
    options = {
        "admin": admin,
        "name": _checked("--name", Annotated[str, AfterValidator(keys.check_name)] | None, name),
        "expires_in": _checked("--expires-in", Retention | None, expires_in),
    }
    try:
        secret, key = _on_ledger(
            config, data_dir, lambda database: _create(database, tenant, options)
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
    """List API keys, oldest first, including revoked and expired ones."""
    from queue_service.ledger.auth import keys

    if tenant is not None:
        _checked("TENANT", Name, tenant)
    found = _on_ledger(config, data_dir, lambda database: keys.listed(database, tenant))
    if as_json:
        print_json({"data": [_document(key) for key in found]})
        return
    headings = ("id", "tenant", "admin", "hint", "created", "expires", "revoked", "name")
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
    if which == "-":
        which = sys.stdin.buffer.read(1000).decode(errors="replace")
    if (
        key := _on_ledger(config, data_dir, lambda database: _revoke(database, which.strip()))
    ) is None:
        # Don't echo the argument: it may be a real key with one typo.
        raise CommandError("There is no such key. `queue-service keys list` shows the ids.")
    if as_json:
        print_json(_document(key))
    else:
        print(wording.printable(f"Revoked {key.id} of the tenant {key.tenant}."))


def _checked(option: str, kind: Any, given: str | None) -> Any:
    try:
        return TypeAdapter(kind).validate_python(given)
    except ValidationError as error:
        raise CommandError(f"{option}: {describe(error.errors()[0], given)}") from None


async def _create(
    database: "Database", tenant: str, options: dict[str, Any]
) -> tuple[str, "ApiKey"]:
    from queue_service.ledger.auth import audit, keys

    entry = await audit.begin(database, None, "queue-service keys create", tenant, options)
    secret, key = await keys.create(database, tenant, **options)
    await _record_outcome(database, entry, key, options)
    return secret, key


async def _revoke(database: "Database", id_or_secret: str) -> "ApiKey | None":
    from queue_service.ledger.auth import audit, keys

    entry = await audit.begin(database, None, "queue-service keys revoke", None, {})
    key = await keys.revoke(database, id_or_secret)
    await _record_outcome(database, entry, key, {})
    return key


async def _record_outcome(
    database: "Database", entry: int, key: "ApiKey | None", details: dict[str, Any]
) -> None:
    from queue_service.ledger.auth import audit
    from queue_service.ledger.db.database import LedgerUnavailableError

    # A new key's secret must be printed even if this fails.
    with suppress(LedgerUnavailableError):
        if key:
            await audit.finish(database, entry, key.tenant, 200, details | {"id": key.id})
        else:
            await audit.finish(database, entry, None, 404, details)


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
    times = ("created_at", "expires_at", "revoked_at")
    return asdict(key) | {name: timestamp(getattr(key, name)) for name in times}


def _row(key: "ApiKey") -> tuple[str | None, ...]:
    times = (
        f"{time:%F %TZ}" if time else None
        for time in (key.created_at, key.expires_at, key.revoked_at)
    )
    return (key.id, key.tenant, "yes" if key.admin else None, key.hint, *times, key.name)
