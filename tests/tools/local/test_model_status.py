import httpx
import pytest

from queue_service.settings import parse_settings
from queue_service.tools.local.model_status import ModelMonitor


class Fleet:
    def __init__(self, **figures):
        self.model = {"name": "m", "replicas": [], "queued": 0}
        self.model |= {"blocked_reason": None, "rollout_error": None} | figures

    async def get(self, _):
        return httpx.Response(200, json={"models": [self.model]})


@pytest.mark.parametrize(("most", "can_run"), [(2, True), (0, False)])
async def test_a_model_that_has_scaled_to_zero_is_not_a_problem(most, can_run):
    model = {"name": "m", "engine": "simulated", "replicas": {"min": 0, "max": most}}
    monitor = ModelMonitor(Fleet(desired_replicas=0), parse_settings({"models": [model]}))
    assert await monitor.poll()
    assert (monitor.any_ready, not monitor.has_problem) == (can_run, can_run)


@pytest.mark.parametrize("replicas", [{"min": 0, "max": 1, "initial": 1}, 1])
async def test_a_model_with_initial_replicas_is_starting_before_its_first_plan(replicas):
    model = {"name": "m", "engine": "simulated", "replicas": replicas}
    monitor = ModelMonitor(Fleet(desired_replicas=0), parse_settings({"models": [model]}))
    assert not await monitor.poll()


async def test_a_live_change_that_cannot_start_is_reported_and_a_removal_is_no_problem(capsys):
    fleet = Fleet(desired_replicas=1, replicas=[{"state": "ready", "error": None}])
    settings = parse_settings({"models": [{"name": "m", "engine": "simulated"}]})
    monitor = ModelMonitor(fleet, settings)
    await monitor.poll()
    fleet.model["rollout_error"] = "Can't load the adapter 'sql'."
    await monitor.poll()
    assert "Can't load the adapter 'sql'." in capsys.readouterr().err

    monitor.apply(parse_settings({}))
    fleet.model |= {"desired_replicas": 0, "rollout_error": None}
    await monitor.poll()
    assert (capsys.readouterr().err, monitor.has_problem) == ("", False)
