import pytest

from queue_service.engines.protocol import BusyError
from queue_service.ledger.db.database import open_database
from queue_service.settings import PostgresSettings, parse_settings
from tests.support.fixtures import execute, run
from tests.support.held_engine import HeldEngine, add_replica, holds, queue_up
from tests.support.relay import Relay
from tests.support.service import Service, eventually, simulated


@pytest.fixture
def bare(new_service):
    return new_service(without=["replicas"])


def test_each_freed_slot_is_filled_while_the_others_still_run(bare):
    queue_up(bare, *"abcdef")
    engine = add_replica(bare, HeldEngine(slots=2), max_in_flight=3)
    assert holds(engine, "abc")
    engine.end("b")
    assert holds(engine, "acd")
    engine.end("d")
    assert holds(engine, "ace")
    assert bare.model()["queued"] == 1


def test_max_in_flight_caps_an_engine_of_unknown_size(bare):
    queue_up(bare, *"abc")
    engine = add_replica(bare, HeldEngine(), max_in_flight=2)
    assert holds(engine, "ab")
    assert bare.model()["queued"] == 1
    engine.end("a")
    assert holds(engine, "bc")


def test_the_engine_gets_the_body_as_written_and_none_of_the_queues_fields(bare):
    engine = add_replica(bare, HeldEngine())
    schema = {"name": "s", "schema": {"properties": {"zebra": {}, "apple": {}, "mango": {}}}}
    answer_format = {"type": "json_schema", "json_schema": schema}
    ours = {
        "custom_id": "c",
        "priority": 1,
        "expires_in": 60,
        "metadata": {"m": "\0"},
        "stream": True,
    }
    handle = bare.client.submit("a\0b", response_format=answer_format, **ours)
    engine.end("a\0b", "c\0d")
    [body] = (attempt.body for attempt in engine.attempts)
    assert body.keys() == {"messages", "model", "response_format"}
    seen = body["response_format"]["json_schema"]["schema"]["properties"]
    assert list(seen) == ["zebra", "apple", "mango"]
    status = handle.result(30)
    assert (status.text, status.metadata, status.revision) == ("c\0d", {"m": "\0"}, "held")


def test_whatever_an_engine_answers_is_stored_as_strict_json(bare):
    engine = add_replica(bare, HeldEngine())
    handle = bare.client.submit("a")
    engine.end("a", {"choices": [{"text": "cut \ud83d", "logprob": float("-inf")}], "usage": 7})
    status = handle.result(30)
    assert status.response["choices"] == [{"text": "cut \ufffd", "logprob": None}]
    assert status.usage is None


def test_a_busy_engine_costs_a_request_nothing(bare):
    engine = add_replica(bare, HeldEngine())
    handle = bare.client.submit("a")
    for _ in range(bare.settings.workers.max_faults + 1):
        engine.end("a", BusyError("429", retry_after=0.01))
    engine.end("a")
    assert handle.result(30).attempts == 1


def test_a_bug_in_an_engine_is_retried_and_harms_no_neighbour(bare):
    engine = add_replica(bare, HeldEngine())
    unlucky, neighbour = queue_up(bare, "a", "b")
    engine.end("a", KeyError("choices"))
    engine.end("a")
    engine.end("b")
    assert [handle.result(30).attempts for handle in (unlucky, neighbour)] == [2, 1]


def test_an_engine_that_cannot_start_shows_why_and_takes_no_request(new_service):
    service = new_service(models=[simulated(faults={"start_error": "No memory for the cache."})])
    [handle] = queue_up(service, "a")
    eventually(lambda: service.model()["blocked_reason"] == "No memory for the cache.")
    assert service.model()["replicas"][0]["state"] == "failed"
    assert (handle.status().status, handle.status().attempts) == ("queued", 0)


def test_expiry_stops_running_work(bare):
    engine = add_replica(bare, HeldEngine())
    handle = bare.client.submit("a", expires_in=600)
    assert holds(engine, "a")
    bare.sql("UPDATE ledger.queue SET expires_at = now()")
    assert handle.wait(30).status == "expired"
    assert holds(engine, "")


def test_a_draining_replica_finishes_what_it_can_and_hands_back_the_rest(new_service):
    service = new_service(without=["replicas"], workers={"drain": 0.01})
    leaving = add_replica(service, HeldEngine())
    finished, unfinished = queue_up(service, "a", "b")
    assert holds(leaving, "ab")
    service.run(service.consumers["held"].drain())
    [late] = queue_up(service, "c")
    leaving.end("a")
    assert finished.result(30).attempts == 1
    service.stop("held")
    assert len(leaving.attempts) == 2
    assert service.model()["replicas"] == []

    service.start("replicas")
    assert [handle.result(30).attempts for handle in (unfinished, late)] == [1, 1]


def test_a_replica_that_is_cut_off_loses_its_requests_and_its_late_answer(bare):
    with Relay(bare.settings.postgres.url.get_secret_value()) as relay:
        opening = open_database(PostgresSettings(url=relay.url))
        cut_off = add_replica(bare, HeldEngine(), "cut-off", bare.run(opening.__aenter__()))
        [handle] = queue_up(bare, "a")
        assert holds(cut_off, "a")
        relay.cut()
        cut_off.end("a", "stale")

        successor = add_replica(bare, HeldEngine())
        assert holds(successor, "a")
        relay.restore()
        eventually(lambda: len(bare.model()["replicas"]) == 2)
        # A drain returns once the replica holds nothing, so its answer can no longer arrive.
        bare.run(bare.consumers["cut-off"].drain())
        assert handle.status().status == "running"
        successor.end("a", "current")
        assert (handle.result(30).text, handle.status().attempts) == ("current", 2)
        bare.stop("cut-off")
        bare.run(opening.__aexit__(None, None, None))


def test_an_outage_of_postgres_longer_than_a_lease_takes_no_claim_away(new_document):
    document = new_document(workers={"lease": 3})
    with Relay(document["postgres"]["url"]) as relay:
        service = Service(parse_settings(document | {"postgres": {"url": relay.url}}), ["replicas"])
        try:
            engine = add_replica(service, HeldEngine())
            ending, lasting = queue_up(service, "a", "b")
            assert holds(engine, "ab")
            relay.cut()
            engine.end("a")
            lapsed = "SELECT FROM ledger.replicas WHERE lease_until < now()"
            eventually(lambda: run(execute(document["postgres"]["url"], lapsed)))
            relay.restore()
            assert ending.result(30).attempts == 1
            engine.end("b")
            assert lasting.result(30).attempts == 1
        finally:
            service.close()
