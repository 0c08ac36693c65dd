"""Anthropic's Message Batches, through the official SDK and checked against its types."""

import json
from functools import partial

import anthropic
import pytest
from anthropic.types.messages import MessageBatch, MessageBatchIndividualResponse

from queue_service.api.anthropic import batch_input
from tests.support.service import eventually

PATH = "/v1/messages/batches"


def item(custom_id, content="Hi", model="chat"):
    params = {"model": model, "max_tokens": 3, "messages": [{"role": "user", "content": content}]}
    return {"custom_id": custom_id, "params": params}


def ended(sdk, batch):
    """The batch's counts that are not zero, and its results by custom id."""
    eventually(lambda: sdk.messages.batches.retrieve(batch.id).processing_status == "ended")
    counts = MessageBatch.model_validate(
        sdk.messages.batches.retrieve(batch.id).to_dict()
    ).request_counts
    lines = (line.to_dict() for line in sdk.messages.batches.results(batch.id))
    results = {
        r.custom_id: r.result for r in map(MessageBatchIndividualResponse.model_validate, lines)
    }
    return {name: count for name, count in counts if count}, results


def test_a_batch_has_every_kind_of_result_and_can_be_deleted(service, sdk):
    batches, client = sdk.messages.batches, service.client_with(sdk.api_key)
    requests = [item("good"), item("long", "word " * 99_999), item("slow", model="unserved")]
    batch = MessageBatch.model_validate(batches.create(requests=requests).to_dict())
    assert (batch.request_counts.processing, batch.results_url) == (3, None)
    eventually(lambda: len(list(client.list(status=["succeeded", "failed"]))) == 2)
    with pytest.raises(anthropic.BadRequestError, match="has not ended"):
        batches.delete(batch.id)
    assert batches.cancel(batch.id).cancel_initiated_at

    counts, results = ended(sdk, batch)
    assert counts == {"succeeded": 1, "errored": 1, "canceled": 1}
    assert results["good"].message.usage.output_tokens == 3
    assert results["long"].error.error.type == "invalid_request_error"
    assert results["slow"].type == "canceled"

    assert batches.delete(batch.id).id == batch.id
    with pytest.raises(anthropic.NotFoundError):
        batches.retrieve(batch.id)
    files = service.http_with(sdk.api_key).get("/v1/files").json()["data"]
    assert (list(client.list()), files, list(batches.list())) == ([], [], [])


def test_a_batch_that_is_cancelled_before_it_is_read_has_a_result_for_each_request(service, sdk):
    service.stop("batches")
    batch = sdk.messages.batches.create(requests=[item("a"), item("b")])
    sdk.messages.batches.cancel(batch.id)
    service.start("batches")
    counts, results = ended(sdk, batch)
    assert (counts, {n: r.type for n, r in results.items()}) == (
        {"canceled": 2},
        {"a": "canceled", "b": "canceled"},
    )


def test_pages_go_both_ways_and_hold_only_ones_own(sdk, new_sdk):
    batches, other = sdk.messages.batches, new_sdk().messages.batches
    made = [batches.create(requests=[item("a")]) for _ in range(4)][::-1]
    names = [batch.id for batch in made]
    assert [batch.id for batch in batches.list(limit=3)] == names
    assert [batch.id for batch in batches.list(before_id=names[3], limit=2).data] == names[1:3]

    ended(sdk, made[0])
    assert list(other.list()) == []
    calls = [other.retrieve, other.cancel, other.delete, lambda name: other.list(after_id=name)]
    for call in [*calls, lambda name: new_sdk().get(f"{PATH}/{name}/results", cast_to=object)]:
        with pytest.raises(anthropic.NotFoundError):
            call(names[0])
    assert ended(sdk, made[0])[0] == {"succeeded": 1}


def test_an_idempotency_key_makes_a_repeat_safe(service, sdk):
    create = partial(sdk.messages.batches.create, extra_headers={"Idempotency-Key": "nightly"})
    first = create(requests=[item("a", model="unserved")])
    assert create(requests=[item("a", model="unserved")]).id == first.id
    with pytest.raises(anthropic.ConflictError):
        create(requests=[item("b")])
    assert len(service.http_with(sdk.api_key).get("/v1/files").json()["data"]) == 1


def body(*items):
    return json.dumps({"requests": items}).encode()


@pytest.mark.parametrize(
    ("content", "status", "said"),
    [
        (body(item("a"), item("a")), 400, "requests[1]: custom_id: 'a' is used twice"),
        (body(item("a"), item("b", model="none")), 404, "requests[1]: "),
        (body(item("a"), {"custom_id": "b", "params": {"max_tokens": 1}}), 400, "params.messages"),
        (body(item("a"), 7), 400, "requests[1]: "),
        (body(item("a", "\ud800")), 400, "requests[0]: "),
        (body(*map(item, "abcd")), 413, "limit of 3 requests"),
        (body(), 400, "must be"),
        (body(item("a"))[:-1] + b', "more": 1}', 400, "must be"),
        (body(item("a"))[:-2], 400, "not JSON"),
        (b'{"requests": [' + b"[" * 100_000, 400, "nested too deeply"),
        (b'{"requests": ["\xff"]}', 400, "not JSON"),
        (b'{"requests": ["a\nb"]}', 400, "not JSON"),
        (b"", 400, "not JSON"),
    ],
    ids=range(13),
)
@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_faulty_body_is_refused_whole_and_leaves_nothing(
    service, sdk, monkeypatch, content, status, said
):
    monkeypatch.setattr(batch_input, "MAX_REQUESTS", 3)
    http = service.http_with(sdk.api_key)
    reply = http.post(PATH, content=content)
    assert reply.status_code == status
    assert said in reply.json()["error"]["message"]
    assert http.get("/v1/files").json()["data"] == http.get(PATH).json()["data"] == []
