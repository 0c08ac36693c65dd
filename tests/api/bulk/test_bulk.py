import asyncio
import json
import re
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest

from queue_service import AsyncClient, InvalidRequestError, NotFoundError, QueueFullError
from queue_service.api.bulk import actions
from queue_service.cli.options import CommandError
from queue_service.ledger.requests import statuses
from queue_service.settings import parse_settings
from tests.support.bulk import Tenant
from tests.support.service import ENDLESS, Service, eventually, simulated

IDLE = {"model": "unserved"}


@pytest.fixture(scope="module")
def service(new_document):
    slow = simulated("slow", token_seconds=1) | {"max_in_flight": 2}
    changes = {"models": [simulated(), slow, simulated("unserved")], "default_model": "chat"}
    document = new_document(auth="keys", tenants={"tight": {"max_queued": 4}}, **changes)
    shared = Service(parse_settings(document))
    shared.stop("unserved")
    yield shared
    shared.close()


@pytest.fixture
def tenant(service, request):
    return Tenant(service, re.sub(r"\W", "", request.node.name)[-40:].strip("_"))


@pytest.fixture
def short_calls(monkeypatch):
    """Each call does one group of three."""
    monkeypatch.setattr(actions, "GROUP", 3)
    monkeypatch.setattr(actions, "WORK_SECONDS", 0)


def test_one_selector_lists_and_counts_in_every_form(tenant):
    first = tenant.admit(2, batch="b1", metadata={"job": "a,b", "n": 1}, **IDLE)
    second = tenant.admit(3, batch="b2", metadata={"job": "a,b", "n": 2}, custom_id="c", **IDLE)
    tenant.client.get(first[0]).cancel()
    for selector, query, flags, wanted in [
        ({"batch": "b1"}, "batch=b1", "--batch b1", first),
        ({"custom_id": "c"}, "custom_id=c", "--custom-id c", second),
        ({"model": "chat"}, "model=chat", "--model chat", []),
        (
            {"status": ["failed", "cancelled"]},
            "status=failed,cancelled",
            "--status failed --status cancelled",
            first[:1],
        ),
        (
            {"metadata": {"job": "a,b", "n": 2}},
            "metadata.job=a,b&metadata.n=2",
            "--metadata job=a,b --metadata n=2",
            second,
        ),
        (
            {"created_before": datetime(2020, 1, 1, tzinfo=UTC)},
            "created_before=2020-01-01T00:00:00Z",
            "--created-before 2020-01-01T00:00:00Z",
            [],
        ),
    ]:
        assert tenant.listed(**selector) == wanted
        by_query = tenant.http.get(f"/v1/requests?{query}").json()
        by_flags = json.loads(tenant.command("list", "--json", *flags.split()))
        assert [[s["id"] for s in p["data"]] for p in (by_query, by_flags)] == [wanted[::-1]] * 2
        assert tenant.client.erase(dry_run=True, **selector).count == len(wanted)
    assert tenant.post("erase", dry_run=True, **{"metadata.n": 1}).json()["count"] == 2
    assert tenant.listed() == first + second


def test_an_erase_finds_a_number_that_a_data_frame_wrote_as_a_float(tenant):
    tenant.admit(metadata={"user": 42.0}, **IDLE)
    kept = tenant.admit(metadata={"user": 42.5}, **IDLE)
    assert tenant.client.erase(metadata={"user": 42.0}, dry_run=True).count == 1
    assert tenant.command("erase", "--metadata", "user=42", "--yes") == "1 erased\n"
    assert tenant.listed() == kept


def test_the_sdk_goes_on_past_empty_pages(tenant, monkeypatch):
    monkeypatch.setattr(statuses, "SEARCH_SECONDS", 0)
    oldest, before = tenant.admit(**IDLE), datetime.now(UTC)
    tenant.admit(250, **IDLE)
    assert tenant.listed(created_before=before) == oldest


@pytest.mark.parametrize(
    ("query", "body", "said"),
    [
        ("", "", "Nothing is selected"),
        ("", '{"all": false, "dry_run": false}', "Nothing is selected"),
        ("", '{"all": "no"}', "all: "),
        ("", '{"status": "pending"}', "give `queued`"),
        ("", '{"all": true, "dryrun": true}', "Did you mean 'dry_run'?"),
        ("", '{"status": "queued", "bacth": "b"}', "Did you mean 'batch'?"),
        ("", '{"status": "queued", "batch": null}', "batch: can't be null"),
        ("", '{"status": "queued", "batch": ""}', "batch: "),
        ("", '{"status": "queued", "metadata": {}}', "metadata: "),
        ("", '{"status": "queued", "metadata.k": null}', "metadata.k: must be a string"),
        ("", '{"metadata": {"a": 1}, "metadata.k": 1}', "or `metadata`, not both"),
        ("", '{"metadata.k": "\\ud800"}', "surrogate"),
        ("", '{"status": []}', "status: "),
        ("", '{"created_before": "2999-01-01"}', "timezone"),
        ("", '{"created_after": "29990104"}', "must be a time such as"),
        ("", '{"created_after": 2999}', "must be a time such as"),
        ("", '{"created_after": "0001-01-01T00:00:00+01:00"}', "out of range"),
        ("", '{"all": true, "cursor": "nonsense"}', "cursor: "),
        ("", "[]", "JSON object"),
        ("?dry_run=true", '{"all": true}', "'dry_run' is in the query"),
    ],
)
def test_no_mistake_widens_an_erase(service, query, body, said):
    tenant = Tenant(service, "careless")
    [kept] = tenant.admit(**IDLE)
    reply = tenant.http.post(f"/v1/requests/erase{query}", content=body)
    assert reply.status_code == 400
    assert said in reply.json()["error"]["message"]
    assert kept in tenant.listed()


def test_no_mistake_widens_a_listing_or_a_call_of_the_sdk(tenant):
    for query in ("metdata.k=1", "model=a&model=b", "metadata=1", "status="):
        assert tenant.http.get(f"/v1/requests?{query}").status_code == 400
    with pytest.raises(InvalidRequestError, match="status"):
        tenant.listed(status=[])
    with pytest.raises(InvalidRequestError, match="can't be null"):
        tenant.client.erase(status="failed", batch=None)
    with pytest.raises(TypeError, match="'limit' is not a selector criterion"):
        tenant.listed(limit=1)
    for value in ("\udcff", "x" * 70_000):
        with pytest.raises(InvalidRequestError, match="can't go in a URL"):
            tenant.listed(custom_id=value)
    [kept] = tenant.admit(custom_id="b", **IDLE)
    assert not tenant.command("erase", "--yes", "--custom-id", "a", "--custom-id", "b")
    assert tenant.listed() == [kept]


@pytest.mark.parametrize("action", ["cancel", "retry", "erase"])
def test_an_action_leaves_other_tenants_alone(service, tenant, action):
    labels = {"batch": "same", "custom_id": "same", "metadata": {"k": "same"}}
    tenant.admit(2, **labels, **IDLE)
    tenant.client.get(tenant.listed()[0]).cancel()
    before = [(status.id, status.status) for status in tenant.client.list()]
    admin = service.client_with(service.new_key("stranger", admin=True))
    with pytest.raises(NotFoundError, match="no batch 'same' in the tenant 'stranger'"):
        getattr(admin, action)(batch=labels.pop("batch"))
    for selector in ({"all": True}, *({name: value} for name, value in labels.items())):
        result = getattr(admin, action)(**selector)
        assert (result.count, result.skipped) == (0, [])
    assert [(status.id, status.status) for status in tenant.client.list()] == before


def test_a_cancel_starts_none_of_those_that_it_cancels(tenant, short_calls):
    done = tenant.client.submit("Hi").result(30)
    tenant.admit(20, model="slow", **ENDLESS)
    eventually(lambda: len(tenant.listed(status="running")) == 2)
    assert tenant.client.cancel(status="succeeded").count == 0
    assert tenant.client.cancel(all=True, dry_run=True).count == 20
    assert tenant.client.cancel(all=True).count == 20
    attempts = [status.attempts for status in tenant.client.list(status="cancelled")]
    assert attempts == [0] * 18 + [1, 1]
    assert tenant.listed(status="succeeded") == [done.id]


def test_a_cursor_reaches_nothing_later_and_serves_no_other_call(tenant, short_calls):
    tenant.submit(7, **IDLE)
    parts = [tenant.post("erase", all=True).json()]
    later = tenant.admit(**IDLE)
    for action, order in [("cancel", {"all": True}), ("erase", IDLE)]:
        refusal = tenant.post(action, cursor=parts[0]["cursor"], **order).json()
        assert refusal["error"]["code"] == "invalid_cursor"
    while parts[-1]["has_more"]:
        parts.append(tenant.post("erase", all=True, cursor=parts[-1]["cursor"]).json())
    assert [part["count"] for part in parts] == [3, 3, 1]
    assert tenant.listed() == later


def test_a_call_waits_for_intake_and_says_when_it_could_not(service, tenant, monkeypatch):
    barrier = service.server.config.app.state.services.barrier
    service.stop("intake")
    with ThreadPoolExecutor(1) as pool, monkeypatch.context() as patch:
        try:
            early, asked, is_passed = tenant.submit(3, **IDLE), [], barrier.is_passed
            patch.setattr(actions, "INTAKE_SECONDS", 0.05)
            result = tenant.client.cancel(all=True)
            assert (result.count, result.intake_behind) == (0, True)
            with pytest.raises(CommandError, match="Intake is behind"):
                tenant.command("cancel", "--all")

            patch.setattr(actions, "INTAKE_SECONDS", 25)
            patch.setattr(barrier, "is_passed", lambda ends: asked.append(1) or is_passed(ends))
            cancelling = pool.submit(tenant.client.cancel, all=True)
            eventually(lambda: len(asked) > 1)
            late = tenant.submit(20, **IDLE)
        finally:
            service.start("intake")
        assert (cancelling.result().count, cancelling.result().intake_behind) == (3, False)
    assert set(tenant.listed(status="cancelled")) == set(early)
    eventually(lambda: set(tenant.listed(status="queued")) == set(late))


def test_one_key_retries_each_request_once_and_never_its_own_retries(service, tenant, short_calls):
    originals = tenant.admit(7, metadata={"k": 1}, **IDLE)
    tenant.client.cancel(all=True)
    [unfinished] = tenant.admit(metadata={"k": 1}, **IDLE)
    order = {"metadata": {"k": 1}, "changes": {"model": "chat", "max_tokens": 2}}
    assert tenant.client.retry(dry_run=True, **order).count == 7
    assert tenant.retries() == []
    for _ in range(2):
        result = tenant.client.retry(idempotency_key="once", **order)
        assert result.count == 7
        assert [(s.code, s.count, s.id) for s in result.skipped] == [
            ("request_not_ended", 1, unfinished)
        ]
        eventually(lambda: len(tenant.listed(status="succeeded")) == 7)
    retries = sorted(tenant.retries(), key=lambda status: originals.index(status.retry_of))
    assert [status.retry_of for status in retries] == originals
    assert [status.created_at for status in retries] == sorted(s.created_at for s in retries)
    assert {status.usage["completion_tokens"] for status in retries} == {2}
    as_bulk = "SELECT bool_and(in_array) FROM ledger.requests WHERE retry_of IS NOT NULL"
    assert service.sql(as_bulk)[0][0]

    keyed = {"json": order, "headers": {"Idempotency-Key": "once"}}
    assert tenant.http.post("/v1/requests/retry", **keyed).json()["count"] == 3
    assert len(tenant.retries()) == 7
    [reason] = tenant.client.retry(status="cancelled").skipped
    assert (reason.code, reason.count, len(tenant.retries())) == ("already_retried", 7, 7)
    [reason] = tenant.client.retry(
        status="cancelled", again=True, changes={"model": "chta"}
    ).skipped
    assert (reason.code, reason.count, "'chat'?" in reason.message) == ("model_not_found", 7, True)


def test_a_retry_stops_at_a_full_queue_and_can_go_on(service):
    tenant = Tenant(service, "tight")
    originals = tenant.admit(6, batch="b", **IDLE)
    tenant.client.cancel(all=True)
    order = {"batch": "b", "idempotency_key": "k"}
    part = tenant.post("retry", **order).json()
    assert (part["count"], part["has_more"], part["skipped"]) == (4, True, [])
    assert tenant.post("retry", cursor=part["cursor"], **order).status_code == 429
    tenant.client._operations._retry_for = 0
    with pytest.raises(QueueFullError, match=r"At least 4 .*idempotency_key='k'"):
        tenant.client.retry(**order)
    assert tenant.client.cancel(all=True).count == 4
    assert tenant.post("retry", cursor=part["cursor"], **order).json()["count"] == 2
    assert sorted(status.retry_of for status in tenant.retries()) == sorted(originals)


def test_the_asyncio_client_does_the_same(service, tenant, short_calls):
    async def use():
        async with AsyncClient(service.url, tenant.key) as client:
            await client.pause(model="chat")
            assert [pause.model for pause in await client.pauses()] == ["chat"]
            await asyncio.gather(*(client.submit("Hi") for _ in range(5)))
            results = [await act(all=True) for act in (client.cancel, client.retry)]
            results.append(await client.erase(status="cancelled"))
            assert [result.count for result in results] == [5, 5, 5]
            assert len([status async for status in client.list(status="queued")]) == 5
            assert (await client.resume(model="chat")).lifted

    service.run(use())


def test_the_commands_act_on_many_and_an_erase_asks_first(tenant):
    [one, *_] = tenant.admit(4, batch="b", **IDLE)
    assert tenant.command("cancel", "--batch", "b", "--dry-run") == "4 would be cancelled\n"
    assert json.loads(tenant.command("cancel", "--all", "--json"))["count"] == 4
    assert tenant.command("retry", "--model", "unserved", "--max-tokens", "2") == "4 retried\n"
    assert "4 skipped (request_not_ended)" in tenant.command("retry", "--status", "queued")
    for arguments, typed, said in [
        ([], None, "Give a request's id"),
        ([one, "--dry-run"], None, "no --dry-run"),
        (["--metadata", "k", "--yes"], None, "KEY=VALUE"),
        (["--all"], "", "--yes"),
        (["--all"], "n\n", "Nothing was erased"),
    ]:
        with pytest.raises(CommandError, match=said):
            tenant.command("erase", *arguments, typed=typed)
    assert tenant.command("erase", "--batch", "b", typed="y\n") == "4 erased\n"
    assert tenant.command("erase", "--all", "--yes") == "4 erased\n"
