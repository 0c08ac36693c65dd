"""Two bodies under one key, while the first is still on Kafka."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from queue_service import AsyncClient, ConflictError
from queue_service.api import key_reservations
from queue_service.api.key_reservations import ReservationSweeper
from queue_service.kafka import Producer
from queue_service.settings import parse_settings
from tests.support.service import Service

ONLY_THE_API = ["intake", "delivery", "upkeep", "batches", "replicas"]


@pytest.fixture(scope="module")
def both(new_document):
    """Two API processes on one ledger, and no intake unless a test starts it."""
    settings = parse_settings(new_document(auth="keys", tenants={"tight": {"max_queued": 1}}))
    services = [Service(settings, ["intake"]), Service(settings, ONLY_THE_API)]
    yield services
    for service in services:
        service.close()


def submit(http, prompt, key):
    return http.post("/v1/requests", json={"prompt": prompt, "idempotency_key": key})


def code(document):
    return (document.get("error") or {}).get("code")


def test_another_body_gets_409_at_once_by_every_route_of_another_process(both):
    one, other = both
    one.start("intake")
    ended = one.client.submit("To retry").result(30)
    one.stop("intake")
    first = submit(one.http, "a", "k").json()
    chat = {"messages": [{"role": "user", "content": "b"}]}
    for path, body in {
        "requests": {"prompt": "b"},
        "chat/completions": chat,
        "responses": {"input": "b", "background": True},
        f"requests/{ended.id}/retry": {},
    }.items():
        reply = other.http.post(f"/v1/{path}", json=body, headers={"Idempotency-Key": "k"})
        assert (reply.status_code, code(reply.json())) == (409, "idempotency_conflict"), path
    array = [{"prompt": prompt, "idempotency_key": "k"} for prompt in "ba"]
    refused, repeat = other.http.post("/v1/requests", json=array).json()["data"]
    assert (code(refused), repeat["id"]) == ("idempotency_conflict", first["id"])


def test_of_bodies_that_race_exactly_one_is_accepted_and_it_is_the_one_that_runs(both):
    def send(n):
        array = [
            {"prompt": "Hi", "custom_id": str(n), "idempotency_key": f"r{i}"} for i in range(50)
        ]
        return both[n % 2].http.post("/v1/requests", json=array[:: (-1) ** (n // 2)]).json()["data"]

    with ThreadPoolExecutor(4) as pool:
        accepted = [item for reply in pool.map(send, range(4)) for item in reply if "id" in item]
    assert len(accepted) == len({item["id"] for item in accepted}) == 50
    both[0].start("intake")
    ran = [both[0].client.get(item["id"]).result(30).custom_id for item in accepted]
    both[0].stop("intake")
    assert ran == [item["custom_id"] for item in accepted]


def test_the_key_of_a_refused_request_is_free(both):
    one, other = both
    key = one.new_key("tight")
    assert submit(one.http_with(key), "fills the backlog", "full").status_code == 202
    assert submit(one.http_with(key), "a", "k").status_code == 429
    assert submit(other.http_with(key), "b", "k").status_code == 202


def test_a_reservation_lasts_until_intake_has_passed_its_request(both, monkeypatch):
    one, _ = both
    monkeypatch.setattr(key_reservations, "WRITE_SECONDS", 0)
    submit(one.http, "a", "swept")
    barrier = one.server.config.app.state.services.barrier
    sweep = ReservationSweeper(one.settings, one.database, barrier).sweep()
    sweeping = threading.Thread(target=one.run, args=[sweep])
    sweeping.start()
    sweeping.join(0.5)
    assert submit(one.http, "b", "swept").status_code == 409
    one.start("intake")
    sweeping.join()
    one.stop("intake")
    assert not one.sql("SELECT FROM ledger.key_reservations")
    assert submit(one.http, "b", "swept").status_code == 409


async def test_the_sdk_gives_no_answer_of_another_body_where_the_api_could_not_tell(both):
    one, _ = both
    kafka, keyed = one.settings.kafka, {"idempotency_key": "unseen"}
    first = one.client.submit("a", **keyed)

    def forget():  # As after an outage of Postgres at the first submit.
        one.sql("DELETE FROM ledger.key_reservations")

    def prompts():
        forget()
        yield {"prompt": "b"} | keyed
        one.start("intake")

    reach = {"topic_prefix": kafka.topic_prefix, "url": one.url, "api_key": one.key}
    async with AsyncClient(one.url, one.key) as client:
        forget()
        later, later_async = one.client.submit("b", **keyed), await client.submit("b", **keyed)
        [mapped] = one.client.map(prompts(), window=2)
        assert (mapped.text, mapped.error.code) == (None, "idempotency_conflict")
        text = first.result(30).text
        with pytest.raises(ConflictError):
            await anext(later_async.stream(30))
        with pytest.raises(ConflictError):
            await later_async.result(30)
    with Producer(kafka.servers, **reach) as producer:
        assert producer.submit("a", **keyed).result(30).text == text
        for handle in (later, producer.submit("b", **keyed)):
            for read in (handle.status, handle.result, handle.stream().__next__):
                with pytest.raises(ConflictError, match="another body"):
                    read()
    one.stop("intake")
