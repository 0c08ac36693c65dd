"""The API and the consumers on a thread of their own, so that a test can stop any one of them."""

import asyncio
import contextlib
import socket
import threading
import time

import httpx

from queue_service import Client
from queue_service.api.app import Server
from queue_service.consumers.batches.worker import BatchWorker
from queue_service.consumers.delivery.webhooks import Delivery
from queue_service.consumers.intake.consumer import Intake
from queue_service.consumers.maintenance.maintenance import Maintenance
from queue_service.consumers.replica.replica import Replica
from queue_service.ledger.auth import keys
from queue_service.ledger.db.database import open_database
from queue_service.settings.live import LiveSettings

ENDLESS = {"max_tokens": 100_000, "ignore_eos": True}
"""Parameters with which a request outlasts its test, on an engine that takes any time at all."""


def simulated(name="chat", **args):
    return {"name": name, "engine": {"type": "simulated", "args": {"token_seconds": 0} | args}}


def eventually(probe, seconds=30):
    """What `probe` returns once that is true. The limit only keeps a failing test from hanging."""
    started = time.monotonic()
    while not (found := probe()):
        waited = time.monotonic() - started
        assert waited < seconds, "it never came true"
        time.sleep(min(0.02 + waited / 50, 0.2))  # A long wait should leave the cores to its cause.
    return found


@contextlib.contextmanager
def closed_port():
    """A loopback port that refuses connections, and that nobody else can take meanwhile."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


class Service:
    def __init__(self, settings, without=()):
        self.settings = settings
        self.consumers = {}
        self._tasks = {}
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._stack = contextlib.AsyncExitStack()
        self.database = self.run(self._stack.enter_async_context(open_database(settings.postgres)))
        listener = socket.create_server(("127.0.0.1", 0))
        # uvloop does this for `api`. Without it, each reply waits 40 ms for an acknowledgement.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.port = listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self.live = LiveSettings(settings)
        self.server = Server(self.live)
        self._serving = asyncio.run_coroutine_threadsafe(self.server.serve([listener]), self._loop)
        self._clients = contextlib.ExitStack()
        self.key = self.new_key(admin=True) if settings.auth == "keys" else None
        self.http = self.http_with(self.key)
        self.client = self.client_with(self.key)
        for part in ("intake", "delivery", "upkeep", "batches", "replicas"):
            if part not in without:
                self.start(part)

    def run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(60)

    def sql(self, statement, *arguments):
        return self.run(self.database.fetch(statement, *arguments))

    def new_key(self, tenant="default", admin=False):
        return self.run(keys.create(self.database, tenant, admin=admin))[0]

    def http_with(self, key):
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        options = {"timeout": 60, "trust_env": False, "verify": False}  # Certificates load slowly.
        http = httpx.Client(base_url=self.url, headers=headers, **options)
        return self._clients.enter_context(http)

    def client_with(self, key):
        return self._clients.enter_context(Client(self.url, key))

    def start(self, part):
        if part == "replicas":
            for model in self.settings.models:
                self.add(model.name, Replica(self.settings, self.database, model, model.name))
        else:
            kinds = {
                "intake": Intake,
                "delivery": Delivery,
                "upkeep": Maintenance,
                "batches": BatchWorker,
            }
            self.add(part, kinds[part](self.settings, self.database))

    def add(self, name, consumer):
        async def spawn():
            return asyncio.create_task(consumer.run())

        self.consumers[name] = consumer
        self._tasks[name] = self.run(spawn())

    def stop(self, name):
        """Raises what the consumer has crashed of, if it has."""

        async def cancel(task):
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await task

        self.run(cancel(self._tasks.pop(name)))

    def model(self, name="chat"):
        return next(model for model in self.client.fleet()["models"] if model["name"] == name)

    def close(self):
        self._clients.close()
        self.server.should_exit = True
        for name in list(self._tasks):
            self.stop(name)
        self._serving.result(30)
        self.run(self._stack.aclose())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
