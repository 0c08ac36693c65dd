"""Prefixes, deadlines, jobs, preemption and handing back, from the API to the engine."""

import pytest

from queue_service.engines.protocol import Checkpoint, Delta
from queue_service.engines.simulated import expected_text
from queue_service.engines.simulated.engine import SimulatedEngine
from queue_service.settings.engines import SimulatedArgs
from tests.support.held_engine import HeldEngine, add_replica, holds, queue_up
from tests.support.service import ENDLESS, eventually


@pytest.fixture
def bare(new_service):
    # With one partition, an array is admitted in its own order.
    return new_service(without=["replicas"], kafka={"partitions": 1})


def post(service, documents, **params):
    before = service.model()["queued"]
    accepted = service.http.post("/v1/requests", json=documents, params=params).json()["data"]
    eventually(lambda: service.model()["queued"] == before + len(documents))
    return [service.client.get(status["id"]) for status in accepted]


def serve_in_turn(service, count):
    engine, served = add_replica(service, HeldEngine(), max_in_flight=1), []
    for _ in range(count):
        served += eventually(lambda: list(engine.running))
        engine.end(served[-1])
    return served


def test_an_urgent_request_preempts_and_its_victim_resumes_in_the_same_attempt(bare):
    [victim] = queue_up(bare, "low")
    engine = add_replica(bare, HeldEngine(), max_in_flight=1)
    engine.say("low", Delta("So far", (7, 8)))
    urgent = bare.client.submit("urgent", priority=5)
    holds(engine, ["urgent"])
    assert eventually(lambda: bare.sql("SELECT text FROM ledger.checkpoints"))[0][0] == b"So far"
    engine.end("urgent")
    engine.end("low")
    assert [a.checkpoint for a in engine.attempts_at("low")] == [None, Checkpoint("So far", (7, 8))]
    assert [handle.result(30).attempts for handle in (victim, urgent)] == [1, 1]


def test_a_new_tenant_gets_a_slot_on_an_engine_full_of_endless_answers(new_service):
    service = new_service(without=["replicas"], auth="keys")
    post(service, [{"prompt": str(number)} | ENDLESS for number in range(20)])
    add_replica(service, SimulatedEngine(SimulatedArgs(slots=4, token_seconds=0.01)))
    eventually(lambda: service.model()["queued"] < 20)
    other = service.client_with(service.new_key("other"))
    status = other.submit("Hello", max_tokens=4).result(30)
    assert status.text == expected_text({"prompt": "Hello", "max_tokens": 4})


def test_a_replica_hands_back_what_only_waits_when_another_has_room(bare):
    handles = post(bare, [{"prompt": str(number)} | ENDLESS for number in range(16)])
    engines = [SimulatedEngine(SimulatedArgs(slots=8, token_seconds=0.05)) for _ in range(2)]
    add_replica(bare, engines[0], "first")
    eventually(lambda: bare.model()["queued"] <= 7)
    add_replica(bare, engines[1], "second")
    eventually(lambda: [bare.run(engine.load()).running for engine in engines] == [8, 8])
    assert {handle.status().attempts for handle in handles} == {1}


def test_a_shuffled_job_reads_each_document_once_whichever_way_it_came(bare):
    documents = [f"{number} " + "text " * 1600 for number in range(12)]
    handles = post(bare, [{"prompt": f"{text} Who?", "max_tokens": 2} for text in documents * 12])
    handles += queue_up(bare, f"{documents[0]} Why?", max_tokens=2)
    args = SimulatedArgs(slots=2, token_seconds=0, cache_tokens=7000)
    add_replica(bare, SimulatedEngine(args), max_in_flight=2)
    used = [handle.result(30).response["usage"] for handle in handles]
    assert sum(not u["prompt_tokens_details"]["cached_tokens"] for u in used) == len(documents)


def test_requests_that_are_due_soon_pass_their_tenants_backlog(bare):
    post(bare, [{"prompt": f"later {number}", "expires_in": 86_400} for number in range(10)])
    *_, last = post(bare, [{"prompt": f"soon {n}", "expires_in": 100} for n in range(10)])
    assert last.status().position <= 11
    assert {prompt.split()[0] for prompt in serve_in_turn(bare, 10)} == {"soon"}


def test_jobs_run_side_by_side_and_each_starts_its_longest_answers_first(bare):
    post(bare, [{"prompt": f"large {n}", "max_tokens": 1 + n} for n in range(20)], job="large")
    post(bare, [{"prompt": f"named {n}"} for n in range(20)], job="named")
    post(bare, [{"prompt": "small"}])
    assert set(serve_in_turn(bare, 3)) == {"large 19", "named 0", "small"}
