"""Inputs that have broken other queues, from submit to result, by REST and by Kafka."""

import base64
import json
import random
import secrets

import pytest

from queue_service import verify_webhook
from queue_service.engines.simulated import expected_text
from queue_service.protocol import ids
from queue_service.settings import parse_settings
from tests.support.outside_client import consume, produce
from tests.support.service import Service, eventually, simulated

TEN_MB = 10_000_000


@pytest.fixture(params=["rest", "kafka"])
def ingress(request):
    return request.param


@pytest.fixture(scope="module")
def roomy(new_document):
    models = [
        simulated(context_tokens=5_000_000),
        simulated("short", context_tokens=100, min_output_tokens=40, max_output_tokens=40),
    ]
    service = Service(parse_settings(new_document(models=models, default_model="chat")))
    yield service
    service.close()


def send(service, ingress, *envelopes):
    keyed = [envelope | {"idempotency_key": secrets.token_hex(8)} for envelope in envelopes]
    if ingress == "rest":
        assert service.http.post("/v1/requests", json=keyed).status_code == 202
    else:
        produce(service.settings.kafka, service.settings.kafka.requests_topic, keyed)
    return [service.client.get(ids.from_key("default", e["idempotency_key"])) for e in keyed]


def test_a_prompt_beyond_the_context_fails_alone_at_once_with_both_lengths(roomy, ingress):
    envelopes = [{"prompt": prompt, "model": "short"} for prompt in ("a", "word" * 123, "b")]
    before, long, after = (handle.wait(30) for handle in send(roomy, ingress, *envelopes))
    assert (before.status, after.status) == ("succeeded", "succeeded")
    assert (long.error.code, long.attempts) == ("context_length_exceeded", 1)
    assert "123" in long.error.message and "100" in long.error.message


def test_a_nul_is_run_unchanged_and_no_limit_means_the_whole_answer(roomy, ingress):
    nul, whole = send(roomy, ingress, {"prompt": "a\0b"}, {"prompt": "Hi", "model": "short"})
    assert nul.result(30).text == expected_text({"prompt": "a\0b"})
    status = whole.result(30)
    assert (status.finish_reason, status.usage["completion_tokens"]) == ("stop", 40)


def test_a_long_context_and_an_image_of_ten_megabytes(roomy, ingress):
    text = "word " * (TEN_MB // 5)
    picture = base64.b64encode(random.Random(1).randbytes(TEN_MB * 3 // 4)).decode()
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{picture}"}}
    messages = [{"role": "user", "content": [{"type": "text", "text": "What is it?"}, image]}]
    [long] = send(roomy, ingress, {"prompt": text})
    [seen] = send(roomy, ingress, {"messages": messages})
    assert long.result(30).text == expected_text(
        {"prompt": text}, roomy.settings.models[0].engine.args
    )
    assert seen.result(30).text
    [(body,)] = roomy.sql("SELECT body FROM ledger.requests WHERE id = $1", ids.to_uuid(seen.id))
    assert json.loads(body)["messages"] == messages


@pytest.mark.long
def test_a_result_of_ten_megabytes_is_served_published_and_posted(roomy, ingress, new_receiver):
    receiver, kafka = new_receiver(), roomy.settings.kafka
    asked = {
        "prompt": ingress,
        "max_tokens": TEN_MB // 5,
        "ignore_eos": True,
        "webhook": receiver.url,
    }
    [handle] = send(roomy, ingress, asked)
    text = handle.result(60).text
    assert len(text) == TEN_MB
    call = eventually(lambda: receiver.received)[0]
    event = verify_webhook(call.body, call.headers, roomy.client.webhook_secret())
    record, *_ = eventually(
        lambda: [r for r in consume(kafka, kafka.results_topic, 1) if r.key().decode() == handle.id]
    )
    assert len({text, event["data"]["text"], json.loads(record.value())["text"]}) == 1


def test_99_requests_of_one_array_are_listed_once_each_and_the_paging_ends(roomy):
    made = roomy.http.post("/v1/requests", json=[{"prompt": "Hi", "custom_id": "paged"}] * 99)
    submitted = [item["id"] for item in made.json()["data"]]
    eventually(lambda: len(list(roomy.client.list(custom_id="paged"))) == 99)
    seen, params = [], {"limit": 10, "custom_id": "paged"}
    for has_more in [True] * 9 + [False]:
        page = roomy.http.get("/v1/requests", params=params).json()
        assert page["has_more"] == has_more
        seen += [item["id"] for item in page["data"]]
        params["after"] = page["last_id"]
    assert sorted(seen) == sorted(submitted)
