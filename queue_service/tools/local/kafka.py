"""Apache Kafka: one process that is both broker and controller."""

import asyncio
import logging
import shutil
import socket
import uuid
from pathlib import Path

from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.errors import KafkaError

from queue_service.tools.local import kafka_programs, ports
from queue_service.tools.local.children import Children, Command
from queue_service.tools.local.ports import HOST
from queue_service.tools.local.supervisor import Component

MAX_RECORD_BYTES = 64 << 20

BROKER_SETTINGS = {
    "auto.create.topics.enable": "false",
    "message.max.bytes": MAX_RECORD_BYTES,
    "replica.fetch.max.bytes": MAX_RECORD_BYTES,
    # With no replica to fall back on, only fsync makes an acknowledged record outlive a power cut.
    "log.flush.interval.messages": 1,
    # After a week offline, retention would otherwise delete records before intake read them.
    "log.initial.task.delay.ms": 3_600_000,
    "offsets.topic.replication.factor": 1,
    "offsets.topic.num.partitions": 1,
    "transaction.state.log.replication.factor": 1,
    "transaction.state.log.min.isr": 1,
    "transaction.state.log.num.partitions": 1,
    "share.coordinator.state.topic.replication.factor": 1,
    "share.coordinator.state.topic.min.isr": 1,
    "group.initial.rebalance.delay.ms": 0,
    # A killed broker can't register again until its old session has run out.
    "broker.session.timeout.ms": 2000,
    "broker.heartbeat.interval.ms": 500,
    # No empty metadata records, which only show other nodes that the controller is alive.
    "metadata.max.idle.interval.ms": 0,
    # Each of these threads wakes several times a second, and the service has few connections.
    "num.io.threads": 4,
    "num.network.threads": 2,
    "group.coordinator.threads": 1,
    "log.cleaner.dedupe.buffer.size": 16 << 20,
}

JAVA_OPTIONS = [
    "-Xmx1g",
    "-XX:+ExitOnOutOfMemoryError",
    # The quick compiler and the simple collector leave the cores to the model.
    "-XX:TieredStopAtLevel=1",
    "-XX:+UseSerialGC",
    "-XX:-UsePerfData",
    "-Djava.net.preferIPv4Stack=true",
    # Names are looked up in this file alone, and so never in DNS.
    "-Djdk.net.hosts.file=hosts",
    "-Dorg.slf4j.simpleLogger.showDateTime=true",
    "-Dorg.slf4j.simpleLogger.dateTimeFormat=yyyy-MM-dd'T'HH:mm:ss.SSSXXX",
]


class Kafka(Component):
    """A single-node Kafka cluster on loopback, with its data in the stack's folder."""

    name = "kafka"
    title = "Kafka"

    def __init__(self, children: Children) -> None:
        super().__init__(children)
        self._port = ports.stable_port(self.folder, "kafka")
        self._controller_port = ports.stable_port(self.folder, "kafka-controller")
        self._home = self.folder.subfolder("kafka")
        self.servers = f"{HOST}:{self._port}"
        # aiokafka would log every readiness probe that fails during startup.
        logging.getLogger("aiokafka").setLevel(logging.CRITICAL)

    async def prepare(self) -> Command:
        launcher = await provide_kafka(self.children)
        (self._home / "hosts").write_text(f"{HOST} localhost {socket.gethostname()}\n")
        if not (self._home / "data").exists():
            await self._format(launcher)
        return self._java(launcher, "kafka.Kafka", self._write_properties("data"))

    async def is_ready(self) -> bool:
        if not ports.is_listening(self._port):
            return False
        admin = AIOKafkaAdminClient(bootstrap_servers=self.servers)
        try:
            async with asyncio.timeout(2):
                await admin.start()
                return bool((await admin.describe_cluster())["brokers"])
        except (KafkaError, OSError):
            return False
        finally:
            await admin.close()

    async def _format(self, launcher: list[str | Path]) -> None:
        # Format elsewhere and then rename, so an interrupted format is never mistaken for data.
        temp = self._home / "new"
        shutil.rmtree(temp, ignore_errors=True)
        options = ["--config", self._write_properties(temp.name), "--cluster-id", _cluster_id()]
        command = self._java(launcher, "kafka.tools.StorageTool", "format", *options)
        await self.children.run(self.name, command, "Kafka can't format its storage.")
        temp.rename(self._home / "data")

    def _java(self, launcher: list[str | Path], *arguments: str) -> Command:
        return Command([*launcher, *arguments], env=kafka_programs.JAVA_ENV, cwd=self._home)

    def _write_properties(self, storage: str) -> str:
        controller = f"{HOST}:{self._controller_port}"
        settings = BROKER_SETTINGS | {
            "process.roles": "broker,controller",
            "node.id": 1,
            # A static quorum, since a dynamic one would store the port with the data.
            "controller.quorum.voters": f"1@{controller}",
            "controller.listener.names": "CONTROLLER",
            "listeners": f"PLAINTEXT://{self.servers},CONTROLLER://{controller}",
            # Relative, since commas and backslashes in a path are special in this file.
            "log.dirs": storage,
        }
        path = self._home / "server.properties"
        path.write_text("".join(f"{key}={value}\n" for key, value in settings.items()))
        return path.name


async def provide_kafka(children: Children) -> list[str | Path]:
    """Download Kafka if needed, and return the command prefix that runs one of its classes."""
    program = await kafka_programs.provide_java(children)
    jars = await kafka_programs.provide_kafka_jars(children, program)
    return [program, *JAVA_OPTIONS, "-cp", jars / "*"]


def _cluster_id() -> str:
    return uuid.uuid4().hex[:21] + "A"  # 16 bytes in base64, with no leading dash.
