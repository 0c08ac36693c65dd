"""Check Postgres: the connection, the ledger, the server's settings, and the workers' leader."""

from collections.abc import Iterator

from queue_service.base import wording
from queue_service.ledger.db.database import (
    SCHEMA_VERSION,
    Database,
    LedgerUnavailableError,
    NoSessionError,
    open_database,
)
from queue_service.ledger.fleet import plans, settings_problems
from queue_service.ledger.stats import health, inspection
from queue_service.ledger.stats.inspection import ServerInfo
from queue_service.settings import Settings
from queue_service.settings.postgres import OLDEST_MAJOR
from queue_service.tools.doctor.findings import Finding, Findings, failed, listed, ok, warning

_SIGNAL_SECONDS = 3
_MIGRATE = "Run `queue-service migrate`."
_RISK_IF_OFF = {
    "fsync": "a power cut can corrupt the ledger",
    "full_page_writes": "a power cut can corrupt the ledger",
    "synchronous_commit": "a crash can undo results that were already delivered",
    "autovacuum": "the queue gets slower with every request",
}


async def check_postgres(settings: Settings) -> Findings:
    async with open_database(settings.postgres) as database:
        try:
            server = await inspection.server(database)
        except LedgerUnavailableError as error:
            yield failed("postgres", f"{error}.", "Check that it runs, and postgres.url.")
            return
        for finding in _check_server(server, is_pooled=database.is_pooled):
            yield finding
        yield await _check_notifications(database)
        yield _check_connections(settings, server, is_pooled=database.is_pooled)
        yield await _check_transactions(database)
        yield (ledger := await _check_ledger(database, server))
        if ledger.status != "failed":
            for problem in await settings_problems.read(database):
                yield warning("settings.live", problem, "Correct the file, or restart the process.")
            async for finding in _check_workers(database):
                yield finding


def _check_server(server: ServerInfo, *, is_pooled: bool) -> Iterator[Finding]:
    way = ", through a pooler" if is_pooled else ""
    reached = f"Reached version {server.major} as {server.role}, database {server.database}{way}."
    if server.major < OLDEST_MAJOR:
        yield failed("postgres", reached, f"Upgrade to {OLDEST_MAJOR} or later.")
    elif server.is_read_only:
        yield failed("postgres", f"{reached} It is read-only.", "Name the primary in postgres.url.")
    elif server.encoding != "UTF8":
        message = f"{reached} Its encoding is {server.encoding}, which can't hold every text."
        yield warning("postgres", message, "Use a database with ENCODING 'UTF8'.")
    else:
        yield ok("postgres", reached)
    for name in server.turned_off:
        message = f"{name} is off, so {_RISK_IF_OFF[name]}."
        yield warning("postgres.durability", message, f"Set {name} = on.")
    if not server.turned_off:
        yield ok("postgres.durability", "Commits reach the disk, and autovacuum is on.")


async def _check_notifications(database: Database) -> Finding:
    check = "postgres.listen"
    try:
        if await inspection.receives_notifications(database, _SIGNAL_SECONDS):
            return ok(check, "A notification arrives.")
    except NoSessionError as error:
        cause, _, remedy = str(error).partition(". ")
        return failed(check, f"{cause}.", f"{remedy}.")
    except LedgerUnavailableError as error:
        return failed(check, f"{error}.", "Check postgres.direct_url.")
    remedy = "postgres.url and postgres.direct_url must lead to the same database."
    return failed(check, f"A notification did not arrive within {_SIGNAL_SECONDS} s.", remedy)


def _check_connections(settings: Settings, server: ServerInfo, *, is_pooled: bool) -> Finding:
    replicas = sum(model.replicas.max for model in settings.models)
    pool = 0 if is_pooled else settings.postgres.pool_size
    # A replica's pool never holds more than four. Each process may also have a session.
    of_replicas = replicas * (min(pool, 4) + 1)
    of_workers = (settings.workers.intakes + 4) * (pool + 1)
    of_api = pool + min(pool, 1) + 1
    needed = of_replicas + of_workers + of_api
    beside = ", beside the pooler's" if is_pooled else ""
    message = (
        f"With the maximum of replicas ({replicas}) and one API, the service can open {needed} "
        f"connections{beside}. Postgres allows {server.connections}."
    )
    if needed <= server.connections:
        return ok("postgres.connections", message)
    other = "lower replicas.max" if is_pooled else "use PgBouncer"
    return warning("postgres.connections", message, f"Raise max_connections, or {other}.")


async def _check_transactions(database: Database) -> Finding:
    check = "postgres.transactions"
    oldest = await health.oldest_transaction(database)
    if oldest.seconds <= health.LONG_TRANSACTION_SECONDS:
        return ok(check, "This role sees no long-running transaction.")
    message = f"A transaction open for {wording.duration(oldest.seconds)} is blocking vacuum."
    remedy = f"Unless it is a backup, end it: pg_terminate_backend({oldest.pid})."
    return warning(check, message, remedy)


async def _check_ledger(database: Database, server: ServerInfo) -> Finding:
    check = "postgres.migrations"
    if not server.has_ledger:
        return failed(check, "The database has no ledger.", _MIGRATE)
    if denied := await inspection.denied(database):
        remedy = (
            "Grant it USAGE on the schema ledger and its sequences, and SELECT, INSERT, UPDATE "
            "and DELETE on its tables."
        )
        message = f"{server.role} lacks rights on {listed(denied)}."
        return failed("postgres.privileges", message, remedy)
    version = await inspection.version(database) or "0"
    message = f"The ledger is at version {version}, and this release at {SCHEMA_VERSION}."
    if version < SCHEMA_VERSION:
        return failed(check, message, _MIGRATE)
    if version > SCHEMA_VERSION:
        return warning(check, message, "Finish the upgrade, by installing the newer release.")
    return ok(check, f"The ledger is up to date, and {server.role} may use all of it.")


async def _check_workers(database: Database) -> Findings:
    if not await inspection.has_leader(database):
        message = (
            "No `workers` process is the leader, so nothing starts, scales or replaces the actors."
        )
        yield warning("workers", message, "Start `queue-service workers`, or read its log.")
        return
    yield ok("workers", "A `workers` process is the leader.")
    for model, plan in (await plans.read(database)).items():
        for cause in (*(pool.blocked_reason for pool in plan.pools), plan.rollout_error):
            if cause:
                yield warning("workers", f"{model}: {cause}", "See `queue-service status`.")
