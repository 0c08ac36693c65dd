"""A replica holds only so many bytes of requests and of their expected answers."""

import orjson
import pytest

from queue_service.ledger.db.database import request_lock
from queue_service.ledger.queue.placing import place_all
from queue_service.protocol.bodies import CHAT, COMPLETIONS, EMBEDDINGS, RESPONSES
from queue_service.protocol.footprints import SMALL_BYTES, footprint
from queue_service.protocol.request import Request
from tests.support.held_engine import HeldEngine, add_replica, holds, queue_up
from tests.support.service import eventually

MIB = 1 << 20


@pytest.fixture
def bare(new_service):
    return new_service(without=["replicas"], auth="keys", workers={"max_bytes": "7MiB"})


def padded(mebibytes):
    return {"user": "a" * int(mebibytes * MIB)}


def submit_as(service, tenant, prompts, **fields):
    client = service.client_with(service.new_key(tenant))
    for prompt in prompts:
        handle = client.submit(prompt, **fields)
        eventually(lambda: handle.status().status != "pending")  # noqa: B023


@pytest.mark.parametrize(
    "fields", [padded(2), {"n": 128}, {"logprobs": True, "top_logprobs": 20, "max_tokens": 1200}]
)
def test_large_requests_wait_in_the_queue_and_a_small_one_passes_them(bare, fields):
    handles = queue_up(bare, *"abcde", **fields)
    queue_up(bare, "s")
    engine = add_replica(bare, HeldEngine())
    assert holds(engine, "abcs")
    assert [(s.status, s.attempts) for s in (h.status() for h in handles[3:])] == [
        ("queued", 0)
    ] * 2
    engine.end("b")
    assert holds(engine, "acds")
    other = add_replica(bare, HeldEngine(), "other")
    assert holds(other, "e")


def test_one_over_the_limit_runs_and_smaller_ones_do_not_starve_it(bare):
    engine = add_replica(bare, HeldEngine())
    submit_as(bare, "many", "abcdef", **padded(2))
    assert holds(engine, "abc")
    submit_as(bare, "one", "X", **padded(9))
    submit_as(bare, "small", "s")
    assert holds(engine, "abcs")
    for prompt in "abc":
        engine.end(prompt)
    # It had waited longer. Now its tenant holds more than the other, so room is kept from `e`.
    assert holds(engine, "ds")
    engine.end("d")
    assert holds(engine, "Xs")
    assert not engine.attempts_at("e")
    engine.end("X")
    assert holds(engine, "efs")


def test_a_cancel_of_the_one_that_waits_frees_what_was_kept_for_it(bare):
    engine = add_replica(bare, HeldEngine())
    queue_up(bare, "a", **padded(2))
    [huge] = queue_up(bare, "X", **padded(6))
    submit_as(bare, "other", "s")
    assert holds(engine, "as")
    huge.cancel()
    submit_as(bare, "other", "bc", **padded(2))
    assert holds(engine, "abcs")


def test_a_large_answer_that_is_slow_to_store_holds_up_no_small_one(bare):
    engine = add_replica(bare, HeldEngine())
    large, small = queue_up(bare, "large", "small")
    session = bare.database.session()
    bare.run(bare.run(session.__aenter__()).execute("SELECT pg_advisory_lock($1)", request_lock(1)))
    engine.end("large", "a" * (3 * MIB))
    engine.end("small")
    assert (small.result(30).text, large.status().status) == ("done", "running")
    bare.run(session.__aexit__(None, None, None))
    assert len(large.result(30).text) == 3 * MIB


def test_requests_from_before_the_upgrade_count_by_their_bodies(bare):
    queue_up(bare, *"abc", **padded(3))
    bare.sql("UPDATE ledger.requests SET footprint = NULL")
    engine = add_replica(bare, HeldEngine())
    assert holds(engine, "ab")
    assert bare.model()["queued"] == 1


@pytest.mark.parametrize(
    ("url", "body", "least"),
    [
        (EMBEDDINGS, {"input": ["a"] * 2048}, 100 * MIB),
        (EMBEDDINGS, {"input": [[1]] * 2048, "dimensions": 256}, 10 * MIB),
        (COMPLETIONS, {"prompt": ["a"] * 2048}, 30 * MIB),
        (COMPLETIONS, {"prompt": "a" * 40_000, "echo": True, "logprobs": 20}, 15 * MIB),
        (RESPONSES, {"include": ["message.output_text.logprobs"], "top_logprobs": 20}, MIB),
        (CHAT, {"n": 128, "logprobs": True, "max_tokens": 2**31}, 1024 * MIB),
    ],
)
def test_what_multiplies_an_answer_counts(url, body, least):
    assert least <= footprint(url, body, len(orjson.dumps(body))) < 2**31


@pytest.mark.parametrize(
    ("url", "body"),
    [
        (CHAT, b'{"max_tokens": 100000}'),
        (CHAT, b'{"max_tokens": 1, "logprobs": true, "top_logprobs": 20}'),
        (EMBEDDINGS, b'{"input": [1, 2, 3]}'),
        *((CHAT, broken) for broken in (b"{", b"[]", b'{"n": "many"}', b'{"n": -5}')),
    ],
)
def test_usual_and_broken_bodies_are_small(url, body):
    request = Request(id="", tenant="", created_at=None, fingerprint=b"", url=url, body=body)
    assert len(body) <= place_all([request])[0].footprint <= SMALL_BYTES
