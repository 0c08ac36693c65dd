import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from queue_service import ConflictError, NotFoundError
from queue_service.engines.simulated import expected_text
from queue_service.kafka import Producer, records
from queue_service.protocol import ids
from queue_service.settings import parse_settings
from tests.support.service import ENDLESS, Service, eventually, simulated

MODELS = [simulated(), simulated("other"), simulated("slow", token_seconds=1)]
ACTIONS = [("POST", "/cancel"), ("POST", "/retry"), ("POST", "/redeliver"), ("DELETE", "")]


@pytest.fixture(scope="module")
def service(new_document):
    shared = Service(parse_settings(new_document(auth="keys", models=MODELS, default_model="chat")))
    yield shared
    shared.close()


@pytest.fixture(scope="module")
def original(service):
    fields = {"max_tokens": 3, "stop": "END", "custom_id": "c", "metadata": {"z": 1, "a": 2}}
    return service.client.submit("Hi", priority=2, expires_in=600, **fields).result(30)


def act(service, request_id, action, body=None, **headers):
    content = body if isinstance(body, bytes | None) else json.dumps(body)
    path = f"/v1/requests/{request_id}/{action}"
    return service.http.post(path, content=content, headers=headers)


def code(reply):
    return reply.status_code, reply.json().get("error", {}).get("code")


def running(service, **fields):
    handle = service.client.submit("Hi", model="slow", **ENDLESS, **fields)
    eventually(lambda: handle.status().status == "running")
    return handle


def chat(prompt="Hi", **fields):
    return {"messages": [{"role": "user", "content": prompt}]} | fields


def test_cancel_ends_a_running_request_once_and_sends_its_webhook(service, new_receiver):
    receiver = new_receiver()
    handle = running(service, webhook=receiver.url)
    for action in ("retry", "redeliver"):
        assert code(act(service, handle.id, action)) == (409, "request_not_ended")
    first, second = (act(service, handle.id, "cancel") for _ in "12")
    assert (first.status_code, first.json()["status"]) == (200, "cancelled")
    assert (second.status_code, second.json()) == (200, first.json())
    event = json.loads(eventually(lambda: receiver.received)[0].body)
    assert (event["type"], event["data"]) == ("request.cancelled", first.json())


def test_cancel_leaves_an_ended_request_as_it_is(service, original):
    assert service.client.get(original.id).cancel() == original


def test_a_pending_request_can_be_cancelled_or_erased(new_service):
    service = new_service(without=["intake"])
    cancelled, erased = (service.client.submit("Hi", idempotency_key=key) for key in "ab")
    assert cancelled.cancel().status == "pending"
    waiters = service.server.config.app.state.services.waiters
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(service.http.get, f"/v1/requests/{erased.id}?wait=300")
        eventually(lambda: waiters._events)
        erased.erase()
        assert waiting.result().status_code == 404
    service.start("intake")
    status = cancelled.wait(30)
    assert (status.status, status.attempts) == ("cancelled", 0)
    assert service.http.get(f"/v1/requests/{ids.fresh()}?wait=30").status_code == 404
    assert [status.id for status in service.client.list()] == [cancelled.id]


@pytest.mark.parametrize(("method", "action"), ACTIONS)
def test_an_unknown_id_and_another_tenants_are_alike(service, original, method, action):
    stranger = service.http_with(service.new_key("stranger"))
    assert service.http.get(f"/v1/requests/{ids.fresh()}?wait=30").status_code == 404
    for request_id in (ids.fresh(), original.id, "nonsense"):
        reply = stranger.request(method, f"/v1/requests/{request_id}{action}")
        assert code(reply) == (404, "request_not_found")
        assert "No request has the id" in reply.text
    assert service.client.get(original.id).status() == original
    assert service.sql("SELECT FROM ledger.tombstones WHERE tenant = 'stranger'") == []


def test_a_retry_is_a_new_request_that_asks_the_same(service, original):
    reply = act(service, original.id, "retry")
    assert (reply.status_code, reply.json()["retry_of"]) == (202, original.id)
    again = service.client.get(reply.json()["id"]).result(30)
    assert reply.headers["location"].endswith(again.id)
    assert again.id != original.id == again.retry_of
    columns = "url, body, custom_id, metadata, priority, expires_in, webhook"
    both = [ids.to_uuid(status.id) for status in (original, again)]
    first, second = service.sql(f"SELECT {columns} FROM ledger.requests WHERE id = ANY ($1)", both)
    assert first == second
    assert first["expires_in"] == 600


@pytest.mark.parametrize(
    ("changes", "body"),
    [
        ({"max_tokens": 5}, chat(max_tokens=5, stop="END")),
        ({"body": {"max_tokens": 5, "stop": None}}, chat(max_tokens=5)),
        ({"max_completion_tokens": 5}, chat(max_completion_tokens=5, stop="END")),
        ({"prompt": "Ho", "model": "other"}, chat("Ho", max_tokens=3, stop="END", model="other")),
        ({"url": "/v1/completions", "prompt": "Ho"}, {"prompt": "Ho"}),
    ],
)
def test_changes_are_merged_over_the_original(service, original, changes, body):
    status = service.client.get(original.id).retry(**changes, custom_id=None).result(30)
    [row] = service.sql("SELECT body FROM ledger.requests WHERE id = $1", ids.to_uuid(status.id))
    assert json.loads(row["body"]) == {"model": "chat"} | body
    assert (status.custom_id, status.metadata) == (None, original.metadata)


@pytest.mark.parametrize(
    ("changes", "http_status", "said"),
    [
        (b"{", 400, "Not JSON"),
        (b"[]", 400, "JSON object"),
        (b'{"stop": "\\ud83d"}', 400, "half of a character"),
        ({"max_token": 5}, 400, "Did you mean 'max_tokens'?"),
        ({"temperature": 9}, 400, "temperature"),
        ({"prompt": ""}, 400, "prompt"),
        ({"prompt": "a"} | chat(), 400, "exactly one"),
        ({"messages": None}, 400, "messages"),
        ({"body": 7}, 400, "body"),
        ({"url": []}, 400, "url"),
        ({"retry_of": "x"}, 400, "retry_of"),
        ({"webhook": "ftp://127.0.0.1"}, 400, "webhook"),
        ({"model": "chta"}, 404, "Did you mean 'chat'?"),
    ],
)
def test_bad_changes_are_refused_like_any_submit(service, original, changes, http_status, said):
    reply = act(service, original.id, "retry", changes)
    assert reply.status_code == http_status
    assert said in reply.json()["error"]["message"]


def test_a_key_makes_a_retry_safe_to_repeat(service, original):
    first = act(service, original.id, "retry", **{"Idempotency-Key": "again"}).json()
    service.client.get(first["id"]).result(30)
    keyed = {"idempotency_key": "again"}
    assert act(service, original.id, "retry", keyed).json()["id"] == first["id"]
    for request_id, changes in ((original.id, keyed | {"seed": 1}), (first["id"], keyed)):
        assert code(act(service, request_id, "retry", changes)) == (409, "idempotency_conflict")


def test_one_that_failed_on_arrival_needs_a_whole_request(service):
    kafka = service.settings.kafka
    where = {"topic_prefix": kafka.topic_prefix, "url": service.url, "api_key": service.key}
    with Producer(kafka.bootstrap_servers, **where) as producer:
        failed = producer.submit("Hi", model="gone", custom_id="row")
    assert failed.wait(30).error.code == "model_not_found"
    reply = act(service, failed.id, "retry", {"model": "chat"})
    assert code(reply) == (400, "original_has_no_body")
    status = failed.retry(prompt="Ho").result(30)
    assert (status.text, status.custom_id) == (expected_text(chat("Ho")), "row")


def test_an_accepted_record_without_retry_of_is_still_read():
    record = {"version": 1, "id": ids.fresh(), "tenant": "t", "fingerprint": "0" * 32}
    record |= {"created_at": "2027-01-04T09:30:00Z", "model": "m", "url": "/u", "body": {}}
    record |= {"priority": 0} | dict.fromkeys(("custom_id", "expires_in", "webhook", "metadata"))
    assert records.read_accepted(json.dumps(record).encode()).retry_of is None


def test_redeliver_sends_the_same_event_again(service, original, new_receiver):
    receiver = new_receiver()
    handle = service.client.submit("Hi", webhook=receiver.url)
    eventually(lambda: receiver.received)
    assert handle.redeliver() == handle.status()
    first, second = eventually(lambda: receiver.received[1:] and receiver.received)
    assert (first.body, first.headers["webhook-id"]) == (second.body, second.headers["webhook-id"])
    assert code(act(service, original.id, "redeliver")) == (409, "no_webhook")


def test_erasing_releases_waiters_and_keeps_the_key_taken(service):
    handle = running(service, idempotency_key="erased")
    path, waiters = f"/v1/requests/{handle.id}", service.server.config.app.state.services.waiters
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(service.http.get, f"{path}?wait=300")
        eventually(lambda: handle.id in waiters._events)
        for _ in "12":
            reply = service.http.delete(path)
            assert reply.json() == {"id": handle.id, "object": "request", "deleted": True}
        assert code(waiting.result()) == (404, "request_not_found")
    for call in (handle.status, handle.cancel, handle.retry, handle.redeliver):
        with pytest.raises(NotFoundError, match="was erased"):
            call()
    with pytest.raises(ConflictError) as caught:
        service.client.submit("Hi", model="slow", **ENDLESS, idempotency_key="erased")
    assert caught.value.code == "request_erased"


def test_a_loop_can_erase_what_it_lists(service):
    client = service.client
    submitted = {status.id for status in client.map(["Hi"] * 105, custom_id="doomed")}
    for status in client.list(custom_id="doomed"):
        client.get(status.id).erase()
        submitted.remove(status.id)
    assert submitted == set()
    assert list(client.list(custom_id="doomed")) == []
