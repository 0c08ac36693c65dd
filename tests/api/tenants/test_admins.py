"""What an admin key can do to other tenants, what any other key can't, and the audit list."""

import pytest

from queue_service import AuthenticationError, InvalidRequestError, NotFoundError
from queue_service.api.admins import takes_tenant
from queue_service.protocol import ids
from tests.support.service import eventually

LINE = b'{"prompt": "Hi", "model": "unserved"}'


def actions(service, team):
    return [(e.action, e.status) for e in service.client.audit(team.name)][::-1]


def test_an_admin_reads_cancels_retries_and_erases_and_each_step_is_recorded(service, new_team):
    team, admin = new_team(), service.client
    done, waiting = team.client.run("Private"), team.client.submit("Hi", model="unserved")
    with pytest.raises(NotFoundError):
        admin.get(done.id).status()
    assert "".join(admin.get(done.id, tenant=team.name).stream(30)) == done.text
    assert admin.cancel(tenant=team.name, model="unserved").count == 1
    assert [s.id for s in admin.list(tenant=team.name, status="cancelled")] == [waiting.id]
    retried = admin.get(waiting.id, tenant=team.name).retry(model="chat")
    assert team.client.get(retried.id).result(30).tenant == team.name
    assert admin.retry(
        tenant=team.name, all=True, changes={"prompt": "Private"}, dry_run=True
    ).count
    admin.get(done.id, tenant=team.name).erase()
    admin.pause(tenant=team.name)
    admin.resume(tenant=team.name)

    assert actions(service, team) == [
        ("POST /v1/keys", 200),
        (f"GET /v1/requests/{done.id}/events", 200),
        ("POST /v1/requests/cancel", 200),
        ("GET /v1/requests", 200),
        (f"POST /v1/requests/{waiting.id}/retry", 202),
        ("POST /v1/requests/retry", 200),
        (f"DELETE /v1/requests/{done.id}", 200),
        ("POST /v1/pause", 200),
        ("POST /v1/resume", 200),
    ]
    entries = list(admin.audit(team.name))
    assert {entry.key_id for entry in entries} == {admin.list_keys("default")[0].id}
    assert entries[-3].details == {"model": "unserved", "count": 1}
    assert "Private" not in repr(entries) and team.key.key not in repr(entries)


def test_an_admin_reads_and_cancels_a_batch(service, new_team):
    team, admin = new_team(), service.client
    file = team.http.post("/v1/files", data={"purpose": "batch"}, files={"file": LINE}).json()
    batch = team.http.post(
        "/v1/batches", json={"input_file_id": file["id"], "endpoint": "any"}
    ).json()
    assert [each["id"] for each in admin.batches(tenant=team.name)] == [batch["id"]]
    content = service.http.get(f"/v1/files/{file['id']}/content", params={"tenant": team.name})
    assert content.content == LINE
    admin.cancel_batch(batch["id"], tenant=team.name)
    eventually(lambda: admin.get_batch(batch["id"], tenant=team.name)["status"] == "cancelled")


def test_the_audit_list_says_what_an_admin_read(service, new_team):
    team = new_team()
    done, whose = team.client.run("Hi"), {"tenant": team.name}
    service.http.get("/v1/requests", params=whose | {"status": ["succeeded", "failed"]})
    service.http.post("/v1/requests/results", params=whose, json={"ids": [done.id]})
    by_id, by_status, _ = (entry.details for entry in service.client.audit(team.name))
    assert (by_id, by_status) == ({"ids": [done.id]}, {"status": ["succeeded", "failed"]})


def test_an_admin_lists_and_cancels_a_message_batch(service, new_team):
    team, path = new_team(), "/v1/messages/batches"
    params = {"model": "unserved", "max_tokens": 1, "messages": [{"role": "user", "content": "Hi"}]}
    made = team.http.post(path, json={"requests": [{"custom_id": "a", "params": params}]}).json()
    whose = {"tenant": team.name}
    assert service.http.get(path, params=whose).json()["first_id"] == made["id"]
    cancelled = service.http.post(f"{path}/{made['id']}/cancel", params=whose).json()
    assert cancelled["cancel_initiated_at"]
    assert service.http.post(path, params=whose).json()["error"]["message"].count("no `tenant`")


def test_tenant_gives_another_key_nothing_on_any_route(service, new_team):
    victim, other = new_team(), new_team()
    waiting = victim.client.submit("Hi", model="unserved")
    for path, methods in service.http.get("/openapi.json").json()["paths"].items():
        for method in (m.upper() for m in methods if path.startswith("/v1/")):
            url = path.replace("{request_id}", waiting.id).replace("{key_id}", victim.key.id)
            for name in (victim.name, "nobody"):
                reply = other.http.request(method, url, params={"tenant": name}, json={})
                is_for_admins = takes_tenant(method, path) or path in (
                    "/v1/usage",
                    "/v1/keys",
                    "/v1/audit",
                )
                assert reply.status_code == (403 if is_for_admins else 400), (method, path)
    for action in ("cancel", "retry", "erase"):
        reply = other.http.post(f"/v1/requests/{action}", json={"tenant": victim.name, "all": True})
        assert reply.status_code == 403
    assert other.http.delete(f"/v1/keys/{victim.key.id}").status_code == 403
    assert [(t.name, t.share, t.keys) for t in other.client.tenants()] == [(other.name, None, 1)]
    assert other.http.get("/v1/requests", params={"tenant": other.name}).json()["data"] == []
    assert waiting.status().status == "queued"
    assert actions(service, victim) == [("POST /v1/keys", 200)]


def test_a_tenant_that_is_misspelt_unset_or_given_twice_selects_nothing(service, new_team):
    first, second = new_team("finance"), new_team()
    with pytest.raises(NotFoundError, match="'finance'"):
        service.client.cancel(tenant="finanse", all=True)
    with pytest.raises(InvalidRequestError, match="tenant: can't be null"):
        service.client.erase(tenant=None, all=True)
    with pytest.raises(InvalidRequestError, match="Nothing is selected"):
        service.client.erase(tenant=first.name)
    body, query = {"tenant": second.name, "all": True}, {"tenant": first.name}
    assert service.http.post("/v1/requests/erase", params=query, json=body).status_code == 400
    assert service.http.post("/v1/requests", params=query, json={"prompt": "Hi"}).status_code == 400
    for odd in ("\0", "é\n" * 300):
        assert service.http.get("/v1/requests", params={"tenant": odd}).status_code == 404
    assert service.http.get(f"/v1/requests/%00{ids.fresh()}", params=query).status_code == 404


def test_keys_are_made_listed_and_revoked_and_expire(service, new_team):
    team, admin = new_team(name="=nightly", expires_in="90d"), service.client
    [listed] = admin.list_keys(team.name)
    assert (listed.name, (listed.expires_at - listed.created_at).days) == ("=nightly", 90)
    assert team.key.key not in repr(listed)
    assert team.http.get(
        "/v1/models", headers={"Authorization": "", "x-api-key": team.key.key}
    ).is_success
    with pytest.raises(NotFoundError) as refusal:
        admin.revoke_key(team.key.key)
    assert team.key.key not in f"{refusal.value} {list(admin.audit())}"
    assert admin.revoke_key(listed.id).revoked_at
    brief = new_team(expires_in=1)
    for stopped in (team, brief):
        eventually(lambda stopped=stopped: stopped.http.get("/v1/models").status_code == 401)
    with pytest.raises(AuthenticationError, match="expired"):
        brief.client.submit("Hi")
    assert actions(service, team)[1:] == [(f"DELETE /v1/keys/{listed.id}", 200)]
    for bad in ({"tenant": "a b\0"}, {"name": "a\n"}, {"expires_in": "soon"}, {"admin": "yes"}):
        reply = service.http.post("/v1/keys", json={"tenant": "a"} | bad)
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, *bad)
