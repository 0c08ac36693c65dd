import json
import re
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from queue_service.protocol import ids
from tests.support.service import ENDLESS, eventually, simulated


def get(service, request_id, **params):
    return service.http.get(f"/v1/requests/{request_id}", params=params)


def test_a_202_is_never_followed_by_a_404(service):
    def submit_and_ask(_):
        accepted = service.http.post("/v1/requests", json={"prompt": "Hi"})
        return service.http.get(accepted.headers["location"]).status_code

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(submit_and_ask, range(300))) == {200}


def test_an_id_is_pending_until_intake_has_passed_it(new_service):
    service = new_service(without=["intake"])
    unknown = ids.fresh()
    assert get(service, unknown).status_code == 404
    handle = service.client.submit("Hi")
    assert [get(service, i).json()["status"] for i in (handle.id, unknown)] == ["pending"] * 2

    service.start("intake")
    assert get(service, handle.id, wait=30).json()["status"] == "succeeded"
    assert get(service, unknown, wait=30).json()["error"]["code"] == "request_not_found"


def test_wait_gives_the_status_as_it_stands_when_its_time_is_up(new_service):
    service = new_service(without=["replicas"])
    handle = service.client.submit("Hi")
    eventually(lambda: handle.status().status == "queued")
    assert get(service, handle.id, wait=0.1).json()["status"] == "queued"


def test_a_queued_request_has_a_position_at_once_and_an_eta_once_requests_have_ended(new_service):
    model = simulated(slots=1, token_seconds=0.01)
    service = new_service(without=["replicas", "upkeep"], models=[model])
    asked = [{"prompt": "Hi", "max_tokens": 10, "ignore_eos": True}] * 500
    accepted = service.http.post("/v1/requests", json=asked).json()["data"]
    eventually(lambda: service.model()["queued"] == len(asked))
    last = service.client.get(next(iter(service.client.list())).id)
    waited = get(service, last.id, wait=0.01).json()
    assert (waited["position"], waited["eta_seconds"], waited["paused"]) == (500, None, False)
    other = next(status["id"] for status in accepted if status["id"] != last.id)
    assert service.http.post(f"/v1/requests/{other}/cancel").json()["position"] is None
    assert last.status().position == 499

    service.start("upkeep")
    service.start("replicas")
    assert eventually(lambda: last.status().eta_seconds) > 0
    assert last.status().position < 499


def test_a_stopping_api_answers_those_who_wait(new_service):
    service = new_service(without=["replicas"])
    handle = service.client.submit("Hi")
    eventually(lambda: handle.status().status == "queued")
    waiters = service.server.config.app.state.services.waiters
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(get, service, handle.id, wait=300)
        eventually(lambda: waiters._events)
        service.server.should_exit = True
        assert reply.result().json()["status"] == "queued"


@pytest.mark.parametrize(
    ("path", "http_status", "said"),
    [
        ("/v1/requests/nonsense%00", 404, "No request has the id 'nonsense\\x00'"),
        (f"/v1/requests/req_{0:032}?wait=-1", 400, "wait"),
        (f"/v1/requests/req_{0:032}?wait=nan", 400, "wait"),
        (f"/v1/requests/req_{0:032}?wiat=1", 400, "Did you mean 'wait'?"),
        (f"/v1/requests?after=req_{0:032}", 404, "No request has the id"),
        ("/v1/requests?after=1", 400, "after"),
        ("/v1/requests?limit=0", 400, "limit"),
        ("/v1/requests?status=done", 400, "succeeded"),
        ("/v1/requests?model=%00", 400, "NUL"),
        ("/v1/models/chta", 404, "Did you mean 'chat'?"),
        ("/v1/request", 404, "/docs"),
    ],
)
def test_a_bad_query_gets_a_refusal_that_names_the_cause(service, path, http_status, said):
    reply = service.http.get(path)
    assert reply.status_code == http_status
    assert said in reply.json()["error"]["message"]


def test_paging_gives_each_request_once_and_ends(new_service):
    service = new_service()
    submitted = [status.id for status in service.client.map(["Hi"] * 99)]
    seen, params = [], {"limit": 10}
    for has_more in [True] * 9 + [False]:
        page = service.http.get("/v1/requests", params=params).json()
        assert page["has_more"] == has_more
        seen += [item["id"] for item in page["data"]]
        params["after"] = page["last_id"]
    assert sorted(seen) == sorted(submitted)


def test_listing_and_the_fleet_show_where_requests_stand(new_service):
    slow = simulated("slow", token_seconds=1) | {"max_in_flight": 1}
    service = new_service(models=[simulated(), slow], default_model="chat")
    client = service.client
    done = client.submit("Hi", custom_id="it's; --").result(30)
    running = client.submit("Hi", model="slow", **ENDLESS)
    eventually(lambda: running.status().status == "running")
    queued = client.submit("Hi", model="slow")
    eventually(lambda: queued.status().status == "queued")

    def listed(**filters):
        return [status.id for status in client.list(**filters)]

    assert listed() == [queued.id, running.id, done.id]
    assert listed(model="slow") == [queued.id, running.id]
    assert listed(status="queued") == [queued.id]
    assert listed(status="running") == [running.id]
    assert listed(status="succeeded") == listed(custom_id="it's; --") == [done.id]
    assert listed(status="failed") == []

    model = service.model("slow")
    assert (model["queued"], model["running"], model["blocked_reason"]) == (1, 1, None)
    assert [(r["state"], r["in_flight"]) for r in model["replicas"]] == [("ready", 1)]


def test_the_fleet_says_why_a_queue_does_not_move(new_service):
    service = new_service(without=["replicas"])
    assert "queue-service workers" in service.model()["blocked_reason"]


def test_openais_sdk_lists_the_models(service):
    with openai.OpenAI(
        base_url=f"{service.url}/v1", api_key="-", _strict_response_validation=True
    ) as sdk:
        assert [model.id for model in sdk.models.list()] == ["chat"]
        assert sdk.models.retrieve("chat").id == "chat"


def test_openapi_describes_the_envelope_and_has_no_loose_reference(service):
    document = service.http.get("/openapi.json").json()
    schemas = document["components"]["schemas"]
    assert "requestBody" in document["paths"]["/v1/requests"]["post"]
    assert {"prompt", "max_tokens", "webhook"} <= schemas["FlatEnvelope"]["properties"].keys()
    references = set(re.findall(r'"\$ref": "([^"]+)"', json.dumps(document)))
    assert {
        reference.removeprefix("#/components/schemas/") for reference in references
    } <= schemas.keys()
    assert service.http.get("/docs").status_code == 200
