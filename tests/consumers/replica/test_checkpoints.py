"""What a replica saves of a running answer, and what the next attempt is given."""

import pytest

from queue_service.consumers.replica.output import model_fingerprint
from queue_service.engines.protocol import (
    BusyError,
    Checkpoint,
    Delta,
    EngineDeadError,
    Restart,
)
from queue_service.settings import ModelSettings
from tests.support.held_engine import HeldEngine, add_replica, queue_up
from tests.support.service import eventually
from tests.support.streams import read_until, watch

OFTEN, NEVER = {"checkpoint": 0.01}, {"checkpoint": 3600}


def parts(service):
    rows = service.sql("SELECT text FROM ledger.checkpoints WHERE text <> '' ORDER BY part")
    return [row["text"] for row in rows]


def given(engine, prompt):
    """The checkpoint of the attempt that is running."""
    eventually(lambda: prompt in engine.running)
    return engine.attempts_at(prompt)[-1].checkpoint


def test_a_running_answer_is_saved_in_parts_which_go_when_it_ends(new_service):
    service = new_service(without=["replicas"], workers=OFTEN)
    first = add_replica(service, HeldEngine())
    [handle] = queue_up(service, "a")
    first.say("a", Delta("one\0", (1, 2**31 - 1)))
    eventually(lambda: parts(service) == [b"one\0"])
    first.say("a", Delta(" twö", (3,)))
    eventually(lambda: parts(service) == [b"one\0", " twö".encode()])
    service.stop("held")

    second = add_replica(service, HeldEngine())
    assert given(second, "a") == Checkpoint("one\0 twö", (1, 2**31 - 1, 3))
    second.say("a", Delta(" three", (4,)))
    eventually(lambda: len(parts(service)) == 3)
    second.end("a")
    assert handle.result(30).attempts == 1
    assert parts(service) == []


def test_nothing_is_generated_twice_after_an_error_a_crash_or_a_stop(new_service):
    service = new_service(without=["replicas"], workers=NEVER)
    engine = add_replica(service, HeldEngine())
    [handle] = queue_up(service, "a")
    engine.say("a", Delta("1", (1,)))
    assert parts(service) == []
    engine.end("a", BusyError("503, in the middle of the stream"))
    assert given(engine, "a") == Checkpoint("1", (1,))

    engine.say("a", Delta("2", (2,)))
    engine.end("a", EngineDeadError("gone"))
    assert given(engine, "a") == Checkpoint("12", (1, 2))

    engine.say("a", Delta("", (3,)), Delta("34", (4,)))
    service.stop("held")
    successor = add_replica(service, HeldEngine())
    assert given(successor, "a") == Checkpoint("1234", (1, 2, 3, 4))
    successor.end("a")
    assert handle.result(30).attempts == 3


def test_an_answer_starts_over_where_resuming_would_change_it(new_service):
    service = new_service(without=["replicas"], workers=NEVER)
    old = add_replica(service, HeldEngine(revision="old"))
    queue_up(service, "plain", "restarted", "opaque")
    queue_up(service, "penalised", frequency_penalty=1)
    for prompt in ("plain", "restarted", "opaque", "penalised"):
        old.say(prompt, Delta("1", (1,)))
    old.say("opaque", Delta("2", None), Delta("3", (3,)))
    service.stop("held")

    same = add_replica(service, HeldEngine(revision="old"))
    assert given(same, "penalised") is None
    assert given(same, "opaque") == Checkpoint("1", (1,))
    same.say("restarted", Restart(), Delta("x", (7,)))
    service.stop("held")
    assert given(add_replica(service, HeldEngine(revision="old")), "restarted").text == "x"
    service.stop("held")

    new = add_replica(service, HeldEngine(revision="new"))
    assert given(new, "plain") is None
    new.say("plain", Delta("y", (8,)))
    service.stop("held")
    assert given(add_replica(service, HeldEngine(revision="new")), "plain") == Checkpoint("y", (8,))


def test_a_checkpoint_outlasts_an_attempt_that_starts_over_and_says_nothing(new_service):
    service = new_service(without=["replicas"], workers=NEVER)
    old = add_replica(service, HeldEngine(revision="old"))
    [handle] = queue_up(service, "a")
    with watch(service.http, handle.id) as events:
        old.say("a", Delta("1", (1,)), Delta("2", None))
        read_until(events, "12", [])
    service.stop("held")

    assert given(add_replica(service, HeldEngine(revision="new")), "a") is None
    eventually(lambda: parts(service) == [b"1"])
    service.stop("held")
    assert given(add_replica(service, HeldEngine(revision="old")), "a") == Checkpoint("1", (1,))


@pytest.mark.parametrize(
    ("changes", "is_same"),
    [
        ({"accelerator": {"type": "TPU-V6E"}, "max_in_flight": 8}, True),
        ({"engine": {"type": "vllm", "args": {"max_num_seqs": 8}}}, True),
        ({"engine": {"type": "vllm", "args": {"quantization": "fp8"}}}, False),
        ({"engine": "transformers"}, False),
        ({"weights": "other"}, False),
    ],
)
def test_pools_share_checkpoints_unless_their_answers_differ(changes, is_same):
    model = {"name": "chat", "weights": "w", "engine": "vllm"}
    one, other = (
        model_fingerprint(ModelSettings.model_validate(m), "r") for m in (model, model | changes)
    )
    assert (one == other) is is_same
