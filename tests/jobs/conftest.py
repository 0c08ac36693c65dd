import pytest

from queue_service.settings import parse_settings
from tests.service import Service


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def start_shared(new_document):
    """Start a service that lasts for the module."""
    services = []

    def start(without=(), **changes):
        services.append(Service(parse_settings(new_document(**changes)), without))
        return services[-1]

    yield start
    for service in services:
        service.close()
