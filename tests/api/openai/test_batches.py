import codecs
import gzip
import json

import openai
import pytest
from openai.types import CreateEmbeddingResponse
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from queue_service.ledger.batches import batches
from queue_service.settings import parse_settings
from tests.support.batching import (
    CHAT,
    answers,
    as_file,
    counts,
    ended,
    expected,
    line,
    once,
    read,
    start,
    upload,
)
from tests.support.service import ENDLESS, Service, eventually, simulated
from tests.support.sync_calls import sdk

SECRET = "whsec_" + "QUJD" * 8
SLOW = {"model": "slow"} | ENDLESS


@pytest.fixture(scope="module")
def service(new_document):
    models = [simulated(), simulated("slow", slots=2, token_seconds=0.01)]
    tenants = {"default": {"webhook_secrets": [SECRET]}}
    document = new_document(auth="keys", models=models, default_model="chat", tenants=tenants)
    shared = Service(parse_settings(document))
    yield shared
    shared.close()


@pytest.fixture(scope="module")
def client(service):
    with sdk(service) as opened:
        yield opened


def results(service, batch, **query):
    reply = service.http.get(f"/v1/batches/{batch.id}/results", params=query)
    return [json.loads(each) for each in reply.raise_for_status().text.splitlines()]


def test_a_batch_completes_with_its_answers_in_input_order(service, client):
    lines = [line(i, f"{i % 7} " * 200 + f"Question {i}", max_tokens=4) for i in range(2100)]
    file = upload(client, lines)
    made = client.batches.create(
        input_file_id=file.id,
        endpoint=CHAT,
        completion_window="24h",
        metadata={"job": "nightly"},
        output_expires_after={"anchor": "created_at", "seconds": 3600},
    )
    assert (made.status, counts(made)) == ("validating", (0, 0, 0))
    assert made.expires_at == made.created_at + 86_400

    batch = ended(client, made)
    assert (batch.status, counts(batch)) == ("completed", (2100, 2100, 0))
    assert (batch.model, batch.metadata, batch.error_file_id) == ("chat", {"job": "nightly"}, None)
    assert batch.created_at <= batch.in_progress_at <= batch.finalizing_at <= batch.completed_at
    outputs = read(client, batch.output_file_id)
    assert answers(outputs) == expected(lines)
    assert outputs == results(service, batch)
    used = [ChatCompletion.model_validate(o["response"]["body"]).usage for o in outputs]
    assert batch.usage.input_tokens == sum(u.prompt_tokens for u in used)
    assert batch.usage.output_tokens == sum(u.completion_tokens for u in used)
    cached = sum(u.prompt_tokens_details.cached_tokens for u in used)
    assert batch.usage.input_tokens_details.cached_tokens == cached > 0

    file = client.files.retrieve(batch.output_file_id)
    assert (file.purpose, file.expires_at - file.created_at) == ("batch_output", 3600)
    assert file.bytes == len(client.files.content(file.id).content)
    status = service.client.get(outputs[5]["response"]["request_id"]).status()
    assert (status.batch_id, status.custom_id) == (batch.id, "5")


def test_every_endpoint_runs_and_any_takes_them_mixed(client):
    lines = [
        line("e", url="/v1/embeddings", input="a"),
        line("c", url="/v1/completions", prompt="a"),
        line("r", url="/v1/responses", input="a"),
        {"prompt": "Flat, with no custom_id", "idempotency_key": "k"},
        {"prompt": "Another under the same key", "idempotency_key": "k"},
    ]
    alone = [start(client, [each], each["url"]) for each in lines[:3]]
    mixed = ended(client, start(client, lines, "any"))
    assert [counts(ended(client, batch)) for batch in alone] == [(1, 1, 0)] * 3
    bodies = [o["response"]["body"] for o in read(client, mixed.output_file_id)]
    assert CreateEmbeddingResponse.model_validate(bodies[0]).data[0].embedding
    assert bodies[1]["object"] == "text_completion"
    assert Response.model_validate(bodies[2]).output_text
    assert bodies[3]["choices"] != bodies[4]["choices"]


def test_a_file_as_people_save_it_gives_the_clean_files_answers(client):
    lines = [line(1, "Grüße 😀"), line("a\u2028b", "one\u2028line\x00"), line(3)]
    clean = as_file(lines)
    saved = {
        "mark": codecs.BOM_UTF8 + clean,
        "crlf": clean.replace(b"\n", b"\r\n"),
        "cr": clean.replace(b"\n", b"\r"),
        "blank": b"\n" + clean.replace(b"\n", b"\n \t\n"),
        "unended": clean.rstrip(),
        "utf-16": clean.decode().replace("\n", "\r\n").encode("utf-16"),
        "utf-16-be": codecs.BOM_UTF16_BE + clean.decode().encode("utf-16-be"),
        "joined": b"".join(codecs.BOM_UTF8 + as_file([each]) for each in lines),
        "gzip": gzip.compress(clean),
    }
    started = {name: start(client, content) for name, content in saved.items()}
    outputs = {name: read(client, ended(client, b).output_file_id) for name, b in started.items()}
    assert {name: answers(o) for name, o in outputs.items()} == dict.fromkeys(
        saved, expected(lines)
    )
    assert [o["line"] for o in outputs["blank"]] == [2, 4, 6]


def test_an_invalid_file_fails_with_each_cause_and_its_physical_line(service, client):
    content = b"\r\n".join(
        [
            as_file([line(1)]).strip(),
            b"",
            b'{"custom_id": "2", ',
            as_file([line(1)]).strip(),
            as_file([line(5, url="/v1/embeddings", input="a")]).strip(),
            as_file([line(6, model="chatt")]).strip(),
            as_file([line(7) | {"custom_id": 7}]).strip(),
            as_file([line(8) | {"method": "GET"}]).strip(),
            b"[1]",
            as_file([line(10, "é")]).decode().encode("cp1252").strip(),
            as_file([line(11) | {"body": "Hi"}]).strip(),
            as_file([line(12, "x" * (16 << 20))]).strip(),
            as_file([line(1)]).strip(),
            b'{"custom_id": "14", "body": {}, "url": %b}' % (b"[" * 1020 + b"]" * 1020),
        ]
    )
    batch = ended(client, start(client, content))
    assert (batch.status, counts(batch), batch.output_file_id) == ("failed", (0, 0, 0), None)
    assert batch.failed_at
    assert [(e.line, e.code, e.param) for e in batch.errors.data] == [
        (3, "invalid_json_line", None),
        (4, "duplicate_custom_id", "custom_id"),
        (5, "url_mismatch", "url"),
        (6, "model_not_found", "body.model"),
        (7, "invalid_request", "custom_id"),
        (8, "invalid_request", "method"),
        (9, "invalid_request", None),
        (10, "invalid_json_line", None),
        (11, "invalid_request", "body"),
        (12, "request_too_large", None),
        (13, "duplicate_custom_id", "custom_id"),
        (14, "invalid_request", "url"),
    ]
    assert "also on line 1" in batch.errors.data[1].message
    assert "Did you mean 'chat'?" in batch.errors.data[3].message
    assert service.http.get("/v1/requests", params={"batch": batch.id}).json()["data"] == []


@pytest.mark.parametrize(
    ("content", "code", "count", "words"),
    [
        (b"", "empty_file", 1, "no requests"),
        (b"nope\n" * 500, "invalid_json_line", 100, "Not JSON"),
        (json.dumps([line(1)], indent=1).encode(), "invalid_json_line", None, "on each line"),
        (gzip.compress(as_file([line(1)]))[:-9], "invalid_json_line", 1, "cut short"),
        (as_file([line(1)]).decode().encode("utf-16")[:-1], "invalid_json_line", 1, "UTF-16"),
    ],
    ids=["empty", "past the cap", "an array", "cut gzip", "cut utf-16"],
)
def test_a_file_that_is_not_a_batch_says_why(client, content, code, count, words):
    errors = ended(client, start(client, content)).errors.data
    assert (errors[0].code, len(errors)) == (code, count or len(errors))
    assert words in errors[0].message


def test_a_line_with_an_error_of_its_own_fails_alone(client):
    half = json.dumps(line("half", "cut \ud83d")).encode() + b"\n"
    others = [line("typo", temprature=1), line("long", "x " * 400_000), line("good")]
    batch = ended(client, start(client, half + as_file(others)))
    assert (batch.status, counts(batch)) == ("completed", (4, 1, 3))
    assert answers(read(client, batch.output_file_id)) == expected(others[2:])
    failures = read(client, batch.error_file_id)
    assert [(f["custom_id"], f["error"], f["response"]["status_code"]) for f in failures] == [
        (name, None, 400) for name in ("half", "typo", "long")
    ]
    errors = [f["response"]["body"]["error"] for f in failures]
    assert "Did you mean 'temperature'?" in errors[1]["message"]
    assert errors[2]["code"] == "context_length_exceeded"


def test_a_batch_of_refused_lines_completes_with_an_error_file_alone(client):
    batch = ended(client, start(client, [line(i, "x " * 400_000) for i in range(3)]))
    assert (batch.status, batch.output_file_id) == ("completed", None)
    assert [f["custom_id"] for f in read(client, batch.error_file_id)] == ["0", "1", "2"]


def test_results_rate_and_eta_are_readable_while_it_runs_and_a_cancel_keeps_them(service, client):
    lines = [line(i, **(SLOW if i % 2 else {})) for i in range(20)]
    batch = once(client, start(client, lines), lambda now: counts(now)[1] == 10)
    assert (batch.status, batch.model) == ("in_progress", None)
    rate, eta = batch.progress["lines_per_second"], batch.progress["eta_seconds"]
    assert eta == pytest.approx(10 / rate, abs=0.1)
    assert batch.progress["tokens_per_second"] > rate
    assert answers(results(service, batch)) == expected(lines[::2])
    assert [r["line"] for r in results(service, batch, after=15)] == [17, 19]

    assert client.batches.cancel(batch.id).status in ("cancelling", "cancelled")
    batch = ended(client, batch)
    assert (batch.status, counts(batch), batch.progress) == ("cancelled", (20, 10, 10), None)
    assert batch.cancelling_at <= batch.cancelled_at
    assert answers(read(client, batch.output_file_id)) == expected(lines[::2])
    assert [(f["response"], f["error"]["code"]) for f in read(client, batch.error_file_id)] == [
        (None, "batch_cancelled")
    ] * 10
    assert client.batches.cancel(batch.id) == batch
    assert service.model("slow")["running"] == 0


def test_a_batch_expires_with_what_it_has(client):
    lines = [line("quick"), line("own", **SLOW) | {"expires_in": 0.1}, line("slow", **SLOW)]
    batch = ended(client, start(client, lines, window="2s"))
    assert (batch.status, counts(batch)) == ("expired", (3, 1, 2))
    assert batch.expired_at >= batch.expires_at == batch.created_at + 2
    assert answers(read(client, batch.output_file_id)) == expected(lines[:1])
    codes = [f["error"]["code"] for f in read(client, batch.error_file_id)]
    assert codes == ["request_timeout", "batch_expired"]


def test_a_retry_runs_the_failures_alone_and_can_be_retried(service, client):
    def retry(batch, **changes):
        reply = service.http.post(f"/v1/batches/{batch.id}/retry", json=changes or None)
        return ended(client, client.batches.retrieve(reply.raise_for_status().json()["id"]))

    service.client.pause(model="slow")
    lines = [line(0), line(1, model="slow", max_tokens=2), line(2), line(3, top_p=9)]
    first = once(client, start(client, lines), lambda now: counts(now) == (4, 2, 1))
    early = service.http.post(f"/v1/batches/{first.id}/retry")
    assert (early.status_code, early.json()["error"]["code"]) == (409, "nothing_to_retry")
    client.batches.cancel(first.id)
    ended(client, first)
    service.client.resume(model="slow")

    second = retry(first, completion_window="1h")
    assert (second.status, counts(second)) == ("completed", (2, 1, 1))
    assert (second.retry_of, second.completion_window) == (first.id, "1h")
    assert answers(read(client, second.output_file_id)) == expected(lines[1:2])
    assert [(f["custom_id"], f["line"]) for f in results(service, retry(second))] == [("3", 4)]

    client.files.delete(first.input_file_id)
    assert service.http.post(f"/v1/batches/{second.id}/retry").status_code == 404


def test_a_completed_batch_can_not_be_cancelled(client):
    batch = ended(client, start(client, [line(1)]))
    with pytest.raises(openai.ConflictError, match="completed") as refusal:
        client.batches.cancel(batch.id)
    assert refusal.value.response.headers["x-should-retry"] == "false"


def test_each_end_sends_openais_event(client, new_receiver):
    receiver = new_receiver()
    made = {
        "batch.completed": start(client, [line(1)], webhook=receiver.url),
        "batch.failed": start(client, b"nope", webhook=receiver.url),
        "batch.expired": start(client, [line(1, **SLOW)], window="1s", webhook=receiver.url),
        "batch.cancelled": start(client, [line(1, **SLOW)], webhook=receiver.url),
    }
    client.batches.cancel(made["batch.cancelled"].id)
    eventually(lambda: len(receiver.received) == 4)
    events = [client.webhooks.unwrap(c.body, c.headers, secret=SECRET) for c in receiver.received]
    assert {e.type: e.data.id for e in events} == {kind: b.id for kind, b in made.items()}


@pytest.mark.long
def test_99_batches_listed_by_10_come_once_each_and_only_to_their_tenant(service, client):
    other = sdk(service, service.new_key("lister"))
    file = upload(other, [line(1, max_tokens=1)])
    asked = {"input_file_id": file.id, "endpoint": CHAT, "completion_window": "24h"}
    made = [other.batches.create(**asked) for _ in range(99)]
    assert [b.id for b in other.batches.list(limit=10)] == [b.id for b in reversed(made)]
    assert {counts(ended(other, batch)) for batch in made} == {(1, 1, 0)}

    assert {b.id for b in client.batches.list()}.isdisjoint(b.id for b in made)
    with pytest.raises(openai.NotFoundError):
        client.batches.create(**asked)
    for batch_id in (made[0].id, "batch_" + "0" * 24, "%00"):
        path = f"/v1/batches/{batch_id}"
        replies = [
            service.http.get(p) for p in (path, f"{path}/results", f"/v1/batches?after={batch_id}")
        ]
        replies += [service.http.post(f"{path}/{action}") for action in ("cancel", "retry")]
        assert {(r.status_code, r.json()["error"]["code"]) for r in replies} == {
            (404, "batch_not_found")
        }


def test_an_idempotency_key_is_one_batch(client):
    file, key = upload(client, [line(1)]), {"Idempotency-Key": "once"}
    asked = {"input_file_id": file.id, "endpoint": CHAT, "extra_headers": key}
    first = ended(client, client.batches.create(completion_window="24h", **asked))
    client.files.delete(file.id)
    assert client.batches.create(completion_window="24h", **asked) == first
    with pytest.raises(openai.ConflictError):
        client.batches.create(completion_window="2h", **asked)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"completion_window": "24"}, "completion_window: must be from"),
        ({"completion_window": "0s"}, "completion_window: must be from"),
        ({"completion_window": "3651d"}, "completion_window: must be from"),
        ({"completion_window": "nan"}, "completion_window: must be from"),
        ({"endpoint": "/v1/moderations"}, "is not one of /v1/chat/completions"),
        ({"metadata": {"a": 1}}, "metadata.a"),
        ({"webhook": "http://10.0.0.1/"}, "allow_private"),
        (
            {"output_expires_after": {"seconds": 3600}},
            "anchor: Field required",
        ),
        ({"priorty": 1}, "Did you mean 'priority'?"),
    ],
)
def test_an_invalid_body_is_refused_by_name(service, client, change, words):
    asked = {"input_file_id": upload(client, [line(1)]).id, "endpoint": CHAT} | change
    reply = service.http.post("/v1/batches", json=asked)
    assert reply.status_code == 400
    assert words in reply.json()["error"]["message"]


def test_a_file_of_another_purpose_is_refused(client):
    file = client.files.create(file=("a.jsonl", as_file([line(1)])), purpose="user_data")
    with pytest.raises(openai.BadRequestError, match="user_data"):
        client.batches.create(input_file_id=file.id, endpoint=CHAT, completion_window="24h")


def test_a_batchs_priority_is_for_lines_without_their_own(service, client):
    batch = ended(client, start(client, [line(1), line(2) | {"priority": 2}], priority=-3))
    handles = [service.client.get(r["response"]["request_id"]) for r in results(service, batch)]
    assert [handle.status().priority for handle in handles] == [-3, 2]


def test_open_batches_have_a_limit(service):
    service.stop("batches")
    client = sdk(service, service.new_key("many"))
    first = start(client, [line(1)])
    names = "tenant, fingerprint, endpoint, input_file_id, completion_window, run_order, status"
    service.sql(f"""
        INSERT INTO ledger.batches (id, {names}, created_at, expires_at)
        SELECT n, {names}, created_at, expires_at
        FROM ledger.batches, generate_series(2, {batches.MAX_OPEN_BATCHES}) n
        WHERE id = '{first.id}'
    """)
    with pytest.raises(openai.RateLimitError, match="10,000 batches"):
        start(client, [line(1)])
    service.sql("DELETE FROM ledger.batches WHERE tenant = 'many'")
    service.start("batches")
