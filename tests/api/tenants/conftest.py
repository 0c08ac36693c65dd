import contextlib
import secrets
from types import SimpleNamespace

import pytest

from queue_service.settings import parse_settings
from tests.support.service import Service, simulated


@pytest.fixture(scope="module")
def service(new_document):
    models, prices = [simulated(), simulated("unserved")], {"chat": {"input": 0, "output": 0.5}}
    document = new_document(auth="keys", models=models, default_model="chat", prices=prices)
    with contextlib.closing(Service(parse_settings(document))) as shared:
        shared.stop("unserved")
        yield shared


@pytest.fixture
def new_team(service):
    def create(tenant=None, **options):
        made = service.client.create_key(tenant or f"t{secrets.token_hex(4)}", **options)
        clients = {"http": service.http_with(made.key), "client": service.client_with(made.key)}
        return SimpleNamespace(name=made.tenant, key=made, **clients)

    return create
