"""What the tests of the response routes share."""

import contextlib

import pytest

from queue_service.api.openai import response_lookup
from queue_service.settings import parse_settings
from tests.support import sync_calls
from tests.support.service import Service, simulated

SECRET = "whsec_" + "c2VjcmV0" * 4


def sdk(service, key=None):
    return sync_calls.sdk(service, key, webhook_secret=SECRET)


@contextlib.contextmanager
def serving(new_document, **tenant):
    """`held` is answered by the test, and only a watch makes it save a running answer."""
    document = new_document(
        models=[simulated("held"), simulated()],
        default_model="chat",
        auth="keys",
        workers={"checkpoint": 3600},
        tenants={"default": {"webhook_secrets": [SECRET]} | tenant},
    )
    with contextlib.closing(Service(parse_settings(document))) as shared:
        shared.stop("held")
        yield shared


@pytest.fixture(scope="module")
def client(service):
    with sdk(service) as opened:
        yield opened


@contextlib.contextmanager
def on_kafka(service):
    """Keep requests on Kafka during the block, and don't let calls wait for intake."""
    service.stop("intake")
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(response_lookup, "ADMISSION_SECONDS", 0)
            yield
    finally:
        service.start("intake")


def request_of(service, response_id):
    return service.client.get(response_id.replace("resp_", "req_"))
