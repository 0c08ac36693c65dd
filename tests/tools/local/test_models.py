import httpx
import pytest

from queue_service.settings import parse_settings
from queue_service.tools.local.models import ModelWatch


class Fleet:
    def __init__(self, **figures):
        self.model = {"name": "m", "replicas": [], "blocked_reason": None} | figures

    async def get(self, _):
        return httpx.Response(200, json={"models": [self.model]})


@pytest.mark.parametrize(("most", "can_run"), [(2, True), (0, False)])
async def test_a_model_that_has_scaled_to_zero_is_no_trouble(most, can_run):
    model = {"name": "m", "engine": "simulated", "replicas": {"min": 0, "max": most}}
    watch = ModelWatch(Fleet(desired_replicas=0), parse_settings({"models": [model]}))
    assert await watch.look()
    assert (watch.any_ready, not watch.has_trouble) == (can_run, can_run)


@pytest.mark.parametrize("replicas", [{"min": 0, "max": 1, "initial": 1}, 1])
async def test_a_model_that_is_owed_a_replica_is_starting_before_its_first_plan(replicas):
    model = {"name": "m", "engine": "simulated", "replicas": replicas}
    watch = ModelWatch(Fleet(desired_replicas=0), parse_settings({"models": [model]}))
    assert not await watch.look()
