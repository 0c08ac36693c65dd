import json

import pytest
from structlog.testing import capture_logs

from queue_service import Status
from queue_service.protocol.limits import MAX_ARRAY_ITEMS, MAX_REQUEST_BYTES
from queue_service.settings import parse_settings
from tests.support.outside_client import set_topic_config
from tests.support.relay import Relay
from tests.support.service import Service, closed_port, simulated


def post(service, document, **headers):
    content = document if isinstance(document, bytes) else json.dumps(document)
    return service.http.post("/v1/requests", content=content, headers=headers)


def ended(service, request_id):
    return service.http.get(f"/v1/requests/{request_id}", params={"wait": 30}).json()


def test_a_prompt_is_accepted_and_answered(service):
    reply = post(service, {"prompt": "Hi", "max_tokens": 5, "custom_id": "c", "metadata": {"z": 1}})
    accepted = reply.json()
    assert (reply.status_code, accepted["status"], accepted["model"]) == (202, "pending", "chat")
    assert reply.headers["location"] == f"/v1/requests/{accepted['id']}"

    status = ended(service, accepted["id"])
    assert status.keys() == accepted.keys() == Status.model_fields.keys()
    for same in ("tenant", "custom_id", "metadata", "created_at"):
        assert status[same] == accepted[same]
    assert status["created_at"] <= status["started_at"] <= status["finished_at"]
    assert (status["status"], status["finish_reason"]) == ("succeeded", "length")
    assert (status["attempts"], status["usage"]["completion_tokens"]) == (1, 5)
    assert status["text"] == status["response"]["choices"][0]["message"]["content"] != ""


@pytest.mark.parametrize(
    ("url", "body", "kind"),
    [
        (
            "/v1/chat/completions",
            {"messages": [{"role": "user", "content": "Hi"}]},
            "chat.completion",
        ),
        ("/v1/completions", {"prompt": "Hi", "stream": True}, "text_completion"),
        ("/v1/embeddings", {"input": ["a", "b"]}, "list"),
    ],
)
def test_a_batch_line_runs_on_each_endpoint(service, url, body, kind):
    reply = post(service, {"custom_id": "row", "method": "POST", "url": url, "body": body})
    status = ended(service, reply.json()["id"])
    assert (status["status"], status["response"]["object"]) == ("succeeded", kind)
    assert (status["text"] is None) == (url == "/v1/embeddings")


def test_a_bad_item_of_an_array_harms_no_other(service):
    reply = post(
        service, [{"prompt": "a"}, {"promt": "b"}, 7, {"prompt": "\ud83d"}, {"prompt": "c"}]
    )
    first, *bad, last = reply.json()["data"]
    assert reply.status_code == 202
    assert [item["error"]["code"] for item in bad] == ["invalid_request"] * 3
    assert [ended(service, item["id"])["status"] for item in (first, last)] == ["succeeded"] * 2


def test_one_key_is_one_request_and_another_body_conflicts(service):
    first = post(service, {"prompt": "a", "max_tokens": 3}, **{"Idempotency-Key": "one"}).json()
    status = ended(service, first["id"])
    again = post(service, {"max_tokens": 3, "idempotency_key": "one", "prompt": "a"})
    assert (again.status_code, again.json()) == (202, status)
    other = post(service, {"prompt": "b", "idempotency_key": "one"})
    assert (other.status_code, other.json()["error"]["code"]) == (409, "idempotency_conflict")
    assert other.headers["x-should-retry"] == "false"
    assert ended(service, first["id"]) == status


def test_a_key_is_the_same_in_the_header_and_in_the_field(service):
    by_header = post(service, {"prompt": "a"}, **{"Idempotency-Key": "é".encode()})
    assert (
        by_header.json()["id"]
        == post(service, {"prompt": "a", "idempotency_key": "é"}).json()["id"]
    )


def test_a_key_repeated_within_an_array(service):
    items = [{"prompt": text, "idempotency_key": "twice"} for text in "aab"]
    first, same, other = post(service, items).json()["data"]
    assert first["id"] == same["id"]
    assert other["error"]["code"] == "idempotency_conflict"


def test_a_header_key_makes_a_whole_array_safe_to_repeat(service):
    replies = [post(service, [{"prompt": "a"}] * 2, **{"Idempotency-Key": "many"}) for _ in "12"]
    first, second = ([item["id"] for item in reply.json()["data"]] for reply in replies)
    assert first == second
    assert len(set(first)) == 2


def test_the_same_custom_id_is_two_requests(service):
    items = post(service, [{"prompt": "a", "custom_id": "same"}] * 2).json()["data"]
    assert len({ended(service, item["id"])["id"] for item in items}) == 2


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(service, encoding):
    document = {"prompt": "Grüße 😀", "max_tokens": 8}
    saved = (
        json.dumps(document, indent=1, ensure_ascii=False).replace("\n", "\r\n").encode(encoding)
    )
    clean, odd = (ended(service, post(service, d).json()["id"]) for d in (document, saved))
    assert odd["text"] == clean["text"] != ""


@pytest.mark.parametrize(
    ("content", "http_status", "said"),
    [
        (b"", 400, "Not JSON"),
        (b'{"prompt": "a",}', 400, "line 1, column"),
        (b'{"prompt": "caf\xe9"}', 400, "not valid UTF-8"),
        (b'"Hi"', 400, "not a string"),
        (b"[" * 100_000, 400, "nested deeper"),
        (b'{"prompt": "a", "seed": ' + b"9" * 5000 + b"}", 400, "too long"),
        (b'{"prompt": "a", "metadata": {"n": 123456789012345678901234}}', 400, "more than 64 bits"),
        (b'{"prompt": "a", "temperature": NaN}', 400, "temperature is not a finite number"),
        (b'{"prompt": "\\ud83d"}', 400, "prompt holds half of a character"),
        (b'{"prompt": "a", "\\ud83d": 1}', 400, "half of a character"),
        (b'{"prompt": "a", "max_token": 1}', 400, "'max_token'. Did you mean 'max_tokens'?"),
        (b'{"prompt": "a", "model": "chta"}', 404, "'chta'. Did you mean 'chat'?"),
        (b'{"prompt": "a", "custom_id": "a\\u0000"}', 400, "custom_id: can't hold a NUL"),
        (b"[" + b"{}," * MAX_ARRAY_ITEMS + b"{}]", 413, "limit of 1000"),
        (b" " * (MAX_REQUEST_BYTES + 1), 413, "16 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_gets_a_refusal_that_names_the_cause(service, content, http_status, said):
    reply = post(service, content)
    assert reply.status_code == http_status
    assert said in reply.json()["error"]["message"]


def test_a_body_of_no_stated_length_has_the_same_limit(service):
    chunks = (b" " * (1 << 20) for _ in range(17))
    assert service.http.post("/v1/requests", content=chunks).status_code == 413


def test_a_request_of_ten_megabytes_reaches_the_engine(service):
    status = ended(service, post(service, {"prompt": "word " * 2_000_000}).json()["id"])
    assert (status["error"]["code"], status["attempts"]) == ("context_length_exceeded", 1)


def test_a_topic_with_a_small_limit_refuses_only_the_large_request(new_service):
    service = new_service()
    kafka = service.settings.kafka
    set_topic_config(kafka, kafka.accepted_topic, "max.message.bytes", 200_000)
    large, small = post(service, [{"prompt": "a" * 300_000}, {"prompt": "a"}]).json()["data"]
    assert "limit of 200,000 bytes" in large["error"]["message"]
    assert post(service, {"prompt": "a" * 300_000}).status_code == 413
    assert ended(service, small["id"])["status"] == "succeeded"


def test_submits_go_on_while_postgres_is_down(new_document):
    document = new_document()
    with Relay(document["postgres"]["url"]) as relay:
        relay.cut()
        service = Service(parse_settings(document | {"postgres": {"url": relay.url}}))
        try:
            accepted = post(service, {"prompt": "a", "idempotency_key": "k"})
            assert accepted.status_code == 202
            assert service.http.get(accepted.headers["location"]).status_code == 503
            assert service.http.get("/readyz").status_code == 503
            assert service.http.get("/healthz").status_code == 200
            relay.restore()
            assert ended(service, accepted.json()["id"])["status"] == "succeeded"
            assert service.http.get("/readyz").status_code == 200
        finally:
            service.close()


def test_without_kafka_calls_get_503_which_use_no_rate_and_are_not_each_logged(ledger_url):
    with closed_port() as port:
        kafka = {"bootstrap_servers": f"127.0.0.1:{port}"}
        document = {"kafka": kafka, "postgres": {"url": ledger_url}, "models": [simulated()]}
        service = Service(parse_settings(document | {"tenants": {"default": {"rate": "1/day"}}}))
        try:
            with capture_logs() as logged:
                replies = [post(service, {"prompt": "a"}) for _ in range(3)]
            for reply in (*replies, service.http.get(f"/v1/requests/req_{0:032}")):
                assert (reply.status_code, reply.headers["retry-after"]) == (503, "1")
                assert "Kafka" in reply.json()["error"]["message"]
            assert 0 < sum(line["event"] == "answered 503" for line in logged) < len(replies)
        finally:
            service.close()


@pytest.mark.parametrize("path", ["/v1/requests", "/v1/requests/erase"])
def test_without_keys_a_page_of_another_origin_can_change_nothing(service, path):
    body = {"prompt": "Hi"} if path == "/v1/requests" else {"all": True, "dry_run": True}
    for origin in ("https://other.example", "null"):
        reply = service.http.post(path, json=body, headers={"Origin": origin})
        assert (reply.status_code, reply.json()["error"]["code"]) == (403, "origin_not_allowed")
    assert service.http.post(path, json=body, headers={"Origin": service.url}).is_success
