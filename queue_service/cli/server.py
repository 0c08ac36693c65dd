"""The production commands, which run on an existing Kafka, Postgres and Ray."""

import asyncio
import os
import signal
import socket
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated

import typer

from queue_service.cli.options import CommandError, Config
from queue_service.settings import load_settings
from queue_service.settings.live import LiveSettings


def api(
    config: Config = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="The port, or 0 for a free one.")
    ] = 8000,
    allow_unauthenticated: Annotated[
        bool,
        typer.Option(
            "--allow-unauthenticated", help="Allow a non-loopback --host with `auth: none`."
        ),
    ] = False,
) -> None:
    """Serve the REST API."""
    live = _prepare(config, "api")
    import structlog

    from queue_service.api.app import Server

    loopback_only = live.current.auth == "none" and not allow_unauthenticated
    listener = _listen(host, port, loopback_only=loopback_only)
    structlog.get_logger().info("the API is listening", host=host, port=listener.getsockname()[1])
    # Once uvicorn has stopped, it raises the signal again, which would skip Python's exit hooks.
    signal.signal(signal.SIGTERM, _flush_and_end)
    Server(live).run([listener])


def workers(
    config: Config = None,
    drain_on_exit: Annotated[
        bool, typer.Option("--drain-on-exit", help="On exit, also drain and stop the Ray actors.")
    ] = False,
) -> None:
    """Run and supervise intake, the replicas and delivery on Ray."""
    live = _prepare(config, "workers")
    # Ray reads these at import. By default it deduplicates actors' log lines, and its prefixes
    # would break JSON logs.
    os.environ.setdefault("RAY_DEDUP_LOGS", "0")
    if live.current.logs.format == "json":
        os.environ.setdefault("RAY_DISABLE_WORKER_LOG_PREFIX", "1")
        os.environ.setdefault("RAY_COLOR_PREFIX", "0")
    import structlog

    from queue_service.consumers.workers import RayLostError, run_workers

    try:
        run_workers(live, drain_on_exit=drain_on_exit)
    except RayLostError as error:
        structlog.get_logger().error("stopping", cause=str(error))
        # Ray's exit hook would wait for the cluster that is gone.
        os._exit(1)


def migrate(config: Config = None) -> None:
    """Create or upgrade the ledger's tables, and create the Kafka topics."""
    settings = load_settings(config)
    from queue_service.consumers.intake.offsets import record_source_starts
    from queue_service.kafka.errors import KafkaUnavailableError
    from queue_service.kafka.topics import create_topics
    from queue_service.ledger.db import schema
    from queue_service.ledger.db.database import LedgerUnavailableError
    from queue_service.telemetry.logs import configure_logging

    configure_logging(settings.logs, role="migrate")
    try:
        asyncio.run(schema.migrate(settings.postgres))
        print("The ledger is up to date.")
        if settings.kafka.create_topics:
            asyncio.run(create_topics(settings.kafka))
            print("The topics exist.")
        asyncio.run(record_source_starts(settings))
    except LedgerUnavailableError as error:
        raise CommandError(f"{error}. Check postgres.url, and any postgres.direct_url.") from None
    except KafkaUnavailableError as error:
        raise CommandError(f"{error}. Check the settings under kafka.") from None


def _prepare(config: Path | None, role: str) -> LiveSettings:
    from queue_service.telemetry import startup
    from queue_service.telemetry.logs import configure_logging
    from queue_service.tools.local.processes import MARK

    # Loading the settings can log, so logging is first set up with its defaults.
    configure_logging(role=role)
    live = LiveSettings.following(lambda on_read: load_settings(config, on_read=on_read))
    # These take a restart to change, so they stay as they are resolved here.
    live.current = startup.resolve(live.current, os.environ, is_local=MARK in os.environ)
    startup.start(live.current, role)
    return live


def _flush_and_end(number: int, _frame: object) -> None:
    from queue_service.telemetry import startup

    startup.stop()
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)


def _listen(host: str, port: int, *, loopback_only: bool) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if loopback_only and not ip_address(address[0]).is_loopback:
            raise CommandError(
                f"With `auth: none`, anyone who reaches {host} can submit and read every request. "
                "Set `auth: keys`, or pass --allow-unauthenticated if a proxy checks the callers."
            )
        return socket.create_server(address, family=family, backlog=2048)
    except OSError as error:
        raise CommandError(f"Can't listen on {host}:{port}: {error.strerror}.") from None
