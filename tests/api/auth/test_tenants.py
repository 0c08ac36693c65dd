"""Tenants are isolated: another tenant's request looks like one that never existed."""

import contextlib
import re
import time

import pytest

from queue_service import InvalidWebhookError, verify_webhook
from queue_service.api.app import create_app
from queue_service.protocol import ids
from queue_service.settings import Settings, parse_settings
from queue_service.settings.live import LiveSettings
from tests.support.service import ENDLESS, Service, eventually, simulated

PATHS = create_app(LiveSettings(Settings())).openapi()["paths"]
ROUTES = {(method.upper(), path) for path in PATHS for method in PATHS[path]}
# DELETE comes last, since it changes what the others would say.
BY_ID = sorted((route for route in ROUTES if "{request_id}" in route[1]), reverse=True)
SECRETS = "/v1/webhooks/secrets"
FILE, BATCH, RESPONSE = (
    "/v1/files/{file_id}",
    "/v1/batches/{batch_id}",
    "/v1/responses/{response_id}",
)


@pytest.fixture(scope="module")
def service(new_document):
    models = [simulated(), simulated("slow", token_seconds=0.01), simulated("unserved")]
    # No retries, which could reach a later test's receiver on the same port.
    changes = {"default_model": "chat", "models": models, "webhooks": {"first_retry": 3600}}
    shared = Service(parse_settings(new_document(auth="keys", **changes)))
    shared.stop("unserved")
    yield shared
    shared.close()


@pytest.fixture
def tenants(service, request):
    """Two new tenants. The second has an admin key, which without `tenant=` is like any other."""
    name = re.sub(r"\W", "", request.node.name)
    keys = service.new_key(f"{name}-a"), service.new_key(f"{name}-b", admin=True)
    return [service.http_with(key) for key in keys]


def submit(http, **fields):
    return http.post("/v1/requests", json={"prompt": "Hi"} | fields).raise_for_status().json()["id"]


def status(http, request_id, wait=0):
    return http.get(f"/v1/requests/{request_id}", params={"wait": wait}).json()


def all_that_is_seen(http, request_id):
    # The stream of a pending id would stay open.
    urls = [(m, path.replace("/events", "/events?wait=0")) for m, path in BY_ID]
    replies = [http.request(m, url.format(request_id=request_id)) for m, url in urls]
    replies.append(http.get("/v1/requests", params={"after": request_id}))
    varying = rf'{request_id}|token=[^"]+|"expires_at":"[^"]+'
    return [(r.status_code, sorted(r.headers), re.sub(varying, "_", r.text)) for r in replies]


@contextlib.contextmanager
def without_intake(service):
    service.stop("intake")
    try:
        yield
    finally:
        service.start("intake")


def test_these_tests_know_every_route():
    """A new route must be given its case here, unless it names a request in its path."""
    assert ROUTES - set(BY_ID) == {
        ("POST", "/v1/requests"),
        ("GET", "/v1/requests"),
        ("POST", "/v1/requests/results"),
        *(("POST", f"/v1/{path}") for path in ("rerank", "score")),
        ("GET", SECRETS),
        ("POST", f"{SECRETS}/rotate"),
        # The tests of bulk actions and of pauses have the cases for these.
        *(("POST", f"/v1/requests/{action}") for action in ("cancel", "retry", "erase")),
        ("POST", "/v1/pause"),
        ("POST", "/v1/resume"),
        ("GET", "/v1/pauses"),
        # So do the tests of OpenAI's routes.
        *(("POST", f"/v1/{path}") for path in ("chat/completions", "completions", "embeddings")),
        *(("POST", f"/v1/{kind}") for kind in ("files", "batches", "responses")),
        *(("GET", p) for p in ("/v1/files", FILE, f"{FILE}/content")),
        *(("GET", p) for p in ("/v1/batches", BATCH, f"{BATCH}/results")),
        *(("GET", p) for p in (RESPONSE, f"{RESPONSE}/input_items")),
        *(("POST", p) for p in (f"{BATCH}/cancel", f"{BATCH}/retry", f"{RESPONSE}/cancel")),
        *(("DELETE", p) for p in (FILE, RESPONSE)),
        # And those of Anthropic's routes, and of admins.
        *(route for route in ROUTES if route[1].startswith("/v1/messages")),
        *(("GET", f"/v1/{path}") for path in ("keys", "audit", "tenants")),
        *(("POST", "/v1/keys"), ("DELETE", "/v1/keys/{key_id}")),
        # These hold nothing of a tenant's.
        *(("GET", p) for p in ("/v1/models", "/v1/models/{name}", "/v1/fleet")),
        *(("GET", p) for p in ("/healthz", "/readyz", "/v1/fleet/history")),
        # The tests of usage and of metrics have the cases for these.
        *(("GET", p) for p in ("/v1/usage", "/metrics")),
    }


@pytest.mark.parametrize("state", ["queued", "running", "succeeded", "erased"])
def test_another_tenants_id_is_like_one_that_never_existed(tenants, new_receiver, state):
    (owner, other), receiver = tenants, new_receiver()
    fields = {"queued": {"model": "unserved"}, "running": {"model": "slow"} | ENDLESS}
    request_id = submit(owner, webhook=receiver.url, **fields.get(state, {}))
    eventually(lambda: status(owner, request_id)["status"] == state.replace("erased", "succeeded"))
    if state == "erased":
        owner.delete(f"/v1/requests/{request_id}").raise_for_status()
    before = status(owner, request_id)

    seen = all_that_is_seen(other, request_id)
    assert seen == all_that_is_seen(other, ids.fresh())
    assert {code for code, *_ in seen} == {404}
    assert status(owner, request_id) == before
    assert len(receiver.received) <= 1
    owner.post(f"/v1/requests/{request_id}/cancel")


def test_a_pending_id_is_too_and_comes_to_no_harm(service, tenants):
    (owner, other), never = tenants, ids.fresh()
    with without_intake(service):
        request_id = submit(owner)
        assert status(owner, request_id)["status"] == "pending"
        assert all_that_is_seen(other, request_id) == all_that_is_seen(other, never)
    assert status(owner, request_id, wait=30)["status"] == "succeeded"
    assert all_that_is_seen(other, request_id) == all_that_is_seen(other, never)


def test_a_wait_is_not_cut_short_by_the_end_of_another_tenants_request(service, tenants):
    owner, other = tenants
    request_id = submit(owner)
    status(owner, request_id, wait=30)
    with without_intake(service):
        submit(owner)
        began = time.monotonic()
        # Long enough for the API to look for ended ids, which it does every two seconds.
        assert status(other, request_id, wait=2.5)["status"] == "pending"
        assert time.monotonic() - began >= 2.5


def test_one_idempotency_key_in_two_tenants_is_two_requests(tenants):
    made = []
    for http, prompt in zip(tenants, ("One", "Two"), strict=True):
        made.append(submit(http, prompt=prompt, idempotency_key="same"))
        assert status(http, made[-1], wait=30)["status"] == "succeeded"
    assert made[0] != made[1]
    tenants[0].delete(f"/v1/requests/{made[0]}").raise_for_status()
    assert submit(tenants[1], prompt="Two", idempotency_key="same") == made[1]


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank", "/rerank", "/v1/score", "/score"])
def test_a_scoring_call_needs_a_key_and_belongs_to_its_tenant(service, tenants, path):
    def call(http, text):
        body = {"query" if "rerank" in path else "queries": "a", "documents": [text]}
        return http.post(path, json=body, headers={"Idempotency-Key": "same"})

    (owner, other), made = tenants, []
    assert call(service.http_with(None), "One").status_code == 401
    for http, text in ((owner, "One"), (other, "Two")):
        made.append(call(http, text).raise_for_status().headers["x-request-id"])
    assert all_that_is_seen(other, made[0]) == all_that_is_seen(other, ids.fresh())
    assert [found["id"] for found in owner.get("/v1/requests").json()["data"]] == made[:1]


def test_results_are_ones_own_ended_requests_in_the_order_asked(tenants):
    owner, other = tenants
    first, second, waiting = submit(owner), submit(owner), submit(owner, model="unserved")
    asked = {"ids": [second, waiting, "no id", first, second, ids.fresh()]}
    ended = [status(owner, request_id, wait=30) for request_id in (second, first)]
    replies = [http.post("/v1/requests/results", json=asked).json() for http in (owner, other)]
    assert replies == [{"data": ended}, {"data": []}]


def test_a_list_holds_ones_own_requests_alone(tenants):
    made = {http: [] for http in tenants}
    for http in tenants * 2:
        made[http].insert(0, submit(http, custom_id="same"))
        status(http, made[http][0], wait=30)
    for http, (newer, older) in made.items():
        for query in ({}, {"custom_id": "same"}, {"model": "chat"}, {"status": "succeeded"}):
            page = http.get("/v1/requests", params=query).json()
            assert [found["id"] for found in page["data"]] == [newer, older]
            rest = http.get("/v1/requests", params=query | {"after": newer, "limit": 1}).json()
            assert (rest["last_id"], rest["has_more"]) == (older, False)


def test_a_body_cannot_name_a_tenant_and_a_retry_stays_in_its_own(tenants):
    owner, _ = tenants
    first = status(owner, submit(owner), wait=30)
    retry = f"/v1/requests/{first['id']}/retry"
    for path in ("/v1/requests", retry):
        assert owner.post(path, json={"prompt": "Hi", "tenant": "default"}).status_code == 400
    assert owner.post(retry).json()["tenant"] == first["tenant"]


def test_each_tenants_events_are_signed_with_its_own_secrets(service, tenants, new_receiver):
    receiver = new_receiver()
    untouched = tenants[1].get(SECRETS).json()
    tenants[0].post(f"{SECRETS}/rotate").raise_for_status()
    assert tenants[1].get(SECRETS).json() == untouched
    service.stop("delivery")  # So that both are in one group.
    made = [status(http, submit(http, webhook=receiver.url), wait=30) for http in tenants]
    service.start("delivery")
    eventually(lambda: len(receiver.received) == 2)

    for http, own in zip(tenants, made, strict=True):
        [secret] = http.get(SECRETS).json()["data"]
        verified = []
        for call in receiver.received:
            with contextlib.suppress(InvalidWebhookError):
                verified.append(verify_webhook(call.body, call.headers, secret)["data"])
        assert verified == [own]
