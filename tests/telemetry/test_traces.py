"""Traces across the API, Kafka, the ledger, replicas and delivery, as a collector gets them."""

import json
import secrets

import openai
import pytest
from confluent_kafka.admin import NewTopic
from opentelemetry.sdk.trace import TracerProvider

from queue_service.engines.protocol import BusyError, Delta, TransientError
from queue_service.kafka import Producer
from queue_service.protocol import traceparent
from queue_service.settings import parse_settings
from queue_service.settings.telemetry import TraceSettings
from queue_service.telemetry import trace_export, tracing
from tests.support import batching
from tests.support.collector import Collector
from tests.support.held_engine import HeldEngine, add_replica
from tests.support.outside_client import admin, consume, is_empty, produce
from tests.support.service import Service, eventually

CALLER = "00f067aa0ba902b7"
ASK = {"prompt": "private question", "max_tokens": 4}
LIFE = ("accept", "admit", "wait", "chat chat", "publish")


@pytest.fixture(scope="module")
def service(new_document):
    source = {"topic": f"theirs-{secrets.token_hex(4)}", "template": {"prompt": "{{ value }}"}}
    source |= {"results_topic": source["topic"] + ".out", "start": "earliest"}
    settings = parse_settings(new_document(sources=[source]))
    client, topics = admin(settings.kafka), [source["topic"], source["results_topic"]]
    for made in client.create_topics([NewTopic(t, 2, 1) for t in topics]).values():
        made.result()
    eventually(lambda: all(is_empty(settings.kafka, topic) for topic in topics))
    shared = Service(settings)
    yield shared
    shared.close()


@pytest.fixture
def collector(monkeypatch):
    monkeypatch.setattr(trace_export, "_SEND_SECONDS", 0.02)
    collector = Collector()
    tracing.start(TraceSettings(endpoint=collector.url), "test")
    yield collector
    tracing.stop()
    collector.close()


@pytest.fixture
def trace():
    return secrets.token_hex(16)


def header(trace, flags="01"):
    return {"traceparent": f"00-{trace}-{CALLER}-{flags}"}


def submit(service, headers, document=ASK, path="/v1/requests"):
    return service.http.post(path, json=document, headers=headers).raise_for_status().json()


def result_record(service, topic, request_id):
    def find():
        records = consume(service.settings.kafka, topic, 1)
        return [r for r in records if json.loads(r.value())["id"] == request_id]

    return eventually(find)[0]


def test_one_trace_runs_from_the_caller_to_the_webhook_and_the_result(
    service, collector, trace, new_receiver
):
    receiver = new_receiver(500, 200)
    asked = ASK | {"webhook": f"{receiver.url}/private", "metadata": {"private": "private"}}
    request_id = submit(service, header(trace), asked | {"custom_id": "private"})["id"]
    accept, *later = collector.of(request_id, *LIFE, "webhook", "webhook")
    _, wait, attempt, publish, *tries = later

    assert {span.trace for span in (accept, *later)} == {trace}
    assert (accept.parent, {span.parent for span in later}) == (CALLER, {accept.id})
    assert accept.start == wait.start < wait.end <= attempt.start
    assert accept.resource["service.name"] == "queue-service"
    status = service.client.get(request_id).status()
    assert attempt.attributes["gen_ai.request.model"] == "chat"
    assert attempt.attributes["gen_ai.usage.input_tokens"] == status.usage["prompt_tokens"]
    assert attempt.attributes["gen_ai.usage.output_tokens"] == status.usage["completion_tokens"]
    assert attempt.attributes["queue_service.revision"] == status.revision
    assert [span.attributes.get("error.type") for span in tries] == ["500", None]
    assert [r.headers["traceparent"] for r in receiver.received] == [s.traceparent for s in tries]
    record = result_record(service, service.settings.kafka.results_topic, request_id)
    assert record.headers() == [("traceparent", publish.traceparent.encode())]
    sent = b"".join(each.body for each in collector.received)
    assert b"private" not in sent
    assert status.text.encode() not in sent


def test_a_sources_record_brings_its_trace_and_its_answer_takes_it_on(service, collector, trace):
    [source] = service.settings.sources
    headers = [("TraceParent", header(trace)["traceparent"]), ("theirs", "kept")]
    produce(service.settings.kafka, source.topic, [b"Hi"], headers=headers)
    [answer] = consume(service.settings.kafka, source.results_topic, 1)
    spans = collector.of(json.loads(answer.value())["id"], *LIFE[1:])
    assert {(span.trace, span.parent) for span in spans} == {(trace, CALLER)}
    assert answer.headers() == [
        ("theirs", b"kept"),
        ("traceparent", spans[-1].traceparent.encode()),
    ]


def test_the_sdk_and_the_producer_join_the_applications_trace(service, collector):
    kafka, tracer = service.settings.kafka, TracerProvider().get_tracer("application")
    producer = Producer(kafka.bootstrap_servers, topic_prefix=kafka.topic_prefix, url=service.url)
    with producer, tracer.start_as_current_span("theirs") as theirs:
        joined = [ingress.submit("Hi").id for ingress in (service.client, producer)]
        joined += [status.id for status in service.client.map(["Hi"])]
    for request_id in joined:
        [attempt] = collector.of(request_id, "chat chat")
        assert int(attempt.trace, 16) == theirs.get_span_context().trace_id


def test_every_route_that_submits_reads_the_header(service, collector, trace):
    first = service.client.submit("Hi", custom_id=trace).result(30).id
    messages = [{"role": "user", "content": "Hi"}]
    calls = {
        "/v1/requests": [ASK],
        f"/v1/requests/{first}/retry": {"custom_id": "other"},
        "/v1/requests/retry": {"custom_id": trace, "status": "succeeded", "again": True},
        "/v1/chat/completions": {"model": "chat", "messages": messages},
        "/v1/completions": {"model": "chat", "prompt": "Hi"},
        "/v1/embeddings": {"model": "chat", "input": "Hi"},
        "/v1/responses": {"model": "chat", "input": "Hi", "background": True},
    }
    for path, document in calls.items():
        submit(service, header(trace), document, path)

    def attempts():
        its = [s for s in collector.spans() if s.trace == trace and s.name.endswith(" chat")]
        return len(its) == len(calls) and {s.attributes["gen_ai.operation.name"] for s in its}

    assert eventually(attempts) == {"chat", "text_completion", "embeddings"}


def test_only_the_first_of_a_batch_or_an_array_join_its_trace(
    service, collector, trace, monkeypatch, new_receiver
):
    monkeypatch.setattr(traceparent, "MAX_IN_ONE_TRACE", 2)
    items = submit(service, header(trace), [ASK] * 4)["data"]
    accepts = [collector.of(item["id"], "accept")[0] for item in items]
    assert [(s.trace == trace, s.links) for s in accepts] == [(True, [])] * 2 + [
        (False, [trace])
    ] * 2

    receiver = new_receiver()
    with openai.OpenAI(
        base_url=f"{service.url}/v1", api_key="-", default_headers=header(trace)
    ) as c:
        batch = batching.start(c, [batching.line(n) for n in range(4)], webhook=receiver.url)
    *admits, webhook = collector.of(batch.id, *["admit"] * 4, "webhook")
    lines = sorted(span.attributes["queue_service.request.id"] for span in admits)
    traces = [collector.of(line, "chat chat")[0].trace for line in lines]
    assert (traces[:2], len(set(traces)), webhook.trace) == ([trace] * 2, 3, trace)


def test_attempts_after_an_error_and_a_lost_replica_are_in_the_same_trace(
    new_service, collector, trace
):
    bare = new_service(without=["replicas", "batches", "delivery"], workers={"lease": 1})
    first = add_replica(bare, HeldEngine(revision="old"), "first")
    request_id = submit(bare, header(trace), {"prompt": "a"})["id"]
    first.end("a", BusyError("Later."))
    first.end("a", TransientError("private"))
    first.say("a", Delta("Half"))
    # In the name of a replica with no lease, as after a crash, so that a stop can't hand it back.
    bare.stop("upkeep")
    bare.sql("UPDATE ledger.queue SET replica = gen_random_uuid()")
    bare.stop("first")
    bare.start("upkeep")
    add_replica(bare, HeldEngine(revision="new"), "second").end("a")

    wait, *attempts = collector.of(request_id, "wait", *["chat chat"] * 3)
    assert {span.trace for span in (wait, *attempts)} == {trace}
    facts = ("queue_service.attempt", "queue_service.revision", "error.type")
    assert [tuple(map(span.attributes.get, facts)) for span in attempts] == [
        (1, "old", "engine_error"),
        (2, "old", None),
        (3, "new", None),
    ]
    assert attempts[1].attributes["queue_service.is_interrupted"]
    assert b"private" not in b"".join(each.body for each in collector.received)


def test_sampling_is_decided_once_by_whoever_starts_the_trace(service, collector, trace):
    tracing.start(TraceSettings(endpoint=collector.url, sample=0), "test")
    kafka = service.settings.kafka
    with Producer(kafka.bootstrap_servers, topic_prefix=kafka.topic_prefix) as producer:
        unwanted = [producer.submit("Hi").id]
    unwanted += [submit(service, sent)["id"] for sent in ({}, header(trace, "00"))]
    for request_id in unwanted:
        service.client.get(request_id).result(30)
    collector.of(submit(service, header(trace))["id"], *LIFE)
    assert not {s.attributes.get("queue_service.request.id") for s in collector.spans()} & {
        *unwanted
    }


def test_a_bad_header_starts_a_new_trace(service, collector, trace):
    twice = [*header(trace).items()] * 2
    for headers in ({"traceparent": b"\xff" * 500}, header("0" * 32), twice):
        accept, attempt = collector.of(submit(service, headers)["id"], "accept", "chat chat")
        assert (accept.parent, attempt.trace) == ("", accept.trace)


def test_with_no_collector_the_callers_header_still_reaches_the_webhook(
    service, trace, new_receiver
):
    receiver = new_receiver()
    for headers in (header(trace), {}):
        submit(service, headers, ASK | {"webhook": receiver.url})
    eventually(lambda: len(receiver.received) == 2)
    found = {each.headers.get("traceparent") for each in receiver.received}
    assert found == {header(trace)["traceparent"], None}
