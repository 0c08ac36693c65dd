"""Tokens that were read or made are counted once, however a request ends."""

import openai
import pytest

from queue_service.engines.http.assembly import StreamAssembler
from queue_service.engines.protocol import (
    Attempt,
    BadRequestError,
    Delta,
    EngineDeadError,
    TransientError,
)
from queue_service.engines.simulated.server import serve
from queue_service.protocol.bodies import CHAT
from queue_service.settings.engines import SimulatedArgs
from tests.support import batching
from tests.support.held_engine import HeldEngine, add_replica, holds, queue_up
from tests.support.service import ENDLESS, eventually, simulated

PRICES = {"chat": {"input": 1e6, "output": 1e6}}


def words(count):
    return Delta("w " * count, (7,) * count, prompt_tokens=11)


def total(service):
    return service.http.get("/v1/usage").json()["total"]


def settled(service):
    """The input and output tokens, once no replica has any left to report."""
    eventually(lambda: not service.sql("SELECT FROM ledger.queue"))
    eventually(lambda: not service.sql("SELECT FROM ledger.stopped_claims"))
    return total(service)["input_tokens"], total(service)["output_tokens"]


@pytest.fixture
def held(new_service):
    service = new_service(["replicas"], prices=PRICES, workers={"checkpoint": 60, "max_faults": 2})
    return service, add_replica(service, HeldEngine())


@pytest.mark.parametrize("how", ["cancel", "expiry", "erase", "bulk erase", "refusal"])
def test_a_request_that_is_cut_short_counts_what_it_had_made(held, how):
    service, engine = held
    handle, _ = queue_up(service, "a", "no output")
    watching = handle.stream()
    engine.say("a", words(5))
    assert next(watching)  # These are saved, and the next may not be.
    watching.close()
    engine.say("a", words(3))
    if how == "cancel":
        handle.cancel()
    elif how == "expiry":
        service.sql("UPDATE ledger.queue SET expires_at = now()")
    elif how == "erase":
        service.http.delete(f"/v1/requests/{handle.id}").raise_for_status()
    elif how == "bulk erase":
        service.http.post("/v1/requests/erase", json={"model": "chat"}).raise_for_status()
    else:
        engine.end("a", BadRequestError("content_filter", "No."))
        handle.wait(30)
    eventually(lambda: "a" not in engine.running)
    service.http.post("/v1/requests/cancel", json={"model": "chat"}).raise_for_status()
    assert settled(service) == (11, 8)
    assert (total(service)["requests"], total(service)["cost"]) == (2, 19)


@pytest.mark.parametrize("fault", [TransientError, EngineDeadError])
def test_work_that_is_done_again_counts_once(held, fault):
    service, engine = held
    [handle] = queue_up(service, "a", n=2)
    for made in (9, 4):
        engine.say("a", Delta("w", None, made, 11))
        if made == 9:
            engine.end("a", fault("It broke."))
    handle.cancel()
    assert settled(service) == (11, 9)


def test_a_request_that_is_cancelled_between_two_replicas_counts_its_checkpoint(held):
    service, engine = held
    [handle] = queue_up(service, "a")
    engine.say("a", words(6))
    service.stop("held")
    assert handle.status().status == "queued"
    handle.cancel()
    assert settled(service) == (11, 6)


def test_a_cancelled_batch_counts_its_running_lines(held):
    service, engine = held
    with openai.OpenAI(base_url=f"{service.url}/v1", api_key="none") as client:
        batch = batching.start(client, [batching.line(name, name) for name in "ab"])
        assert holds(engine, "ab")
        for name in "ab":
            engine.say(name, words(4))
        client.batches.cancel(batch.id)
        assert settled(service) == (22, 8)
        batch = batching.ended(client, batch)
    assert (batch.usage.input_tokens, batch.usage.output_tokens) == (22, 8)
    assert batching.counts(batch) == (2, 0, 2)


def test_an_answer_with_no_usage_is_estimated_from_its_text_and_not_its_media(held):
    service, engine = held
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 4000}}
    messages = [
        {"role": "user", "content": "a" * 40},
        {"role": "user", "content": [image, {"type": "text", "text": "b" * 20}]},
    ]
    handle = service.client.submit(messages=messages)
    engine.end("a" * 40, "c" * 28)
    assert handle.result(30).usage is None
    assert settled(service) == (15, 7)


@pytest.mark.parametrize(("kind", "n"), [("simulated", 1), ("simulated", 3), ("openai", 1)])
def test_a_caller_who_hangs_up_on_a_stream_pays_for_what_it_got(new_service, service, kind, n):
    args = {"token_seconds": 0.002, "delta_seconds": 0.02}
    server = serve(SimulatedArgs(**args))
    url = service.run(server.__aenter__())
    remote = {"name": "chat", "engine": {"type": "openai", "base_url": url}}
    own = new_service(models=[remote if kind == "openai" else simulated(**args)])
    prompt = own.client.submit("Tell a story", max_tokens=1).result(30).usage["prompt_tokens"]
    got, messages = 0, [{"role": "user", "content": "Tell a story"}]
    with openai.OpenAI(base_url=f"{own.url}/v1", api_key="none") as client:
        create = client.chat.completions.create
        with create(
            model="chat", messages=messages, n=n, stream=True, extra_body=ENDLESS
        ) as stream:
            for chunk in stream:
                if (got := got + len((chunk.choices[0].delta.content or "").split())) >= 100:
                    break
    read, made = settled(own)
    service.run(server.__aexit__(None, None, None))
    assert read == 2 * prompt
    assert made - 1 >= n * got
    assert (made - 1) % n == 0


def test_a_servers_chunks_count_for_every_choice_and_only_where_they_hold_output():
    assembler = StreamAssembler(Attempt("id", "tenant", CHAT, {"n": 2}))
    call = {"index": 0, "id": "c1", "function": {"name": "look", "arguments": "{"}}
    choices = [
        ({"index": 0, "delta": {"role": "assistant", "content": ""}}, 0),
        ({"index": 0, "delta": {"content": " information"}}, 1),
        ({"index": 1, "delta": {"reasoning": "Hm"}}, 1),
        ({"index": 1, "delta": {"tool_calls": [call]}}, 1),
        ({"index": 1, "delta": {"content": "a b c"}, "token_ids": [1, 2, 3]}, 3),
        ({"index": 0, "delta": {"content": "word" * 10}}, 10),
        ({"index": 0, "delta": {}, "finish_reason": "stop"}, 0),
    ]
    assert [assembler.add({"choices": [c]}).new_tokens for c, _ in choices] == [
        n for _, n in choices
    ]
    assert assembler.add({"choices": [], "usage": {}}).new_tokens == 0
