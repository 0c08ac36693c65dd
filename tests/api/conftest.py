import pytest

from tests.support.held_engine import HeldEngine, add_replica


@pytest.fixture
def engine(service):
    yield add_replica(service, HeldEngine())
    for status in service.client.list(status="running"):
        service.client.get(status.id).cancel()
    service.stop("held")
