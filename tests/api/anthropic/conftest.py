import contextlib
import secrets

import anthropic
import pytest

from queue_service.settings import parse_settings
from tests.support.held_engine import HeldEngine, add_replica
from tests.support.service import Service, simulated


@pytest.fixture(scope="module")
def service(new_document):
    """`held` is for a test's own engine, and nothing serves `unserved`."""
    models = [simulated("held"), simulated(context_tokens=9999), simulated("unserved")]
    document = new_document(auth="keys", models=models, default_model="chat")
    with contextlib.closing(Service(parse_settings(document))) as shared:
        shared.stop("held")
        shared.stop("unserved")
        yield shared


@pytest.fixture
def new_sdk(service, monkeypatch):
    """The official client for a new tenant."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with contextlib.ExitStack() as stack:

        def create(key=None):
            key = key or service.new_key(f"t{secrets.token_hex(4)}")
            return stack.enter_context(
                anthropic.Anthropic(base_url=service.url, api_key=key, max_retries=0)
            )

        yield create


@pytest.fixture
def sdk(new_sdk):
    return new_sdk()


@pytest.fixture
def engine(service):
    yield add_replica(service, HeldEngine())
    service.stop("held")
