"""A response's events: the same from any process at any time, and never wrong text in silence."""

import openai
import pytest

from queue_service.engines.protocol import BadRequestError, Delta, EngineDeadError, Restart
from queue_service.engines.simulated.model import expected_text
from tests.support.responses import client, on_kafka, request_of, sdk, serving
from tests.support.service import eventually
from tests.support.streams import another_api, lose_replica

__all__ = ["client"]


@pytest.fixture(scope="module")
def service(new_document):
    with serving(new_document) as shared:
        yield shared


def text_of(events):
    return "".join(event.delta for event in events if event.type == "response.output_text.delta")


def outline(events):
    return [(event.sequence_number, event.type, getattr(event, "delta", None)) for event in events]


def begun(client, engine, *deltas, background=True):
    """A stream of the prompt `a`, and its events as far as the deltas' text."""
    stream = client.responses.create(model="held", input="a", stream=True, background=background)
    engine.say("a", *deltas)
    seen = []
    while text_of(seen) != "".join(delta.text for delta in deltas):
        seen.append(next(stream))
    return stream, seen


def test_the_sdks_helper_streams_a_foreground_call(client):
    with client.responses.stream(model="chat", input="Why?") as stream:
        events = list(stream)
        response = stream.get_final_response()
    assert text_of(events) == response.output_text == expected_text({"prompt": "Why?"})
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [event.type for event in events[:2]] == ["response.created", "response.in_progress"]
    with pytest.raises(openai.BadRequestError, match="background"):
        client.responses.retrieve(response.id, stream=True)


def test_the_helper_takes_reasoning_and_calls_after_the_text(client, engine):
    call = {"id": "c1", "function": {"name": "f", "arguments": '{"a": 1}'}}
    message = {"content": "Wait.", "reasoning": "Hm", "tool_calls": [call]}
    with client.responses.stream(model="held", input="a") as stream:
        engine.end("a", {"choices": [{"message": message}]})
        events = list(stream)
        output = stream.get_final_response().output
    assert [item.type for item in output] == ["reasoning", "message", "function_call"]
    assert [e.delta for e in events if e.type.endswith(".delta")] == ["Wait.", "Hm", '{"a": 1}']


def test_any_process_gives_exactly_the_rest_while_it_runs_and_afterwards(service, client, engine):
    stream, seen = begun(client, engine, Delta("one tw", (1,)), Delta("o\n\ndata: 語", (2,)))
    stream.close()
    response_id, last = seen[0].response.id, seen[-1].sequence_number
    with another_api(service) as api, sdk(api) as other:
        with other.responses.retrieve(response_id, stream=True, starting_after=last) as rest:
            engine.say("a", Delta(" three fo", (3,)))
            seen.append(next(rest))
            engine.end("a", whole := "one two\n\ndata: 語 three four")
            seen += rest
        assert text_of(seen) == seen[-1].response.output_text == whole
        assert [event.sequence_number for event in seen] == list(range(len(seen)))
        assert list(other.responses.retrieve(response_id, stream=True)) == seen
        for number in range(len(seen)):
            rest = other.responses.retrieve(response_id, stream=True, starting_after=number)
            assert list(rest) == seen[number + 1 :]
        with other.responses.stream(response_id=response_id, starting_after=last) as helper:
            assert outline(helper) == outline(seen[last + 1 :])


def test_a_stream_can_be_joined_while_the_request_is_on_kafka(service, client):
    with on_kafka(service):
        response = client.responses.create(input="Why?", background=True)
        stream = client.responses.retrieve(response.id, stream=True)
    events = list(stream)
    assert text_of(events) == expected_text({"prompt": "Why?"})
    assert outline(events) == outline(client.responses.retrieve(response.id, stream=True))


@pytest.mark.parametrize("background", [True, False])
def test_a_stream_with_a_key_opens_on_kafka_and_never_gives_another_bodys_text(
    service, client, background
):
    key = {"Idempotency-Key": f"on-kafka-{background}"}
    asked = {"stream": True, "background": background, "extra_headers": key, "timeout": 10}
    with on_kafka(service):
        first = client.responses.create(input="Why?", **asked)
        service.sql("DELETE FROM ledger.key_reservations")  # As if Postgres had been down for it.
        second = client.responses.create(input="How?", **asked)
        assert next(first).response.id == next(second).response.id
    assert text_of(first) == expected_text({"prompt": "Why?"})
    seen = []
    with pytest.raises(openai.APIError) as raised:
        seen.extend(second)
    assert (raised.value.code, text_of(seen)) == ("idempotency_conflict", "")


def test_a_death_that_resumes_does_not_show(service, client, engine):
    stream, seen = begun(client, engine, Delta("one ", (1,)))
    successor = lose_replica(service)
    successor.say("a", Delta("two ", (2,)))
    seen.append(next(stream))
    successor.end("a", "one two three")
    seen += stream
    assert successor.attempts_at("a")[0].checkpoint.text == "one "
    assert text_of(seen) == "one two three"
    assert list(client.responses.retrieve(seen[0].response.id, stream=True)) == seen


def no_token_ids(service, engine):
    return lose_replica(service)


def other_weights(service, engine):
    return lose_replica(service, revision="other")


def no_continuation(service, engine):
    successor = lose_replica(service)
    successor.say("a", Restart())
    return successor


def two_deaths(service, engine):
    lose_replica(service).say("a", Delta("uno ", (1,)))
    return lose_replica(service)


def engine_deaths(service, engine):
    for _ in range(2):
        engine.end("a", EngineDeadError("Gone."))
    return engine


def engine_back_with_other_weights(service, engine):
    engine.revision = "other"
    engine.end("a", EngineDeadError("Gone."))
    return engine


@pytest.mark.parametrize(
    ("token_ids", "start_over"),
    [
        (None, no_token_ids),
        ((1,), other_weights),
        ((1,), no_continuation),
        (None, two_deaths),
        (None, engine_deaths),
        ((1,), engine_back_with_other_weights),
    ],
)
def test_a_start_over_is_an_error_on_every_stream_and_the_answer_stands(
    service, client, engine, token_ids, start_over
):
    stream, seen = begun(client, engine, Delta("one ", token_ids))
    response_id, last = seen[0].response.id, seen[-1].sequence_number
    successor = start_over(service, engine)
    successor.say("a", Delta("uno dos ", token_ids))
    resumed = client.responses.retrieve(response_id, stream=True, starting_after=last)
    successor.end("a", "uno dos tres")
    for events in (stream, resumed):
        with pytest.raises(openai.APIError, match="started over"):
            seen.extend(events)
    assert text_of(seen) == "one "
    helper = client.responses.stream(response_id=response_id, starting_after=last)
    with pytest.raises(openai.ConflictError, match="started over"), helper:
        pass
    assert client.responses.retrieve(response_id).output_text == "uno dos tres"


def test_text_that_a_resumption_would_drop_is_held_back(service, client, engine):
    stream, seen = begun(client, engine, Delta("one ", (1,)))
    engine.say("a", Delta("two ", None))
    # Parts are saved together, so once the witness's text is out, all that would be is.
    witness = service.client.submit("b", model="held")
    engine.say("b", Delta("x", (1,)))
    assert next(iter(witness.stream())) == "x"
    lose_replica(service).end("a", "one dos")
    assert text_of([*seen, *stream]) == "one dos"


@pytest.mark.parametrize("background", [True, False])
def test_the_first_stream_goes_on_where_a_new_answer_repeats_the_old(
    service, client, engine, background
):
    stream, seen = begun(client, engine, Delta("one ", None), background=background)
    lose_replica(service).end("a", "one two")
    assert text_of([*seen, *stream]) == "one two"


def test_dropping_a_foreground_stream_cancels_it(service, client, engine):
    stream, seen = begun(client, engine, Delta("one ", (1,)), background=False)
    stream.close()
    eventually(lambda: request_of(service, seen[0].response.id).status().status == "cancelled")


@pytest.mark.parametrize(("state", "kind"), [("cancelled", "incomplete"), ("failed", "failed")])
def test_an_end_without_an_answer_ends_every_stream(client, engine, state, kind):
    stream, seen = begun(client, engine, Delta("one two ", (1,)))
    response_id, last = seen[0].response.id, seen[-1].sequence_number
    if state == "cancelled":
        client.responses.cancel(response_id)
    else:
        engine.end("a", BadRequestError("invalid_request", "No."))
    [end] = stream
    assert (end.type, end.response.status) == (f"response.{kind}", state)
    assert list(client.responses.retrieve(response_id, stream=True, starting_after=last)) == [end]


def test_a_response_that_is_cancelled_on_kafka_reads_so_from_then_on(service, client):
    with on_kafka(service):
        gone, kept = (client.responses.create(input="Hi", background=True).id for _ in range(2))
        assert client.responses.cancel(gone).status == "cancelled"
        assert client.responses.retrieve(gone).status == "cancelled"
        assert client.responses.retrieve(kept).status == "queued"
        stream = client.responses.retrieve(gone, stream=True)
    first, *_, last = stream
    assert (first.response.status, last.response.status) == ("queued", "cancelled")
    assert request_of(service, gone).wait(30).status == "cancelled"
