"""The five parts together: the order in which they start and stop."""

import asyncio
import json
import os
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from queue_service.settings import Settings
from queue_service.settings.kafka import PLAIN_TEXT
from queue_service.tools.local import StackError, configuration, say, supervisor
from queue_service.tools.local.children import Children, Command
from queue_service.tools.local.downloads import download_programs, download_weights
from queue_service.tools.local.folder import write_private
from queue_service.tools.local.kafka import Kafka
from queue_service.tools.local.models import ModelWatch
from queue_service.tools.local.own_key import provide_own_key
from queue_service.tools.local.postgres import Postgres
from queue_service.tools.local.ray_head import RayHead
from queue_service.tools.local.services import Api, Workers, service_command

LOOK_SECONDS = 0.25
UNREADY_SECONDS = 60


class Parts:
    def __init__(self, children: Children, settings: Settings, port: int) -> None:
        self._children = children
        self._settings = settings
        self.kafka = Kafka(children)
        self.postgres = Postgres(children)
        self.ray = RayHead(children)
        self._settings_file = configuration.write(
            settings,
            children.folder,
            kafka={
                **PLAIN_TEXT,
                "bootstrap_servers": self.kafka.servers,
                "create_topics": True,
                "replication_factor": 1,
            },
            postgres={"url": self.postgres.url, "direct_url": None},
            ray={"address": self.ray.address},
        )
        self.api = Api(children, self._settings_file, port)
        self.workers = Workers(children, self._settings_file, self.ray, settings.workers.drain)
        self.models = ModelWatch(self.api, settings)
        self._all = [self.kafka, self.postgres, self.ray, self.api, self.workers]
        self._has_started = False

    async def start(self) -> None:
        """Start each part as soon as what it needs is there, and wait for the models."""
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

    async def keep(self, on_change: Callable[[], None]) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self.models.watch())
            for part in self._all:
                tied_to = self.ray if part is self.workers else None
                group.create_task(supervisor.keep(part, on_change, tied_to))

    def stop(self, hurried: Callable[[], bool]) -> None:
        can_drain = self._has_started and self.ray.is_running
        supervisor.stop([self.api, self.workers], lambda: hurried() or not can_drain)
        supervisor.stop([self.ray, self.kafka, self.postgres])

    def write_ready_file(self, config: Path | None) -> None:
        pids = {part.name: part.child.pid for part in self._all if part.child}
        facts: dict[str, Any] = {
            "url": self.api.url,
            "kafka": self.kafka.servers,
            "postgres": self.postgres.url,
            "ray": self.ray.address,
            "ray_env": self.ray.env,
            "config": config and str(config.resolve()),
            "pids": pids | {"dev": os.getpid()},
        }
        write_private(self._children.folder.ready_file, json.dumps(facts, indent=2) + "\n")

    async def start_storage(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self.kafka.start())
            group.create_task(self.postgres.start())
        migrate = Command(service_command("migrate", self._settings_file))
        await self._children.run("migrate", migrate, "Can't create the tables and topics.")
        if self._settings.auth == "keys":
            self.api.key = await provide_own_key(self._children.folder, self.postgres.url)
        say("Starting the API and the workers")

    async def _fetch_weights(self) -> None:
        """Where that fails, the other models can run, and this one's replicas try again."""
        self.models.without_weights.update(
            await download_weights(self._children, self._settings, self._settings_file, patience=30)
        )

    async def _wait_for_models(self) -> None:
        """For as long as they take to load, while all else is well."""
        well_at = time.monotonic()
        while True:
            if dead := next((part for part in self._all if not part.is_running), None):
                raise dead.failure("stopped during the start")
            if await self.api.get("/readyz"):
                well_at = time.monotonic()
                if await self.models.look(self._children.pids(self.ray.name)):
                    return
            elif time.monotonic() > well_at + UNREADY_SECONDS:
                raise self.api.failure("is not ready")
            await asyncio.sleep(LOOK_SECONDS)


async def _after(needs: list[asyncio.Task[None]], start: Callable[[], Awaitable[None]]) -> None:
    for need in needs:
        await need
    await start()
