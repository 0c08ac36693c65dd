import pytest

from tests.support.cluster import eventually


@pytest.fixture
def no_group_is_left(cluster, deployment):
    """Wait for the test's work to be gone."""
    yield
    for status in ("queued", "running"):
        deployment.service.http.post("/v1/requests/cancel", json={"status": status})
    eventually(lambda: cluster.groups() == [])
