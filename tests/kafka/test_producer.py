import pytest

from queue_service import InvalidRequestError, UnavailableError
from queue_service.kafka import AsyncProducer, Producer
from tests.support.service import closed_port


def open_producer(kind, service):
    kafka = service.settings.kafka
    return kind(kafka.bootstrap_servers, topic_prefix=kafka.topic_prefix, url=service.url)


def test_its_handles_work_like_the_clients(service):
    with open_producer(Producer, service) as producer:
        handle = producer.submit("Hi", max_tokens=3, idempotency_key="k")
        assert handle.status().id == handle.id
    assert handle.result(30).usage["completion_tokens"] == 3
    assert service.client.submit("Hi", max_tokens=3, idempotency_key="k").id == handle.id


async def test_the_async_producer(service):
    async with open_producer(AsyncProducer, service) as producer:
        assert (await (await producer.submit("Hi")).result(30)).text


def test_a_fault_is_raised_at_once_where_the_producer_can_see_it(service):
    with open_producer(Producer, service) as producer:
        with pytest.raises(InvalidRequestError, match="max_tokens"):
            producer.submit("Hi", max_token=3)
        assert producer.submit("Hi", model="chta").wait(30).error.code == "model_not_found"


def test_without_kafka_a_submit_ends_and_can_be_repeated(monkeypatch):
    monkeypatch.setattr("queue_service.kafka.producer._TRIES", 2)
    with closed_port() as port, Producer(f"127.0.0.1:{port}") as producer:
        with pytest.raises(UnavailableError, match="idempotency_key='k'"):
            producer.submit("Hi", idempotency_key="k")
