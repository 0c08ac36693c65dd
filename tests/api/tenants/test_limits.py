"""Budgets, rates and lists of models hold on every way in."""

import json

import pytest

from queue_service import BudgetSpentError, Client, NotFoundError, RateLimitError, verify_webhook
from queue_service.api.monitoring import intake
from queue_service.ledger.tenants.rates import RateLimiter
from queue_service.protocol.rates import Rate
from queue_service.settings import parse_settings
from tests.support import outside_client
from tests.support.service import eventually, simulated
from tests.support.streams import another_api

HI = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 10}
LONG = {"max_tokens": 100, "ignore_eos": True}


def with_limits(new_service, without=(), **limits):
    models = [simulated() | {"aliases": ["gpt-4o-mini"]}, simulated("secret")]
    service = new_service(
        without, auth="keys", models=models, default_model="chat", tenants={"default": limits}
    )
    service.other = service.client_with(service.new_key("other"))
    return service


def set_limits(service, **limits):
    """What a change of the file does to the API, and what `workers` then does."""
    document = {"tenants": {"default": limits}, "webhooks": {"allow_private": ["127.0.0.1"]}}
    tenants = parse_settings(document).tenants
    service.live.current = service.settings = service.settings.model_copy(
        update={"tenants": tenants}
    )
    for part in ("upkeep", "batches", "intake"):
        service.stop(part)
        service.start(part)


def start_batch(http, bodies):
    lines = "".join(
        json.dumps({"custom_id": str(n), "body": b}) + "\n" for n, b in enumerate(bodies)
    )
    file = http.post("/v1/files", data={"purpose": "batch"}, files={"file": lines}).json()
    return http.post("/v1/batches", json={"input_file_id": file["id"], "endpoint": "any"})


def from_kafka(service, *documents):
    kafka = service.settings.kafka
    outside_client.produce(kafka, kafka.requests_topic, documents)


def test_a_spent_budget_refuses_new_work_and_holds_the_rest_until_it_is_raised(
    new_service, new_receiver
):
    receiver = new_receiver()
    service = with_limits(new_service, budget={"tokens": 120, "webhook": receiver.url})
    client, http = service.client, service.http
    client.pause(model="secret")
    waiting = client.submit("Hi", model="secret", idempotency_key="accepted")
    batch = start_batch(http, [HI | {"model": "secret"}]).json()
    first = client.run("Hi", **LONG)
    eventually(lambda: receiver.received)
    client.run("Hi", **LONG)
    eventually(lambda: client.get_batch(batch["id"])["paused_reason"])
    client.resume(model="secret")

    with pytest.raises(BudgetSpentError, match="budget of 120 tokens"):
        client.submit("Hi")
    replies = [
        http.post("/v1/chat/completions", json=HI),
        http.post("/v1/responses", json={"input": "Hi"}),
        http.post(f"/v1/requests/{first.id}/retry"),
        http.post("/v1/requests/retry", json={"status": "succeeded"}),
        http.post("/v1/messages", json=HI),
        http.post("/v1/messages/batches", json={"requests": [{"custom_id": "a", "params": HI}]}),
        start_batch(http, [HI]),
    ]
    seen = {
        (r.status_code, r.json()["error"]["code"], r.headers["x-should-retry"]) for r in replies
    }
    assert seen == {(429, "insufficient_quota", "false")}
    assert client.submit("Hi", model="secret", idempotency_key="accepted").id == waiting.id
    from_kafka(service, HI | {"custom_id": "kafka"})
    [record] = eventually(lambda: list(client.list(custom_id="kafka")))
    assert service.other.run("Hi", model="secret").text
    for status in (waiting.status(), client.get(record.id).status()):
        assert (status.status, status.paused) == ("queued", True)
        assert "tenants.default.budget is raised" in status.paused_reason
    assert "spent their budgets" in service.model("chat")["explanation"]

    set_limits(service, budget={"tokens": 10**6, "webhook": receiver.url})
    assert waiting.result(30).text and client.get(record.id).result(30).text
    eventually(lambda: client.get_batch(batch["id"])["status"] == "completed")
    events = [verify_webhook(r.body, r.headers, client.webhook_secret()) for r in receiver.received]
    assert [event["type"] for event in events] == ["budget.warning", "budget.exhausted"]
    assert 0.8 * 120 <= events[0]["data"]["spent"] < 120


def test_a_budget_in_money_counts_at_the_models_prices(new_service):
    tenants, prices = {"default": {"budget": {"cost": 150}}}, {"chat": {"input": 0, "output": 1e6}}
    client = new_service(tenants=tenants, prices=prices).client
    client.run("Hi", **LONG)
    eventually(lambda: (budget := client.tenants()[0].budget) and budget.left == 50)
    client.run("Hi", **LONG)
    eventually(lambda: client.tenants()[0].budget.left == 0)


def test_two_api_processes_share_one_rate(new_service):
    service = with_limits(new_service, rate="10/day")
    with another_api(service) as second:
        https = [service.http, second.http_with(service.key)]
        replies = [https[n % 2].post("/v1/requests", json=HI) for n in range(14)]
    assert [reply.status_code for reply in replies] == [202] * 10 + [429] * 4
    left = [int(reply.headers["x-ratelimit-remaining-requests"]) for reply in replies]
    assert left == [*range(9, -1, -1), 0, 0, 0, 0]
    headers = replies[-1].headers
    assert headers["x-ratelimit-limit-requests"] == "10"
    assert 8000 < int(headers["retry-after"]) <= 8640
    assert 86_000 < float(headers["x-ratelimit-reset-requests"].removesuffix("s")) <= 86_400
    with Client(service.url, service.key, retry_for=0) as client, pytest.raises(RateLimitError):
        client.submit("Hi")
    assert service.other.run("Hi").text


def test_each_item_of_an_array_counts_and_map_waits_for_the_rate(new_service):
    service = with_limits(new_service, rate="3/day")
    reply = service.http.post("/v1/requests", json=[HI] * 5)
    codes = [item["error"] and item["error"]["code"] for item in reply.json()["data"]]
    assert codes == [None] * 3 + ["rate_limit_exceeded"] * 2
    assert "retry-after" in reply.headers
    set_limits(service, rate="20/s")
    assert {status.status for status in service.client.map(["Hi"] * 45)} == {"succeeded"}


@pytest.mark.parametrize("way", ["batch", "kafka"])
def test_bulk_work_waits_for_the_rate_and_leaves_half_of_it_to_submits(new_service, way):
    service = with_limits(new_service, rate="6/day")
    start_batch(service.http, [HI] * 8) if way == "batch" else from_kafka(service, *[HI] * 8)

    def succeeded():
        return len(list(service.client.list(status="succeeded")))

    eventually(lambda: succeeded() >= 3)
    service.other.run("Hi")
    assert len(list(service.client.list())) == 3
    assert service.client.run("Hi").text
    assert service.client.fleet()["problems"][1:] == []
    set_limits(service)
    eventually(lambda: succeeded() == 9)


def test_a_topic_that_stands_still_with_its_rate_unused_is_stuck(new_service, monkeypatch):
    monkeypatch.setattr(intake, "STUCK_SECONDS", 0)
    service = with_limits(new_service, ["intake"], rate="6/day")
    from_kafka(service, HI)
    eventually(lambda: "stuck" in [topic["state"] for topic in service.client.fleet()["intake"]], 5)


async def test_processes_that_decide_alone_overshoot_by_a_twentieth_each(database):
    limiters, rate = [RateLimiter(database) for _ in range(3)], Rate(200, 86_400)
    granted = [await limiters[n % 3].take("a", rate, 1) for n in range(400)]
    assert 200 <= sum(granted) <= 200 + 3 * 10


def test_a_forbidden_model_reads_as_one_that_does_not_exist(new_service):
    service = with_limits(new_service, models=["chat"])
    http = service.http_with(service.new_key())
    service.client.pause(model="secret")

    def seen(model):
        body = HI | {"model": model}
        replies = [
            *(
                http.post(f"/v1/{p}", json=body)
                for p in ("requests", "chat/completions", "messages")
            ),
            http.post(
                "/v1/messages/batches", json={"requests": [{"custom_id": "a", "params": body}]}
            ),
            http.get(f"/v1/models/{model}"),
            http.post("/v1/pause", json={"model": model}),
            http.post("/v1/resume", json={"model": model}),
        ]
        assert {reply.status_code for reply in replies} == {404}
        batch_id = start_batch(http, [body]).json()["id"]
        errors = eventually(lambda: service.client.get_batch(batch_id)["errors"])
        from_kafka(service, body | {"custom_id": model})
        [record] = eventually(lambda: list(service.client.list(custom_id=model)))
        return repr([[reply.text for reply in replies], errors, record.error]).replace(model, "_")

    assert seen("secret") == seen("secrex")
    assert [m["id"] for m in http.get("/v1/models").json()["data"]] == ["chat", "gpt-4o-mini"]
    assert http.get("/v1/pauses").json()["data"] == []
    with pytest.raises(NotFoundError):
        service.client.get(service.client.run("Hi").id).retry(model="secret")


def test_an_alias_stands_for_its_model_everywhere(new_service):
    service = with_limits(new_service)
    client = service.client
    done = client.run("Hi", model="gpt-4o-mini")
    assert done.model == "chat"
    assert [status.id for status in client.list(model="gpt-4o-mini")] == [done.id]
    assert client.usage(model="gpt-4o-mini")["total"]["requests"] == 1
    assert client.pause(model="gpt-4o-mini").model == "chat"
    assert client.erase(model="gpt-4o-mini").count == 1

    client.resume(model="chat")
    service.stop("chat")
    waiting = client.submit("Hi")
    eventually(lambda: waiting.status().status == "queued")
    renamed = parse_settings({"models": [simulated("new") | {"aliases": ["chat"]}]})
    service.live.current = service.settings.model_copy(update={"models": renamed.models})
    eventually(lambda: "now an alias of 'new'" in service.model("chat")["explanation"], 5)


def test_an_adapter_does_not_reveal_its_model_and_an_admin_knows_every_alias(new_service):
    base = simulated("base") | {"aliases": ["latest"], "adapters": {"sql": "sql"}}
    service = new_service(auth="keys", models=[base], tenants={"default": {"models": ["sql"]}})
    http = service.http_with(service.new_key())
    replies = [
        http.post("/v1/embeddings", json={"input": [1, 2]}),
        http.post("/v1/pause", json={"model": "sql"}),
        http.post("/v1/pause", json={"model": "bass"}),
    ]
    assert [(r.status_code, "base" in r.text) for r in replies] == [
        (400, False),
        (400, False),
        (404, False),
    ]
    assert http.post("/v1/pause", json={"model": "base"}).status_code == 404
    service.client_with(service.new_key("other")).run("Hi", model="latest")
    assert service.client.usage(model="latest")["total"]["requests"] == 1
