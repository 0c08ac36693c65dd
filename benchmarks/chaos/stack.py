"""What a run needs of a stack, and the settings that it gives the service."""

import asyncio
import base64
import contextlib
import json
import logging
import os
import secrets
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

from confluent_kafka.admin import AdminClient, NewTopic

from benchmarks.chaos import snapshot, workload
from benchmarks.chaos.components import ActorPids
from queue_service.settings import Settings
from queue_service.settings.service import WebhookSettings, WorkerSettings
from queue_service.tools.local import StackError
from queue_service.tools.local.children import Children, Command, children_of
from queue_service.tools.local.folder import DataFolder
from queue_service.tools.local.services import service_command
from queue_service.tools.local.supervisor import Component

DEFAULT_LEASE = WorkerSettings().lease
_LIMITS = {"rate": "1000000/min", "budget": {"tokens": 10**12, "per": "month"}}


@dataclass(frozen=True, slots=True)
class Shape:
    replicas: int = 3
    inline_replicas: int = 2
    lease: float = DEFAULT_LEASE
    engine_slots: int = 128
    retention: float | None = None
    """Set in a soak."""
    broken_fence: str | None = None
    upgrade_from: str | None = None
    """The commit that a cluster runs until it is upgraded."""

    @property
    def slots(self) -> dict[str, int]:
        replicas = {
            workload.CHILD_MODEL: self.replicas,
            workload.INLINE_MODEL: self.inline_replicas,
        }
        return {model: count * self.engine_slots for model, count in replicas.items() if count}


class Stack(ABC):
    receiver_host: str
    api_url: str
    kafka_servers: str
    postgres_url: str
    actor_pids: ActorPids

    def __init__(self, children: Children, shape: Shape) -> None:
        self.children = children
        self.shape = shape
        self.traces = children.folder.subfolder("traces")
        self.own_code = self.code = children.folder.path / "code"
        self.keys: dict[str, str] = {}
        self.secrets = {tenant: _webhook_secret() for tenant in workload.TENANTS}
        self.parts: dict[str, Component] = {}
        self.settings = Settings.model_validate(self.document())
        self.settings_file = children.folder.subfolder("state") / "settings.yaml"

    @abstractmethod
    async def start_storage(self) -> None:
        """Start what the service depends on, and migrate."""

    @abstractmethod
    async def start_service(self) -> None: ...

    @abstractmethod
    async def keep(self) -> None:
        """Restart a part that dies, as systemd or Kubernetes would. Actors are Ray's to restart."""

    @abstractmethod
    def missing(self) -> dict[str, str]:
        """What is not up, and the group of hosts or processes that each belongs to."""

    @abstractmethod
    def ray_pids(self) -> set[int]: ...

    @abstractmethod
    def logs(self) -> list[Path]:
        """The files that have the actors' lines."""

    @abstractmethod
    def stop(self) -> None: ...

    @property
    def kafka_options(self) -> dict[str, Any]:
        """For librdkafka, a client that the service does not use. It goes past any relay."""
        quiet = logging.Logger("librdkafka")
        quiet.addHandler(logging.NullHandler())
        servers = {"bootstrap.servers": self.kafka_servers, "reconnect.backoff.max.ms": 1000}
        return servers | {"logger": quiet, "enable.metrics.push": False}

    async def migrate(self) -> None:
        command = Command(self._command("migrate"), {"PYTHONPATH": str(self.code)})
        await self.children.run("migrate", command, "Can't create the tables and topics.")

    async def create_source(self) -> None:
        admin = AdminClient(self.kafka_options)
        copies = len(self.kafka_servers.split(","))
        in_sync = {"min.insync.replicas": str(max(copies - 1, 1))}
        topic = NewTopic(workload.SOURCE["topic"], 3, copies, config=in_sync)
        await asyncio.gather(*map(asyncio.wrap_future, admin.create_topics([topic]).values()))

    async def make_keys(self) -> None:
        await asyncio.gather(*map(self._make_key, workload.TENANTS))

    def _command(self, name: str) -> list[str | Path]:
        return service_command(name, self.settings_file)

    async def _make_key(self, tenant: str) -> None:
        command = self._command("keys")
        command[-2:-2] = ["create", tenant]
        pipe = asyncio.subprocess.PIPE
        environment = {k: v for k, v in os.environ.items() if not k.startswith("QS_")}
        environment["PYTHONPATH"] = str(self.code)
        child = await asyncio.create_subprocess_exec(
            *command, stdout=pipe, stderr=pipe, env=environment
        )
        key, complaint = await asyncio.wait_for(child.communicate(), 120)
        if child.returncode:
            raise StackError(f"Can't make a key: {complaint.decode(errors='replace')}")
        self.keys[tenant] = key.decode().strip()

    def document(self) -> dict[str, Any]:
        """The defaults, with every time that a fault must outlast scaled like the lease."""
        scale, rules = self.shape.lease / DEFAULT_LEASE, WorkerSettings()
        times = ("lease", "drain", "checkpoint", "stall")
        kept = self.shape.retention
        # Too high to be reached, so that they are only counted. An older release has no limits.
        limits = {} if self.shape.upgrade_from else _LIMITS
        return {
            "auth": "keys",
            "workers": {name: getattr(rules, name) * scale for name in times},
            "webhooks": {
                "allow_private": [self.receiver_host],
                "timeout": WebhookSettings().timeout * scale,
            },
            "sources": [workload.SOURCE],
            "retention": dict.fromkeys(("results", "ids", "files"), kept) if kept else {},
            "tenants": {n: {"webhook_secrets": [s]} | limits for n, s in self.secrets.items()},
            "models": self._models(),
        }

    def _models(self) -> list[dict[str, Any]]:
        code, slots = self.own_code, self.shape.engine_slots
        args = workload.ENGINE.model_dump(exclude_defaults=True)
        args |= {"slots": slots, "trace_folder": str(self.traces)}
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
def own_stack(kind: type[Stack], path: Path, shape: Shape) -> Iterator[Stack]:
    """No process outlives the block, frozen or not, even if we are killed."""
    code = path / "code"
    snapshot.copy_code(code, shape.broken_fence)
    with (
        mock.patch.dict(os.environ, PYTHONPATH=str(code)),
        children_of(DataFolder(path)) as children,
    ):
        stack = kind(children, shape)
        try:
            yield stack
        finally:
            stack.stop()


def _webhook_secret() -> str:
    return "whsec_" + base64.b64encode(secrets.token_bytes(32)).decode()
