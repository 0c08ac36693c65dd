"""A ledger and topics of its own for each test, on the real servers of conftest.py."""

import asyncio
import secrets
from urllib.parse import urlsplit

import asyncpg
import pytest

from queue_service.kafka.topics import create_topics
from queue_service.ledger.db.database import open_database
from queue_service.ledger.db.schema import migrate
from queue_service.settings import parse_settings
from tests.support import outside_client
from tests.support.hub import open_hub
from tests.support.receiver import Receiver
from tests.support.service import Service, simulated


def run(coroutine):
    """Not asyncio.run, which would unset the loop of an async test."""
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        return runner.run(coroutine)


async def execute(url, statement):
    connection = await asyncpg.connect(url)
    try:
        return await connection.fetch(statement)
    finally:
        await connection.close()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_teardown():
    """Before any fixture stops a broker."""
    outside_client.open_clients.close()


@pytest.fixture(scope="session")
def new_database(postgres_url):
    # Otherwise autovacuum would visit each of the hundreds of abandoned databases every minute.
    run(execute(postgres_url, "ALTER SYSTEM SET autovacuum_naptime = '1d'"))
    run(execute(postgres_url, "SELECT pg_reload_conf()"))

    def create(template="template0"):
        name = f"test_{secrets.token_hex(6)}"
        options = f"TEMPLATE {template} ENCODING 'UTF8' STRATEGY FILE_COPY"
        run(execute(postgres_url, f"CREATE DATABASE {name} {options}"))
        return urlsplit(postgres_url)._replace(path=f"/{name}").geturl()

    return create


@pytest.fixture(scope="session")
def new_ledger(new_database):
    url = new_database()
    run(migrate(parse_settings({"postgres": {"url": url}}).postgres))
    return lambda: new_database(template=urlsplit(url).path[1:])


@pytest.fixture
def ledger_url(new_ledger):
    return new_ledger()


@pytest.fixture
async def database(ledger_url):
    async with open_database(parse_settings({"postgres": {"url": ledger_url}}).postgres) as opened:
        yield opened


@pytest.fixture(scope="session")
def new_document(new_ledger, kafka_servers):
    """Settings as a user writes them, with a fresh ledger and fresh topics."""

    def create(**changes):
        prefix = f"t{secrets.token_hex(6)}"
        document = {
            "kafka": {"bootstrap_servers": kafka_servers, "topic_prefix": prefix, "partitions": 2},
            "postgres": {"url": new_ledger()},
            "auth": "none",
            "webhooks": {"allow_private": ["127.0.0.1"], "first_retry": 0.05},
            "workers": {"lease": 2, "first_retry": 0.05},
            "models": [simulated()],
        }
        for key, value in changes.items():
            document[key] = document.get(key, {}) | value if isinstance(value, dict) else value
        run(create_topics(parse_settings(document).kafka))
        return document

    return create


@pytest.fixture
def new_service(new_document):
    """Start the API and consumers without Ray, leaving out the parts named in `without`."""
    services = []

    def start(without=(), **changes):
        services.append(Service(parse_settings(new_document(**changes)), without))
        return services[-1]

    yield start
    for service in services:
        service.close()


@pytest.fixture(scope="module")
def service(new_document):
    """One service for a module's tests, which must leave it whole."""
    shared = Service(parse_settings(new_document()))
    yield shared
    shared.close()


@pytest.fixture
def new_receiver():
    receivers = []

    def start(*replies):
        receivers.append(Receiver(replies))
        return receivers[-1]

    yield start
    for receiver in receivers:
        receiver.close()


@pytest.fixture
def empty_hub(tmp_path, monkeypatch):
    """A model hub on loopback, which this process and its children use, with an empty cache."""
    with open_hub(tmp_path / "home") as hub:
        for name, value in hub.env.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(hub.cache))
        yield hub
