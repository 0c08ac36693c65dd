"""vLLM under a replica, with the API, Kafka and Postgres."""

import pytest

from tests.real_vllm import official
from tests.real_vllm.counting import count_through

LONG = {"max_tokens": 1900, "ignore_eos": True}


@pytest.fixture
def client(settings, new_service):
    entry = settings().model_dump(mode="json", exclude_unset=True)
    service = new_service(models=[entry], workers={"checkpoint": 0.1, "lease": 10, "stall": 30})
    official.ready_replica(service)
    return service.client


def test_requests_end_once_through_a_cancel_a_killed_core_and_a_frozen_one(client):
    assert client.submit("word " * 3000).wait(60).error.code == "context_length_exceeded"

    blockers = [client.submit("Count.", **LONG) for _ in range(official.SLOTS)]
    for blocker in blockers:
        next(blocker.stream(60))
    waiter = client.submit("Hi", max_tokens=2, ignore_eos=True)
    blockers[0].cancel()
    assert waiter.result(60).usage["completion_tokens"] == 2
    assert blockers[1].cancel().status == "cancelled"

    count_through(client, official.named("EngineCore")[0].kill)
    # The server stays healthy, and only the watchdog can tell.
    frozen = official.named("EngineCore")[0]
    count_through(client, frozen.suspend)
    assert not frozen.is_running()
