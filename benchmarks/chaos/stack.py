"""A stack of our own, built from `dev`'s parts. The service reaches its servers through relays."""

import asyncio
import base64
import contextlib
import json
import os
import secrets
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock
from urllib.parse import urlsplit

from benchmarks.chaos import snapshot, workload
from benchmarks.chaos.components import ActorPids, Relay, RelayedKafka, TidyRayHead
from queue_service.settings import Settings
from queue_service.settings.service import WebhookSettings, WorkerSettings
from queue_service.tools.local import StackError, configuration, ports, supervisor
from queue_service.tools.local.children import Children, Command, children_of
from queue_service.tools.local.folder import DataFolder
from queue_service.tools.local.ports import HOST
from queue_service.tools.local.postgres import Postgres
from queue_service.tools.local.services import Api, Workers, service_command
from queue_service.tools.local.supervisor import Component

DEFAULT_LEASE = WorkerSettings().lease


@dataclass(frozen=True, slots=True)
class Shape:
    replicas: int = 3
    inline_replicas: int = 2
    lease: float = DEFAULT_LEASE
    engine_slots: int = 128
    retention: float | None = None
    """Set in a soak."""
    broken_fence: str | None = None

    @property
    def slots(self) -> dict[str, int]:
        replicas = {
            workload.CHILD_MODEL: self.replicas,
            workload.INLINE_MODEL: self.inline_replicas,
        }
        return {model: count * self.engine_slots for model, count in replicas.items() if count}


class Stack:
    def __init__(self, children: Children, shape: Shape) -> None:
        self.children = children
        self.shape = shape
        self.traces = children.folder.subfolder("traces")
        self.keys: dict[str, str] = {}
        self.secrets = {tenant: _webhook_secret() for tenant in workload.TENANTS}
        self.kafka = RelayedKafka(children, fixed_heap=shape.retention is not None)
        self.postgres = Postgres(children)
        self.ray = TidyRayHead(children)
        self.actor_pids = ActorPids(children, self.ray)
        port = urlsplit(self.postgres.url).port or 0
        self.relays = {"kafka": self.kafka.relay, "postgres": Relay(children, "postgres", port)}
        self.settings = Settings.model_validate(self._settings())
        self._file = configuration.write(
            self.settings,
            children.folder,
            kafka={"bootstrap_servers": f"{HOST}:{self.kafka.relay.port}", "replication_factor": 1},
            postgres={
                "url": self.postgres.url.replace(f":{port}/", f":{self.relays['postgres'].port}/")
            },
            ray={"address": self.ray.address},
        )
        self.api = Api(children, self._file, ports.free_port())
        self.workers = Workers(children, self._file, self.ray, self.settings.workers.drain)
        served: list[Component] = [self.api, self.workers, self.ray, self.kafka, self.postgres]
        self.parts = {part.name: part for part in served}

    async def start_storage(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for part in (self.kafka, self.postgres, self.ray, *self.relays.values()):
                tasks.create_task(part.start())
        migrate = Command(service_command("migrate", self._file))
        await self.children.run("migrate", migrate, "Can't create the tables and topics.")

    async def start_service(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.workers.start())
            tasks.create_task(self.actor_pids.start())
            await asyncio.gather(*map(self._make_key, workload.TENANTS))
            await self.api.start()

    async def keep(self) -> None:
        """Restart a part that dies, as systemd or Kubernetes would. Actors are Ray's to restart."""
        async with asyncio.TaskGroup() as tasks:
            for part in (*self.parts.values(), self.actor_pids):
                tied_to = self.ray if part in (self.workers, self.actor_pids) else None
                tasks.create_task(supervisor.supervise(part, lambda: None, tied_to))

    async def _make_key(self, tenant: str) -> None:
        command = service_command("keys", self._file)
        command[-2:-2] = ["create", tenant]
        pipe = asyncio.subprocess.PIPE
        environment = {k: v for k, v in os.environ.items() if not k.startswith("QS_")}
        child = await asyncio.create_subprocess_exec(
            *command, stdout=pipe, stderr=pipe, env=environment
        )
        key, complaint = await asyncio.wait_for(child.communicate(), 120)
        if child.returncode:
            raise StackError(f"Can't make a key: {complaint.decode(errors='replace')}")
        self.keys[tenant] = key.decode().strip()

    def _settings(self) -> dict[str, Any]:
        """The defaults, with every time that a fault must outlast scaled like the lease."""
        scale, rules = self.shape.lease / DEFAULT_LEASE, WorkerSettings()
        times = ("lease", "drain", "checkpoint", "stall")
        kept = self.shape.retention
        return {
            "auth": "keys",
            "workers": {name: getattr(rules, name) * scale for name in times},
            "webhooks": {"allow_private": [HOST], "timeout": WebhookSettings().timeout * scale},
            "retention": dict.fromkeys(("results", "ids", "files"), kept) if kept else {},
            "tenants": {name: {"webhook_secrets": [s]} for name, s in self.secrets.items()},
            "models": self._models(),
        }

    def _models(self) -> list[dict[str, Any]]:
        code = self.children.folder.path / "code"
        slots = self.shape.engine_slots
        args = workload.ENGINE.model_dump() | {"slots": slots, "trace_folder": str(self.traces)}
        command = [sys.executable, str(code / snapshot.STAND_IN), "--simulated", json.dumps(args)]
        child = {
            "name": workload.CHILD_MODEL,
            # Any folder will do, and keeps the engine away from the hub.
            "weights": str(code),
            "revision": "1",
            "engine": {"type": "vllm", "command": command, "args": {"max_num_seqs": slots}},
            "replicas": self.shape.replicas,
        }
        inline = {
            "name": workload.INLINE_MODEL,
            "engine": {"type": "simulated", "args": args},
            "replicas": self.shape.inline_replicas,
        }
        return [child, inline] if self.shape.inline_replicas else [child]


@contextlib.contextmanager
def own_stack(path: Path, shape: Shape) -> Iterator[Stack]:
    """No process outlives the block, frozen or not, even if we are killed."""
    code = path / "code"
    snapshot.copy_code(code, shape.broken_fence)
    with (
        mock.patch.dict(os.environ, PYTHONPATH=str(code)),
        children_of(DataFolder(path)) as children,
    ):
        stack = Stack(children, shape)
        try:
            yield stack
        finally:
            stack.workers.kill()
            stack.ray.kill()
            # Killed, it would leave its shared memory behind.
            supervisor.stop([stack.postgres])


def _webhook_secret() -> str:
    return "whsec_" + base64.b64encode(secrets.token_bytes(32)).decode()
