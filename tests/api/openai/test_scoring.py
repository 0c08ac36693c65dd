"""Reranking, and what a model can't serve, on every way in."""

import contextlib
import json

import pytest
from confluent_kafka import Producer

from queue_service.consumers.replica.replica import Replica
from queue_service.settings import parse_settings
from tests.support import batching
from tests.support.service import Service, eventually, simulated
from tests.support.sync_calls import asking, sdk

DOCUMENTS = ["Tax law", "A red cat sleeps", "A red car"]
RERANK = {"query": "red cat", "documents": DOCUMENTS}
SCORE = {"text_1": "red cat", "text_2": DOCUMENTS}


@pytest.fixture(scope="module")
def service(new_document):
    """`local` has no replica, so only the submit can refuse its requests."""
    local = {"name": "local", "engine": "transformers", "weights": "nobody/has-this"}
    models = [simulated() | {"stop": ["\n"]}, local]
    settings = parse_settings(new_document(models=models, default_model="chat", auth="keys"))
    with contextlib.closing(Service(settings, without=["replicas"])) as shared:
        shared.add("chat", Replica(settings, shared.database, settings.models[0], "chat"))
        yield shared


def order(response):
    return [result["index"] for result in response["results"]]


def through_kafka(service, key, envelope):
    producer = Producer({"bootstrap.servers": service.settings.kafka.bootstrap_servers})
    value = json.dumps(envelope | {"idempotency_key": key, "custom_id": key})
    producer.produce(service.settings.kafka.requests_topic, value)
    assert producer.flush(30) == 0
    return eventually(lambda: next(service.client.list(custom_id=key), None))


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank", "/rerank"])
def test_a_rerank_call_is_a_request_that_is_stored(service, path):
    reply = service.http.post(path, json=RERANK | {"top_n": 2, "custom_id": "mine"})
    assert order(reply.json()) == [1, 2]
    assert reply.json()["results"][0]["document"]["text"] == DOCUMENTS[1]
    status = service.client.get(reply.headers["x-request-id"]).status()
    assert (status.response, status.custom_id, status.text) == (reply.json(), "mine", None)


@pytest.mark.parametrize("path", ["/v1/score", "/score"])
def test_a_score_call_keeps_the_order_and_is_metered(service, path):
    http = service.http_with(service.new_key(f"scorer{len(path)}"))
    response = http.post(path, json=SCORE).raise_for_status().json()
    tax, cat, car = (row["score"] for row in response["data"])
    assert cat > car > tax
    used = http.get("/v1/usage").json()["total"]
    assert (used["input_tokens"], used["output_tokens"]) == (response["usage"]["total_tokens"], 0)


def test_a_submit_can_be_retried_with_changes_and_kafka_takes_it_too(service):
    first = service.client.submit(url="/v2/rerank", body=RERANK).result(30)
    assert order(first.response) == [1, 2, 0]
    retry = service.http.post(f"/v1/requests/{first.id}/retry", json={"top_n": 1, "url": "/rerank"})
    assert order(service.client.get(retry.json()["id"]).result(30).response) == [1]
    found = through_kafka(service, "ranked", {"url": "/rerank", "body": RERANK})
    assert order(service.client.get(found.id).result(30).response) == [1, 2, 0]


def test_a_file_of_vllm_run_batch_runs_as_it_is(service):
    urls = {"/score": SCORE, "/v1/score": SCORE, "/rerank": RERANK, "/v2/rerank": RERANK}
    lines = [batching.line(url, url=url, **body) for url, body in urls.items()]
    with sdk(service) as client:
        mixed = batching.ended(client, batching.start(client, lines, "any"))
        scores = batching.ended(client, batching.start(client, lines[:2], "/score"))
        bodies = [each["response"]["body"] for each in batching.read(client, mixed.output_file_id)]
    assert (batching.counts(mixed), batching.counts(scores)) == ((4, 4, 0), (2, 2, 0))
    assert bodies[0]["data"] == bodies[1]["data"] and order(bodies[3]) == [1, 2, 0]
    assert mixed.usage.input_tokens == sum(body["usage"]["prompt_tokens"] for body in bodies)


def test_media_to_score_must_be_on_a_listed_host(service):
    image = {"type": "image_url", "image_url": {"url": "http://127.0.0.1:9/a.png"}}
    reply = service.http.post(
        "/v1/rerank", json=RERANK | {"documents": ["a", {"content": [image]}]}
    )
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "documents")


@pytest.mark.parametrize(
    ("fields", "code", "named"),
    [
        ({"min_tokens": 5}, "unsupported_parameter", "`min_tokens`"),
        ({"structured_outputs": {"json": {"type": "int"}}}, "invalid_schema", "'int'"),
    ],
)
def test_what_cannot_be_served_is_refused_on_every_way_in(service, fields, code, named):
    body = asking("Hi", "local") | fields
    errors = [
        service.http.post(path, json=sent).json()["error"]
        for path, sent in [
            ("/v1/requests", body),
            ("/v1/chat/completions", body | {"stream": True}),
            ("/v1/completions", {"model": "local", "prompt": "Hi"} | fields),
            ("/v1/responses", {"model": "local", "input": "Hi", "background": True} | fields),
        ]
    ]
    errors.append(through_kafka(service, code, body).error.model_dump())
    with sdk(service) as client:
        lines = [batching.line(1), batching.line(2, **body)]
        batch = batching.ended(client, batching.start(client, lines))
        [failed] = batching.read(client, batch.error_file_id)
    errors.append(failed["response"]["body"]["error"])
    assert [(error["code"], named in error["message"]) for error in errors] == [(code, True)] * 6
    assert batching.counts(batch) == (2, 1, 1)
