"""The stack's five components, and the order in which they start and stop."""

import asyncio
import json
import os
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from queue_service.base import wording
from queue_service.ledger.fleet.settings_problems import follow_settings
from queue_service.settings import Settings
from queue_service.settings.kafka import PLAIN_TEXT
from queue_service.settings.live import LiveSettings
from queue_service.tools.local import StackError, configuration, say, supervisor
from queue_service.tools.local.api_key import provide_own_key
from queue_service.tools.local.children import Children, Command
from queue_service.tools.local.downloads import download_programs, download_weights
from queue_service.tools.local.folder import write_private
from queue_service.tools.local.kafka import Kafka
from queue_service.tools.local.model_status import ModelMonitor
from queue_service.tools.local.postgres import Postgres
from queue_service.tools.local.ray_head import RayHead
from queue_service.tools.local.services import Api, Workers, service_command

READY_POLL_SECONDS = 0.25
UNREADY_SECONDS = 60


class Components:
    """Kafka, Postgres, Ray, the API and the workers of one local stack."""

    def __init__(self, children: Children, settings: Settings, port: int) -> None:
        self._children = children
        self._settings = settings
        self.kafka = Kafka(children)
        self.postgres = Postgres(children)
        self.ray = RayHead(children)
        self._settings_file = self._write_settings()
        self.api = Api(children, self._settings_file, port)
        self.workers = Workers(children, self._settings_file, self.ray, settings.workers.drain)
        self.models = ModelMonitor(self.api, settings)
        self._all = [self.kafka, self.postgres, self.ray, self.api, self.workers]
        self._has_started = False

    async def start(self) -> None:
        """Start each component as soon as its dependencies are up, then wait for the models."""
        say(f"Starting Kafka, Postgres and Ray, with their data in {self._children.folder.path}")
        async with asyncio.TaskGroup() as group:
            ray = group.create_task(self.ray.start())
            weights = group.create_task(self._fetch_weights())
            if missing := await download_programs(self._children, self._children.folder):
                await weights
                raise StackError(f"Can't start without {' and '.join(missing)}.")
            storage = group.create_task(self.start_storage())
            group.create_task(_after([storage], self.api.start))
            group.create_task(_after([storage, ray, weights], self.workers.start))
        await self._wait_for_models()
        self._has_started = True

    async def supervise(self, on_change: Callable[[], None]) -> None:
        """Restart components that die, and report changes in the models, until cancelled."""
        async with asyncio.TaskGroup() as group:
            group.create_task(self.models.watch())
            for component in self._all:
                tied_to = self.ray if component is self.workers else None
                group.create_task(supervisor.supervise(component, on_change, tied_to))

    def stop(self, hurried: Callable[[], bool]) -> None:
        can_drain = self._has_started and self.ray.is_running
        supervisor.stop([self.api, self.workers], lambda: hurried() or not can_drain)
        supervisor.stop([self.ray, self.kafka, self.postgres])

    def write_ready_file(self, config: Path | None) -> None:
        """Write dev.json, which tells other commands where the stack is."""
        pids = {component.name: component.child.pid for component in self._all if component.child}
        info: dict[str, Any] = {
            "url": self.api.url,
            "kafka": self.kafka.servers,
            "postgres": self.postgres.url,
            "ray": self.ray.address,
            "ray_env": self.ray.env,
            "config": config and str(config.resolve()),
            "pids": pids | {"dev": os.getpid()},
        }
        write_private(self._children.folder.ready_file, json.dumps(info, indent=2) + "\n")

    async def start_storage(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self.kafka.start())
            group.create_task(self.postgres.start())
        migrate = Command(service_command("migrate", self._settings_file))
        await self._children.run("migrate", migrate, "Can't create the tables and topics.")
        if self._settings.auth == "keys":
            self.api.key = await provide_own_key(self._children.folder, self.postgres)
        say("Starting the API and the workers")

    async def follow(self, live: LiveSettings) -> None:
        """Pass each change of the user's settings on to the API and the workers."""

        def apply() -> None:
            if live.current != self._settings:
                self._settings = live.current
                self._write_settings()
                self.models.apply(live.current)
            say(wording.printable(live.problem or "The changed settings hold."))

        async with self.postgres.open_ledger() as database:
            await follow_settings(live, database, "dev", apply)

    def _write_settings(self) -> Path:
        return configuration.write(
            self._settings,
            self._children.folder,
            kafka={
                **PLAIN_TEXT,
                "bootstrap_servers": self.kafka.servers,
                "create_topics": True,
                "replication_factor": 1,
            },
            postgres={"url": self.postgres.url, "direct_url": None},
            ray={"address": self.ray.address},
        )

    async def _fetch_weights(self) -> None:
        """Download weights. If one model's fail, the others run and its replicas retry."""
        self.models.without_weights.update(
            await download_weights(
                self._children, self._settings, self._settings_file, retry_seconds=30
            )
        )

    async def _wait_for_models(self) -> None:
        """Wait for the models to load, with no time limit while the components are healthy."""
        healthy_at = time.monotonic()
        while True:
            for component in self._all:
                if not component.is_running:
                    raise component.failure("stopped during the start")
            if await self.api.get("/readyz"):
                healthy_at = time.monotonic()
                if await self.models.poll(self._children.pids(self.ray.name)):
                    return
            elif time.monotonic() > healthy_at + UNREADY_SECONDS:
                raise self.api.failure("is not ready")
            await asyncio.sleep(READY_POLL_SECONDS)


async def _after(needs: list[asyncio.Task[None]], start: Callable[[], Awaitable[None]]) -> None:
    for need in needs:
        await need
    await start()
