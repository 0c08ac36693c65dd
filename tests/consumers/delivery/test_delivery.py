import contextlib
import json

import openai
import pytest

from queue_service import InvalidRequestError, InvalidWebhookError, verify_webhook
from queue_service.consumers.delivery import webhooks
from tests.support.receiver import SILENCE
from tests.support.service import eventually

SECRETS = "/v1/webhooks/secrets"
OLD, NEW = "whsec_b2xkIHNlY3JldCBvZiB0aGUgdGVzdA==", "whsec_bmV3IHNlY3JldCBvZiB0aGUgdGVzdA=="


def owed_webhooks(service):
    return [
        r["tries"] for r in service.sql("SELECT tries FROM ledger.outbox WHERE kind = 'webhook'")
    ]


def test_a_webhook_carries_the_status_and_verifies(service, new_receiver):
    receiver = new_receiver()
    status = service.client.submit("Grüße", webhook=f"{receiver.url}/hook?token=1").result(30)
    [call] = eventually(lambda: receiver.received)
    secret = service.client.webhook_secret()
    event = verify_webhook(call.body, call.headers, secret)
    assert (call.path, event["type"]) == ("/hook?token=1", "request.succeeded")
    assert event["id"] == call.headers["webhook-id"]
    assert event["data"] == service.http.get(f"/v1/requests/{status.id}").json()
    with openai.OpenAI(api_key="-", base_url=service.url) as sdk:
        sdk.webhooks.verify_signature(call.body, call.headers, secret=secret)

    for body, headers, key in [
        (call.body + b" ", call.headers, secret),
        (call.body, {}, secret),
        (call.body, call.headers | {"webhook-signature": "é"}, secret),
        (call.body, call.headers, OLD),
    ]:
        with pytest.raises(InvalidWebhookError):
            verify_webhook(body, headers, key)


def test_each_listed_secret_verifies(new_service, new_receiver):
    service = new_service(tenants={"default": {"webhook_secrets": [NEW, OLD]}})
    receiver = new_receiver()
    handle = service.client.submit("Hi", webhook=receiver.url)
    [call] = eventually(lambda: receiver.received)
    for secret in (OLD, NEW):
        assert verify_webhook(call.body, call.headers, secret)["data"]["id"] == handle.id
    refusal = service.http.post(f"{SECRETS}/rotate")
    assert (refusal.status_code, "tenants.default.webhook_secrets" in refusal.text) == (409, True)


def test_a_retry_has_the_same_id_and_body_and_a_new_signature(new_service, new_receiver):
    service = new_service(webhooks={"first_retry": 1.4})
    receiver = new_receiver(500, 200)
    service.client.submit("Hi", webhook=receiver.url).result(30)
    eventually(lambda: not owed_webhooks(service))
    first, second = receiver.received
    assert (first.body, first.headers["webhook-id"]) == (second.body, second.headers["webhook-id"])
    for header in ("webhook-timestamp", "webhook-signature"):
        assert first.headers[header] != second.headers[header]


def test_a_webhook_outlives_the_process_that_was_sending_it(new_service, new_receiver):
    service = new_service()
    receiver = new_receiver(SILENCE, 200)
    service.client.submit("Hi", webhook=receiver.url)
    eventually(lambda: receiver.received)
    service.stop("delivery")
    service.sql("UPDATE ledger.outbox SET retry_at = now()")
    service.start("delivery")
    eventually(lambda: not owed_webhooks(service))
    assert len({call.body for call in receiver.received}) == 1
    assert len(receiver.received) == 2


def test_a_silent_receiver_uses_only_its_own_slots(new_service, new_receiver):
    service = new_service(webhooks={"per_destination": 3, "timeout": 600})
    silent, other = new_receiver(SILENCE), new_receiver()
    list(service.client.map(["Hi"] * 20, webhook=silent.url))
    list(service.client.map(["Hi"] * 20, webhook=other.url))
    eventually(lambda: len(other.received) == 20)
    assert len(silent.received) == 3


def test_a_webhook_is_given_up_in_the_end(new_service, new_receiver):
    service = new_service()
    receiver = new_receiver(500)
    service.client.submit("Hi", webhook=receiver.url)
    eventually(lambda: len(receiver.received) >= 2)
    service.sql("UPDATE ledger.outbox SET created_at = now() - interval '73 hours'")
    assert eventually(lambda: not owed_webhooks(service))


def test_a_redirect_is_a_failure_and_is_not_followed(new_service, new_receiver):
    service = new_service()
    target = new_receiver()
    redirecting = new_receiver((307, {"Location": target.url}))
    service.client.submit("Hi", webhook=redirecting.url)
    eventually(lambda: len(redirecting.received) >= 2)
    assert target.received == []


def test_a_private_address_is_not_dialled_however_it_is_spelt(new_service, new_receiver):
    service = new_service(webhooks={"allow_private": []})
    receiver = new_receiver()
    for host in ("127.0.0.1", "[::ffff:127.0.0.1]"):
        with pytest.raises(InvalidRequestError, match=r"webhooks\.allow_private"):
            service.client.submit("Hi", webhook=f"http://{host}:{receiver.port}")
    hosts = ("localhost", "127.1", "2130706433", "0x7f.0.0.1")
    for host in hosts:
        service.client.submit("Hi", webhook=f"http://{host}:{receiver.port}").result(30)
    eventually(lambda: sum(tries >= 2 for tries in owed_webhooks(service)) == len(hosts))
    assert receiver.received == []


def test_a_name_that_leads_to_a_listed_address_is_dialled(service, new_receiver):
    receiver = new_receiver()
    handle = service.client.submit("Hi", webhook=f"http://localhost:{receiver.port}")
    assert json.loads(eventually(lambda: receiver.received)[0].body)["data"]["id"] == handle.id


def verifying(call, secrets):
    """Those of `secrets` that have signed a delivery, which has no other signature."""
    found = []
    for secret in secrets:
        with contextlib.suppress(InvalidWebhookError):
            verify_webhook(call.body, call.headers, secret)
            found.append(secret)
    assert len(call.headers["webhook-signature"].split()) == len(found)
    return found


def test_a_rotation_holds_from_the_next_delivery_on(service, new_receiver):
    receiver = new_receiver()

    def deliver():
        service.client.submit("Hi", webhook=receiver.url)
        return eventually(lambda: receiver.received).pop()

    [first] = service.http.get(SECRETS).json()["data"]
    assert verifying(deliver(), [first]) == [first]

    both = service.http.post(f"{SECRETS}/rotate").json()["data"]
    assert (len(both), both[1]) == (2, first)
    assert verifying(deliver(), both) == both == service.http.get(SECRETS).json()["data"]

    move = "UPDATE ledger.webhook_secrets SET expires_at = expires_at - $1 * interval '1 minute'"
    service.sql(move, 24 * 60 - 2)
    assert verifying(deliver(), both) == both
    service.sql(move, 2)
    assert verifying(deliver(), both) == both[:1]

    [last] = service.http.post(f"{SECRETS}/rotate", content='{"grace": 0}').json()["data"]
    assert verifying(deliver(), [last, *both]) == [last]


@pytest.mark.parametrize(
    ("query", "body"),
    [
        *(("", f'{{"grace": {grace}}}') for grace in ("-1", "true", "1e99")),
        *(("", body) for body in ('{"graze": 1}', "0", "{")),
        ("?grace=0", ""),
    ],
)
def test_an_invalid_rotation_changes_nothing(service, query, body):
    before = service.http.get(SECRETS).json()
    assert service.http.post(f"{SECRETS}/rotate{query}", content=body).status_code == 400
    assert service.http.get(SECRETS).json() == before


def test_a_redelivery_is_the_same_event(service, new_receiver):
    receiver = new_receiver()
    service.client.submit("Hi", webhook=receiver.url)
    eventually(lambda: receiver.received and not owed_webhooks(service))
    service.sql(
        """INSERT INTO ledger.outbox (seq, kind, destination, created_at)
           SELECT max(seq), 'webhook', 'x', now() + interval '1 hour' FROM ledger.requests"""
    )
    eventually(lambda: len(receiver.received) == 2)
    assert len({(call.body, call.headers["webhook-id"]) for call in receiver.received}) == 1


@pytest.mark.parametrize(("silent_ones", "others_go_on"), [(1, True), (4, False)])
def test_open_bodies_have_a_budget_that_one_receiver_cannot_use_up(
    new_service, new_receiver, monkeypatch, silent_ones, others_go_on
):
    monkeypatch.setattr(webhooks, "MAX_DESTINATION_BYTES", 5000)
    monkeypatch.setattr(webhooks, "MAX_OPEN_BYTES", 8000)
    service = new_service(webhooks={"timeout": 600})
    large = {"metadata": {"filler": "x" * 10_000}}
    silent, other = [new_receiver(SILENCE) for _ in range(silent_ones)], new_receiver()
    for receiver in silent:
        service.client.submit("Hi", webhook=receiver.url, **large)
        eventually(lambda receiver=receiver: receiver.received)
    list(service.client.map(["Hi"] * 3, webhook=silent[0].url, **large))
    list(service.client.map(["Hi"] * 3, webhook=other.url, **large))
    if not others_go_on:
        # Results are published on the same wake-up, and after the same pause.
        eventually(lambda: not service.sql("SELECT FROM ledger.outbox WHERE kind = 'topic'"))
        assert other.received == []
        silent[-1].close()
    eventually(lambda: len(other.received) == 3)
    assert len(silent[0].received) == 1
