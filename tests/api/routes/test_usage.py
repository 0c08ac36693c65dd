"""`GET /v1/usage`. tests/ledger/queue/test_usage.py shows that each request counts once."""

from datetime import UTC, datetime, timedelta

import openai
import pytest

from queue_service.settings import parse_settings
from tests.support import batching
from tests.support.outside_client import produce
from tests.support.service import Service, eventually, simulated

PRICES = {"chat": {"input": 2, "cached_input": 2, "output": 10}}


@pytest.fixture(scope="module")
def service(new_document):
    models = [simulated(), simulated("free")]
    document = new_document(auth="keys", models=models, default_model="chat", prices=PRICES)
    shared = Service(parse_settings(document | {"retention": {"usage": "36500d"}}))
    yield shared
    shared.close()


@pytest.fixture(scope="module")
def past(service):
    """A tenant with one request in each of four hours, across the end of a month."""
    service.sql("""
        INSERT INTO ledger.usage
        SELECT 'past', '2020-01-31T22:00Z'::timestamptz + n * interval '1 hour', 'chat', '',
               1, 0, 0, 0, 10, 0, 5, 0, 0.1, 0
        FROM generate_series(0, 3) n
    """)
    return service.http_with(service.new_key("past"))


def usage(http, **query):
    return http.get("/v1/usage", params=query).raise_for_status().json()


def test_a_tenant_sees_what_its_answers_say_even_once_they_are_erased(service):
    key = service.new_key("shop")
    client, http = service.client_with(key), service.http_with(key)
    paid, free = (client.submit("Hi", model=model).result(30) for model in ("chat", "free"))
    http.delete(f"/v1/requests/{paid.id}").raise_for_status()

    report = usage(http)
    cost = (2 * paid.usage["prompt_tokens"] + 10 * paid.usage["completion_tokens"]) / 1e6
    assert [(g["tenant"], g["model"], g["total_tokens"], g["cost"]) for g in report["data"]] == [
        ("shop", "chat", paid.usage["total_tokens"], cost),
        ("shop", "free", free.usage["total_tokens"], None),
    ]
    total = report["total"]
    assert (total["requests"], total["cost"]) == (2, cost)
    assert total["unpriced_tokens"] == free.usage["total_tokens"]
    assert usage(service.http, tenant="shop")["data"] == report["data"]


def test_a_batch_has_its_own_figures_and_no_other_tenant_sees_them(service, past):
    with openai.OpenAI(base_url=f"{service.url}/v1", api_key=service.new_key("bulk")) as client:
        batch = batching.ended(client, batching.start(client, map(batching.line, range(3))))
    [group] = usage(service.http, batch=batch.id, group_by="batch")["data"]
    assert (group["batch_id"], group["tenant"], group["succeeded"]) == (batch.id, None, 3)
    assert group["total_tokens"] == batch.usage.total_tokens

    assert usage(past, batch=batch.id)["data"] == []
    assert usage(past)["total"]["requests"] == 0
    assert past.get("/v1/usage?tenant=bulk").status_code == 403


def test_a_request_that_fails_on_arrival_counts_under_no_model(service):
    kafka = service.settings.kafka
    produce(kafka, kafka.requests_topic, [{"prompt": "Hi", "model": "unknown"}])
    [group] = eventually(lambda: usage(service.http, tenant="default")["data"])
    assert (group["model"], group["failed"], group["cost"]) == (None, 1, None)


def test_periods_and_ranges_are_whole_hours_in_utc(past):
    months = usage(past, group_by="month", since="2020-01-01")["data"]
    assert [(g["start"], g["requests"], g["cost"]) for g in months] == [
        ("2020-01-01T00:00:00Z", 2, 0.2),
        ("2020-02-01T00:00:00Z", 2, 0.2),
    ]
    part = usage(past, group_by="", since="2020-02-01T00:30:00+01:00", until="2020-02-01T00:01:00Z")
    assert (part["since"], part["until"]) == ("2020-01-31T23:00:00Z", "2020-02-01T01:00:00Z")
    assert [group["requests"] for group in part["data"]] == [2]
    assert past.get("/v1/usage?since=2020-02-01T00:30:00+01:00").json()["since"] == part["since"]
    assert usage(past, until="2020-02-01")["total"]["requests"] == 2
    assert datetime.fromisoformat(usage(past)["since"]) > datetime.now(UTC) - timedelta(days=31)


def test_pages_follow_each_other_and_each_has_the_whole_total(past):
    query = {"group_by": "hour,model", "since": "2020-01-01", "limit": 3}
    first = usage(past, **query)
    last = usage(past, **query, after=first["next"])
    assert [g["start"][11:13] for g in first["data"] + last["data"]] == ["22", "23", "00", "01"]
    assert (first["has_more"], last["has_more"], last["next"]) == (True, False, None)
    assert first["total"] == last["total"]


@pytest.mark.parametrize(
    ("query", "said"),
    [
        ("group_by=modle", "model"),
        ("group_by=day&group_by=hour", "only one"),
        ("groupby=day", "group_by"),
        ("since=20200101", "2027-01-04"),
        ("until=0001-01-01", "out of range"),
        ("since=2020-02-01&until=2020-01-01", "after"),
        ("model=%00", "model"),
        ("after=%C3%A9", "next"),
        ("after=WzAsIlx1MDAwMCIsIiIsIiJd", "next"),
    ],
)
def test_an_invalid_query_is_told_why(past, query, said):
    reply = past.get(f"/v1/usage?{query}")
    assert reply.status_code == 400
    assert said in reply.json()["error"]["message"]
