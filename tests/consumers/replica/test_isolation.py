"""Which request is failed when an engine dies, hangs or returns errors."""

import asyncio
import json
import subprocess
import sys
import threading
import time

import pytest

from queue_service.consumers.replica.isolation import LOSSES_TO_FAIL
from queue_service.engines.protocol import Delta, EngineDeadError, TransientError
from queue_service.engines.simulated import expected_text
from tests.support.held_engine import TEST_PROMPT, HeldEngine, add_replica, holds, queue_up
from tests.support.service import closed_port, eventually, simulated

PROMPTS = [*"abcde", "poison", *"fg"]


def right_text(prompt):
    return expected_text({"messages": [{"role": "user", "content": prompt}]})


def run_with_poison(service):
    """Return the poison's status, once all its neighbours have the right text."""
    handles = dict(zip(PROMPTS, queue_up(service, *PROMPTS), strict=True))
    service.start("replicas")
    poison = handles.pop("poison").wait(90)
    assert {p: h.wait(60).text for p, h in handles.items()} == {p: right_text(p) for p in handles}
    assert service.client.submit("after").result(30).text
    return poison


@pytest.mark.parametrize(
    ("marker", "cause"), [("kill_marker", "kill_marker"), ("stall_marker", "no token for 0.5 s")]
)
def test_a_request_that_kills_or_hangs_the_engine_fails_alone(new_service, marker, cause):
    model = simulated(token_seconds=0.001, faults={marker: "poison"})
    poison = run_with_poison(new_service(["replicas"], models=[model], workers={"stall": 0.5}))
    assert poison.error.code == "engine_crashed"
    assert cause in poison.error.message
    assert poison.attempts >= 3


@pytest.fixture
def fragile_server():
    """A server of the user's own that exits on the poison, and that they start again."""
    with closed_port() as port:
        pass
    args = json.dumps({"token_seconds": 0.005, "faults": {"exit_marker": "poison"}})
    command = [sys.executable, "-m", "queue_service.engines.simulated.server"]
    lives, is_over, turn = [], threading.Event(), threading.Lock()

    def keep_up():
        while True:
            with turn:
                if is_over.is_set():
                    return
                lives.append(subprocess.Popen([*command, f"--port={port}", f"--args={args}"]))
            lives[-1].wait()

    keeper = threading.Thread(target=keep_up)
    keeper.start()
    yield f"http://127.0.0.1:{port}/v1"
    with turn:
        is_over.set()
        lives[-1].kill()
    keeper.join()


@pytest.mark.long
def test_a_request_that_crashes_a_remote_server_fails_alone(new_service, fragile_server):
    model = {"name": "chat", "engine": {"type": "openai", "base_url": fragile_server}}
    service = new_service(["replicas"], models=[model], workers={"max_faults": 1, "lease": 10})
    assert run_with_poison(service).error.code == "engine_error"


def test_an_engine_that_dies_on_everything_fails_no_request(new_service):
    broken = simulated(faults={"dies_always": True})
    service = new_service(["replicas"], models=[broken], workers={"lease": 1})
    handles = queue_up(service, *"abc")
    service.start("replicas")
    eventually(lambda: "fails a test prompt" in (service.model()["blocked_reason"] or ""))
    eventually(lambda: service.model()["queued"] == 3)

    healthy = add_replica(service, HeldEngine())
    for prompt in "abc":
        healthy.end(prompt)
    assert [handle.result(30).attempts for handle in handles] == [2, 2, 2]


def test_a_server_that_fails_everything_uses_up_no_request(new_service):
    service = new_service(["replicas"], workers={"max_faults": 1})
    engine = add_replica(service, HeldEngine())
    engine.answers_tests = False
    [handle] = queue_up(service, "a")
    for prompt in ("a", TEST_PROMPT, TEST_PROMPT):
        engine.end(prompt, TransientError("500"))
    eventually(lambda: service.model()["blocked_reason"] == "The engine fails a test prompt: 500")
    engine.end(TEST_PROMPT)
    engine.end(TEST_PROMPT)
    engine.end("a")
    assert handle.result(30).attempts == 2


@pytest.mark.parametrize(
    ("fault", "code"), [(TransientError, "engine_error"), (EngineDeadError, "engine_crashed")]
)
def test_a_request_on_a_broken_route_does_not_stop_the_others(new_service, fault, code):
    service = new_service(["replicas"], workers={"max_faults": 1})
    engine = add_replica(service, HeldEngine())
    engine.other_routes = fault("This route is broken.")
    assert (
        service.client.submit(url="/v1/embeddings", body={"input": "a"}).wait(30).error.code == code
    )
    handle = service.client.submit("a")
    engine.end("a")
    assert handle.result(30).attempts == 1


def test_a_slow_server_of_one_slot_gets_longer_before_a_request_is_blamed(new_service):
    remote = {"type": "openai", "base_url": "http://127.0.0.1/v1"}
    model = {"name": "chat", "engine": remote}
    service = new_service(["replicas"], models=[model], workers={"stall": 0.2})
    engine = add_replica(service, HeldEngine())
    engine.answers_tests = False
    [handle] = queue_up(service, "a")
    engine.stop = lambda: asyncio.to_thread(setattr, engine, "answers_tests", True)
    eventually(lambda: len(engine.attempts_at("a")) == 2)
    engine.answers_tests, polls = False, engine.polls
    eventually(lambda: engine.polls > polls + 40)
    engine.end("a")
    assert handle.result(30).attempts == 2


def test_transient_errors_end_at_the_cap_and_hold_up_no_neighbour(new_service):
    service = new_service(["replicas"], workers={"max_faults": 3})
    engine = add_replica(service, HeldEngine())
    unlucky, _ = queue_up(service, "a", "neighbour")
    assert holds(engine, ["a", "neighbour"])
    for _ in range(3):
        engine.end("a", TransientError("It broke."))
    status = unlucky.wait(30)
    assert (status.error.code, status.attempts) == ("engine_error", 3)
    assert "It broke." in status.error.message
    assert len(engine.attempts_at("neighbour")) == engine.starts == 1


def advance(engine, *prompts):
    """Make output for longer than the checkpoint interval of 10 ms."""
    for prompt in prompts:
        engine.say(prompt, Delta("x", (1,)))
        time.sleep(0.02)
        engine.say(prompt, Delta("y", (2,)))


def test_a_request_that_progresses_between_crashes_is_not_blamed(new_service):
    service = new_service(["replicas"], workers={"checkpoint": 0.01})
    engine = add_replica(service, HeldEngine())
    [handle] = queue_up(service, "a")
    for _ in range(4):
        advance(engine, "a")
        engine.end("a", EngineDeadError("A fault of the device."))
    engine.end("a")
    assert handle.result(30).attempts == 5


def test_a_search_waits_for_no_long_answer_and_frees_those_that_it_clears(new_service):
    service = new_service(["replicas"], workers={"checkpoint": 0.01})
    engine = add_replica(service, HeldEngine())
    handles = queue_up(service, *"abcd")
    assert holds(engine, "abcd")
    engine.end("d", EngineDeadError("gone"))
    assert holds(engine, "ab")
    advance(engine, *"ab")
    assert holds(engine, "abcd")
    engine.end("d", EngineDeadError("gone"))
    assert holds(engine, "c")

    other = add_replica(service, HeldEngine(), "other")
    assert holds(other, "ab")
    assert other.attempts_at("a")[0].checkpoint.text == "xy"
    advance(engine, "c")
    # The first of these crashes is not alone, so it does not count.
    for company in ("c", "", ""):
        assert holds(engine, f"{company}d")
        assert handles[3].status().status == "running"
        engine.end("d", EngineDeadError("gone"))
    assert handles[3].wait(30).error.code == "engine_crashed"
    assert holds(other, "abc")


@pytest.mark.parametrize("sign", ["answers a test", "reports progress", None])
def test_the_watchdog_replaces_a_silent_engine_unless_it_shows_life(new_service, sign):
    service = new_service(["replicas"], workers={"stall": 0.2})
    engine = HeldEngine()
    engine.answers_tests = sign == "answers a test"
    engine.reports_progress = sign == "reports progress"
    add_replica(service, engine)
    queue_up(service, "a")
    if sign is None:
        eventually(lambda: engine.starts > 1)
        return
    # There are ten polls in a stall.
    eventually(lambda: engine.polls > 40)
    assert engine.starts == len(engine.attempts_at("a")) == 1


def test_requests_that_outlive_their_replicas_run_in_ever_smaller_groups(new_service):
    service = new_service(["replicas"])
    handles = dict(zip("abcdefg", queue_up(service, *"abcdefg"), strict=True))
    losses = [LOSSES_TO_FAIL, 5, 4, 4, 4, 4, 0]
    service.sql("UPDATE ledger.queue SET losses = ($1::int[])[seq]", losses)
    engine = add_replica(service, HeldEngine())
    for group in ("b", "cdef", "g"):
        assert holds(engine, group)
        assert service.model()["running"] == len(group)
        for prompt in group:
            engine.end(prompt)
    assert handles.pop("a").wait(30).error.code == "engine_crashed"
    assert [handle.result(30).attempts for handle in handles.values()] == [1] * 6
