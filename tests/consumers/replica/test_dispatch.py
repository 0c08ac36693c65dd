"""A real replica on a simulated server: the limit that it finds, and the slots that it frees."""

import httpx
import pytest

from queue_service.consumers.replica.replica import Replica
from queue_service.engines.protocol import BusyError
from queue_service.engines.simulated import expected_text
from queue_service.engines.simulated.server import serve
from queue_service.settings.engines import OpenAISettings, SimulatedArgs
from tests.support.held_engine import HeldEngine, add_replica, holds, queue_up
from tests.support.service import ENDLESS, eventually


@pytest.fixture
def bare(new_service):
    return new_service(without=["replicas"])


@pytest.fixture
def on_server(bare):
    """Start a replica on a new server. Return a probe of what runs and what waits there."""
    servers = []

    def start(**args):
        servers.append(serve(SimulatedArgs(**args)))
        url = bare.run(servers[-1].__aenter__())
        engine = OpenAISettings(type="openai", base_url=url)
        model = bare.settings.models[0].model_copy(update={"engine": engine})
        bare.add("remote", Replica(bare.settings, bare.database, model, "remote"))

        def load():
            figures = http.get(url.removesuffix("v1") + "load").json()
            return figures["running"], figures["waiting"]

        return load

    with httpx.Client(trust_env=False) as http:
        yield start
    bare.stop("remote")
    bare.run(servers[0].__aexit__(None, None, None))


def submit_many(service, count, **fields):
    documents = [{"prompt": str(i)} | fields for i in range(count)]
    accepted = service.http.post("/v1/requests", json=documents).json()["data"]
    eventually(lambda: service.model()["queued"] == count)
    return [service.client.get(status["id"]) for status in accepted]


def test_it_fills_a_server_of_unknown_size_and_leaves_the_rest_in_the_queue(bare, on_server):
    submit_many(bare, 600, max_tokens=100, ignore_eos=True)
    load = on_server(slots=300, token_seconds=5)
    assert eventually(lambda: (figures := load())[0] == 300 and figures[1])
    assert bare.model()["queued"] >= 100


def test_behind_a_limit_every_request_succeeds_at_its_first_attempt(bare, on_server):
    handles = submit_many(bare, 60, max_tokens=8)
    on_server(token_seconds=0.005, server={"metrics": False, "max_requests": 4, "retry_after": 30})
    for i, handle in enumerate(handles):
        status = handle.result(20)
        assert (status.text, status.attempts) == (
            expected_text({"prompt": str(i), "max_tokens": 8}),
            1,
        )


def test_after_a_refusal_ended_requests_are_replaced_and_no_more(bare):
    queue_up(bare, *"abc")
    engine = add_replica(bare, HeldEngine())
    assert holds(engine, "abc")
    engine.end("c", BusyError("429", retry_after=60))
    queue_up(bare, "d")
    eventually(lambda: bare.model()["queued"] == 2)
    engine.end("a")
    assert holds(engine, "bc")
    assert bare.model()["queued"] == 1


def test_a_request_that_is_always_refused_does_not_close_the_slots_one_by_one(bare):
    queue_up(bare, *"xabcdefghij")
    # Nothing ever waits in this engine, so without a cap the limit would soon rise.
    engine = add_replica(bare, HeldEngine(slots=5), max_in_flight=6)
    assert holds(engine, "xabcde")
    for ending in ("a", "b", None):
        engine.end("x", BusyError("429", retry_after=60))
        eventually(lambda: ending is None or bare.model()["queued"] == 6)  # noqa: B023
        if ending:
            engine.end(ending)
    for ending, running in (("c", "def"), ("d", "efg"), ("e", "fgh")):
        engine.end(ending)
        assert holds(engine, running)
    assert len(engine.attempts_at("x")) == 3


@pytest.mark.parametrize("how", ["cancelled", "expired"])
def test_an_ended_request_frees_its_slot_or_its_place_in_the_servers_queue(bare, on_server, how):
    def end(handle):
        if how == "cancelled":
            handle.cancel()
        else:
            due = "UPDATE ledger.queue SET expires_at = now() WHERE seq = $1"
            bare.sql(due, handles.index(handle) + 1)
        assert handle.wait(30).status == how

    load, handles = on_server(slots=1), []
    for waiting in range(3):
        handles += queue_up(bare, str(waiting), expires_in=600, **ENDLESS)
        eventually(lambda: load() == (1, waiting))  # noqa: B023
    for handle, left in ((handles[1], (1, 1)), (handles[0], (1, 0)), (handles[2], (0, 0))):
        end(handle)
        eventually(lambda: load() == left)  # noqa: B023
