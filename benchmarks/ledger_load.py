"""A Postgres of its own for a benchmark, and a quick way to give a ledger a backlog."""

import asyncio
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from uuid import uuid4

import asyncpg

from queue_service.acceptance.rules import Arrival, accept
from queue_service.ledger.db import schema
from queue_service.ledger.db.database import Database, open_database
from queue_service.ledger.queue import admission
from queue_service.protocol import ids
from queue_service.settings import PostgresSettings, parse_settings
from queue_service.tools.local import supervisor
from queue_service.tools.local.children import children_of
from queue_service.tools.local.folder import DataFolder
from queue_service.tools.local.postgres import Postgres

_GROUP = 2000


@contextmanager
def running_postgres(data: Path | None = None) -> Iterator[str]:
    """The URL of a server like `dev`'s, in a new data folder unless one is given."""
    with (
        tempfile.TemporaryDirectory() as folder,
        children_of(DataFolder(data or Path(folder))) as children,
    ):
        postgres = Postgres(children)
        try:
            asyncio.run(postgres.start())
            yield postgres.url
        finally:
            supervisor.stop([postgres])


@asynccontextmanager
async def new_ledger(server: str) -> AsyncIterator[Database]:
    name = f"ledger_{uuid4().hex}"
    connection = await asyncpg.connect(server)
    await connection.execute(f"CREATE DATABASE {name}")
    await connection.close()
    async with ledger_at(urlsplit(server)._replace(path=f"/{name}").geturl()) as database:
        yield database


@asynccontextmanager
async def ledger_at(url: str) -> AsyncIterator[Database]:
    settings = PostgresSettings.model_validate({"url": url})
    await schema.migrate(settings)
    async with open_database(settings) as database:
        yield database


async def fill(
    database: Database, tenant: str, count: int, model: str = "chat", **fields: Any
) -> None:
    """Admit copies of one envelope as intake would, had they come in arrays."""
    settings = parse_settings({"models": [{"name": model, "engine": "simulated"}]})
    arrival = Arrival(tenant, datetime.now(UTC), ids.fresh(), in_array=True)
    request = accept({"prompt": "Why is the sky blue?"} | fields, arrival, settings)
    for start in range(0, count, _GROUP):
        group = [replace(request, id=ids.fresh()) for _ in range(min(_GROUP, count - start))]
        await admission.admit(database, group, {})


@asynccontextmanager
async def vacuum_held_back(database: Database) -> AsyncIterator[None]:
    """Keep a snapshot open, as a backup or a long report does."""
    async with database.session() as connection:
        await connection.execute("SET idle_in_transaction_session_timeout = 0")
        await connection.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; TABLE ledger.flows")
        yield
