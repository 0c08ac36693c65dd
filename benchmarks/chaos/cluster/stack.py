"""The cluster: thirteen hosts, and what runs on each."""

import asyncio
import itertools
import json
from collections.abc import Sequence
from pathlib import Path

from benchmarks.chaos.cluster import hosts, servers, services
from benchmarks.chaos.cluster.health import KafkaHealth, PostgresHealth
from benchmarks.chaos.cluster.hosts import Host, OnHost
from benchmarks.chaos.cluster.namespace import provide_programs
from benchmarks.chaos.components import ActorPids
from benchmarks.chaos.stack import Shape, Stack
from benchmarks.release import export
from queue_service.tools.local import say, supervisor
from queue_service.tools.local.children import Children, until
from queue_service.tools.local.folder import write_private
from queue_service.tools.local.supervisor import Component

_HOSTS = {"broker": 3, "db": 2, "api": 2, "workers": 2, "node": 2, "head": 1, "redis": 1}
_PROBE_SECONDS, _FAILED_PROBES = 5, 3


class Cluster(Stack):
    receiver_host = hosts.HARNESS
    api_url = servers.Balancer.url

    def __init__(self, children: Children, shape: Shape) -> None:
        hosts.create_network()
        folder, numbers = children.folder.subfolder("hosts"), iter(range(2, 255))
        self.hosts = {
            kind: [Host(f"{kind}-{n + 1}", next(numbers), folder) for n in range(count)]
            for kind, count in _HOSTS.items()
        }
        hosts.build_clock_library(folder)
        for host in itertools.chain(*self.hosts.values()):
            host.create()
        brokers = [f"{host.address}:{servers.KAFKA_PORT}" for host in self.hosts["broker"]]
        self.kafka_servers = ",".join(brokers)
        self._password = children.folder.secret("postgres-password")
        self.postgres_url = self._url_of(self.hosts["db"])
        super().__init__(children, shape)
        if shape.upgrade_from:
            self.code = children.folder.subfolder("release")
            export(shape.upgrade_from, self.code)
        addresses = {
            "kafka": {"bootstrap_servers": self.kafka_servers},
            "postgres": {"url": self.postgres_url},
            "ray": {"address": self._ray_address, "labels": services.NODE_LABEL},
        }
        write_private(self.settings_file, json.dumps(self.document() | addresses))
        self.postgres = PostgresHealth({host: self._url_of([host]) for host in self.hosts["db"]})
        self.kafka = KafkaHealth(self.kafka_options, brokers)
        self._restarts: dict[Component, asyncio.Task[None]] = {}

    async def start_storage(self) -> None:
        programs, on, children = await provide_programs(self.children), self.hosts, self.children
        [head], [redis], brokers = on["head"], on["redis"], on["broker"]
        deployment = services.Deployment(self.settings_file, lambda: self.code, head, redis)
        self.brokers = [servers.Broker(children, programs, host, brokers) for host in brokers]
        self.apis = [services.Api(children, host, deployment) for host in on["api"]]
        self.workers = [services.Workers(children, host, deployment) for host in on["workers"]]
        self.nodes = [services.Node(children, host, deployment) for host in on["node"]]
        self.head = services.Head(children, head, deployment)
        token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": children.folder.secret("ray-token")}
        self.actor_pids = ActorPids(children, self._ray_address, token)
        await self._start(
            *(servers.Etcd(children, programs, host, brokers) for host in brokers),
            servers.Redis(children, programs, redis),
            servers.Balancer(children, programs, on["api"]),
            hosts.SlowLink(children),
        )
        primary, standby = (servers.Patroni(children, programs, host, brokers) for host in on["db"])

        async def start_databases() -> None:
            # In this order, because the release of `upgrade_from` takes the first host.
            await self._start(primary)
            await self._start(standby)

        await asyncio.gather(self._start(*self.brokers, self.head), start_databases())
        await self.migrate()

    async def start_service(self) -> None:
        await asyncio.gather(self._start(*self.nodes, self.actor_pids), self.make_keys())
        await self._start(*self.workers, *self.apis)

    async def keep(self) -> None:
        async with asyncio.TaskGroup() as self._tasks:
            for part in self.parts.values():
                self._supervise(part)
            for job in (self.postgres.run(), self.kafka.run(), *map(self._probe, self.workers)):
                self._tasks.create_task(job)

    def missing(self) -> dict[str, str]:
        down = {p.name: _group(p) for p in self.parts.values() if not (p.is_up and p.is_running)}
        down |= {} if self.postgres.is_whole else {"a synchronous standby": "db"}
        return down | ({} if self.kafka.is_whole else {"a copy of a partition": "broker"})

    def ray_pids(self) -> set[int]:
        return {pid for host in self.hosts["node"] for pid in host.pids()}

    def logs(self) -> list[Path]:
        return [self.children.folder.log(node.name) for node in self.nodes]

    def stop(self) -> None:
        """The processes end with the harness's namespace."""

    async def upgrade(self) -> None:
        """Follow docs/how-to/upgrade.md, with what Kubernetes would do for each manifest."""
        self.code = self.own_code
        await self.migrate()
        say("The ledger is migrated")

        async def roll_apis() -> None:
            for api in self.apis:
                await self.replace([api])

        on_ray = [*self.workers, *self.nodes, self.head, self.actor_pids]
        await asyncio.gather(roll_apis(), self.replace(on_ray))

    async def replace(self, parts: Sequence[Component]) -> None:
        """Stop the parts gracefully, and once all have ended, start them again."""
        for part in parts:
            self._restarts.pop(part).cancel()
        await asyncio.to_thread(supervisor.stop, parts)
        for part in parts:
            self._supervise(part)
        await until(lambda: all(part.is_up for part in parts))

    @property
    def _ray_address(self) -> str:
        return f"{self.hosts['head'][0].address}:{services.GCS_PORT}"

    def _url_of(self, among: Sequence[Host]) -> str:
        places = ",".join(f"{host.address}:{servers.POSTGRES_PORT}" for host in among)
        return f"postgresql://postgres:{self._password}@{places}/postgres"

    async def _start(self, *parts: Component) -> None:
        self.parts |= {part.name: part for part in parts}
        async with asyncio.TaskGroup() as tasks:
            for part in parts:
                tasks.create_task(part.start())

    def _supervise(self, part: Component) -> None:
        self._restarts[part] = self._tasks.create_task(supervisor.supervise(part, lambda: None))

    async def _probe(self, workers: services.Workers) -> None:
        failures = 0
        while True:
            await asyncio.sleep(_PROBE_SECONDS)
            failures = failures + 1 if await workers.has_lost_raylet() else 0
            if failures >= _FAILED_PROBES:
                await asyncio.to_thread(workers.kill)


def _group(part: Component) -> str:
    kind = part.host.name.partition("-")[0] if isinstance(part, OnHost) else "node"
    return "node" if kind in ("head", "redis") else kind
