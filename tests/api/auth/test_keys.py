import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from fastapi.routing import iter_route_contexts

from queue_service.api.app import create_app
from queue_service.api.auth import keyring
from queue_service.ledger.auth import keys
from queue_service.settings import parse_settings
from queue_service.settings.live import LiveSettings
from tests.support.relay import Relay
from tests.support.service import Service, eventually

UNKNOWN = "qs_" + "a" * 43
HI = {"prompt": "Hi"}


@pytest.fixture(scope="module")
def service(new_document):
    shared = Service(parse_settings(new_document(auth="keys")))
    yield shared
    shared.close()


def code(reply):
    return reply.status_code, reply.json().get("error", {}).get("code")


def test_every_route_needs_a_key_but_the_probes_and_the_docs(service):
    stranger, documented = service.http_with(None), service.http.get("/openapi.json").json()
    assert documented["components"]["securitySchemes"]["apiKey"]["scheme"] == "bearer"
    let_in = set()
    for route in iter_route_contexts(create_app(LiveSettings(service.settings)).routes):
        for method in route.methods:
            is_refused = stranger.request(method, route.path_format).status_code == 401
            if not is_refused:
                let_in.add(route.path)
            if operations := documented["paths"].get(route.path_format):
                assert ("security" in operations[method.lower()]) == is_refused
    assert let_in == {
        "/",
        "/assets/{name}",
        "/docs",
        "/openapi.json",
        "/healthz",
        "/readyz",
        "/metrics",
    }
    assert stranger.get("/v1/not-yet-written").status_code == 401


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        (b"", "missing_api_key"),
        (b"Bearer", "missing_api_key"),
        (b"Basic dTpw", "missing_api_key"),
        (b"Bearer \xff\xfe", "invalid_api_key"),
        (b"Bearer " + UNKNOWN.encode(), "invalid_api_key"),
    ],
)
def test_an_unauthenticated_caller_is_told_what_is_wrong(service, header, expected):
    reply = service.http.post("/v1/requests", json=HI, headers={b"Authorization": header})
    assert code(reply) == (401, expected)
    assert reply.headers["www-authenticate"].startswith("Bearer")
    assert UNKNOWN not in reply.text


def test_an_unauthenticated_caller_is_refused_before_the_body_comes(service):
    with socket.create_connection(("127.0.0.1", service.port), timeout=30) as connection:
        connection.sendall(
            b"POST /v1/requests HTTP/1.1\r\nHost: x\r\nExpect: 100-continue\r\n"
            b"Content-Length: 1000000\r\n\r\n"
        )
        assert connection.recv(100).startswith(b"HTTP/1.1 401")


def test_openais_sdk_sends_a_key_and_understands_a_refusal(service):
    with openai.OpenAI(api_key=service.key, base_url=f"{service.url}/v1") as sdk:
        assert [model.id for model in sdk.models.list()] == ["chat"]
        with pytest.raises(openai.AuthenticationError):
            sdk.with_options(api_key=UNKNOWN).models.list()


def test_only_an_admin_sees_the_fleet_and_is_still_one_tenant(service):
    plain = service.http_with(service.new_key("support"))
    admin = service.http_with(service.new_key("ops", admin=True))
    assert code(plain.get("/v1/fleet")) == (403, "admin_required")
    assert admin.get("/v1/fleet").status_code == 200
    tenants = [http.post("/v1/requests", json=HI).json()["tenant"] for http in (plain, admin)]
    assert tenants == ["support", "ops"]


def test_without_auth_any_key_is_ignored(new_service):
    service = new_service(without=("intake", "delivery", "upkeep", "replicas"))
    for key in (None, "nonsense", service.new_key("support")):
        http = service.http_with(key)
        assert http.post("/v1/requests", json=HI).json()["tenant"] == "default"
        assert http.get("/v1/fleet").status_code == 200


def test_a_key_works_at_once_and_stops_when_revoked(service):
    for _ in range(3):
        http = service.http_with(key := service.new_key())
        assert http.get("/v1/models", headers={"Authorization": f"bearer  {key}"}).is_success
        service.run(keys.revoke(service.database, key))
        eventually(lambda http=http: code(http.get("/v1/models")) == (401, "invalid_api_key"))


def test_changes_are_seen_when_their_notification_is_lost(service, monkeypatch):
    monkeypatch.setattr(keys, "CHANGED", "unheard")
    http = service.http_with(key := service.new_key())
    assert http.get("/v1/models").is_success
    service.run(keys.revoke(service.database, key))
    eventually(lambda: http.get("/v1/models").status_code == 401)


def test_a_flood_of_wrong_keys_shares_its_refreshes(service, monkeypatch):
    readings, live = [], keys.live
    monkeypatch.setattr(keys, "live", lambda *given: readings.append(1) or live(*given))
    monkeypatch.setattr(keyring, "MIN_INTERVAL_SECONDS", 0.3)

    def call(number):
        headers = {"Authorization": f"Bearer qs_{number:043}"}
        return service.http.get("/v1/models", headers=headers).status_code

    with ThreadPoolExecutor(50) as threads:
        assert set(threads.map(call, range(150))) == {401}
    assert 0 < len(readings) < 30


def test_submits_go_on_while_postgres_is_down(new_document):
    document = new_document(auth="keys")
    with Relay(document["postgres"]["url"]) as relay:
        settings = parse_settings(document | {"postgres": {"url": relay.url}})
        service = Service(settings, without=("intake", "delivery", "upkeep", "replicas"))
        try:
            unused, revoked = service.new_key("support"), service.new_key()
            service.run(keys.revoke(service.database, revoked))
            # This call needs a refresh of the keys that began after those changes.
            assert service.http_with(UNKNOWN).get("/v1/models").status_code == 401
            relay.cut()

            def submit(key):
                return service.http_with(key).post("/v1/requests", json=HI)

            assert submit(unused).json()["tenant"] == "support"
            assert code(submit(UNKNOWN)) == code(submit(revoked)) == (503, "unavailable")
            assert submit(None).status_code == submit("no-key-of-ours").status_code == 401
            relay.restore()
            eventually(lambda: submit(UNKNOWN).status_code == 401)
        finally:
            service.close()
