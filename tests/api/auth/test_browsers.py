"""Tokens for browsers, and CORS."""

import contextlib

import pytest

from queue_service import InvalidRequestError
from queue_service.api.streaming import streams
from queue_service.ledger.auth import keys
from queue_service.settings import SettingsError, parse_settings
from queue_service.settings.service import CorsSettings
from tests.support.held_engine import queue_up
from tests.support.service import Service, eventually, simulated
from tests.support.streams import another_api, read_all, text_of, watch

PAGE = {"Origin": "https://app.example.com"}
PREFLIGHT = {
    "Access-Control-Request-Method": "POST",
    "Access-Control-Request-Headers": "authorization,idempotency-key",
}
ALLOWED = "access-control-allow-origin"


@pytest.fixture(scope="module")
def service(new_document):
    document = new_document(
        auth="keys",
        cors={"allow_origins": ["https://App.example.com:443/"]},
        models=[simulated(), simulated("unserved")],
        default_model="chat",
    )
    with contextlib.closing(Service(parse_settings(document))) as shared:
        shared.stop("unserved")
        yield shared


@pytest.fixture(scope="module")
def other(service):
    with another_api(service, cors=CorsSettings()) as api:
        yield api


@pytest.fixture
def browser(service):
    return service.http_with(None)


def test_a_token_shows_the_text_at_any_process_and_nothing_private(service, other, browser):
    client = service.client_with(service.new_key("secret-tenant"))
    handle = client.submit("Hi", metadata={"note": "secret"}, custom_id="secret")
    url = handle.events_url()
    assert url.startswith(f"{service.url}/v1/requests/{handle.id}/events?token=")
    events = read_all(browser, url.replace(service.url, other.url))
    assert text_of(events) == events[-1].data["text"] == handle.result(30).text
    assert "secret" not in str(events)
    assert events[-1].data["response"] is None


def test_a_token_is_good_for_nothing_else(service, browser, capfd):
    one, two = queue_up(service, "one", "two")
    url = one.events_url()
    path, _, token = url.partition("?token=")
    changed = [token[:i] + "AB"[token[i] == "A"] + token[i + 1 :] for i in range(len(token))]
    refused = [
        *(browser.get(path, params={"token": t}) for t in (*changed, "", "é", token[:32])),
        browser.get(path),
        browser.get(url.replace(one.id, two.id)),
        browser.get(url.replace("/events", "")),
        browser.post(url),
        browser.post(url.replace("/events", "/token")),
        browser.post(url.replace("/events", "/cancel")),
        browser.get(path, headers={"Authorization": f"Bearer {token}"}),
    ]
    assert {reply.status_code for reply in refused} == {401}
    assert browser.get(url).status_code == 200
    assert token not in "".join(capfd.readouterr())


def test_a_token_expires_and_takes_its_open_stream_along(service, browser):
    [handle] = queue_up(service, "Hi", model="unserved")
    url = handle.events_url(expires_in=1)
    assert read_all(browser, url)[-1].data["error"]["code"] == "invalid_token"
    assert browser.get(url).status_code == 401
    with pytest.raises(InvalidRequestError, match="86400"):
        handle.events_url(expires_in=86_401)


def test_a_revoked_key_takes_its_tokens_and_its_streams_along(service, browser):
    key = service.new_key()
    handle = service.client_with(key).submit("Hi", model="unserved")
    url, http = handle.events_url(), service.http_with(key)
    with watch(browser, url) as by_token, watch(http, handle.id) as by_key:
        service.run(keys.revoke(service.database, key))
        eventually(lambda: http.get("/v1/models").status_code == 401)
        service.client.get(handle.id).cancel()
        assert list(by_token)[-1].data["error"]["code"] == "invalid_token"
        assert list(by_key)[-1].data["error"]["code"] == "invalid_api_key"
    assert browser.get(url).status_code == 401


def test_one_token_cannot_take_all_the_streams(service, browser, monkeypatch):
    monkeypatch.setattr(streams, "MAX_TOKEN_STREAMS", 1)
    [handle] = queue_up(service, "Hi", model="unserved")
    with watch(browser, url := handle.events_url()):
        assert [sent.data["error"]["code"] for sent in read_all(browser, url)] == [
            "too_many_streams"
        ]
        assert next(handle.events(30)).type == "status"


def test_a_listed_origin_gets_preflights_and_errors_and_no_other_does(
    service, other, browser, monkeypatch
):
    preflight = browser.options("/v1/requests", headers=PAGE | PREFLIGHT)
    assert "authorization" in preflight.headers["access-control-allow-headers"]
    monkeypatch.setattr(service.server._app.state.services.lookup, "status", None)
    replies = [
        preflight,
        browser.get("/v1/models", headers=PAGE),
        service.http.get("/v1/models", headers=PAGE),
        service.http_with(service.key).get("/v1/requests/x", headers=PAGE),
    ]
    assert [reply.status_code for reply in replies] == [200, 401, 200, 500]
    assert {reply.headers[ALLOWED] for reply in replies} == {PAGE["Origin"]}

    stranger = {"Origin": "https://other.example.com"}
    assert ALLOWED not in browser.options("/v1/requests", headers=stranger | PREFLIGHT).headers
    assert ALLOWED not in service.http.get("/v1/models", headers=stranger).headers
    assert ALLOWED not in other.http.get("/v1/models", headers=PAGE).headers


@pytest.mark.parametrize("origin", ["app.example.com", "https://a.example/page", "https://*.a.b"])
def test_what_no_browser_would_send_as_its_origin_is_refused(origin):
    with pytest.raises(SettingsError, match=r"cors\.allow_origins\[0\]"):
        parse_settings({"cors": {"allow_origins": [origin]}})
