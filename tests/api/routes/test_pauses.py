import asyncio
import json

import pytest
from typer.testing import CliRunner

from queue_service import (
    ConflictError,
    InvalidRequestError,
    NotFoundError,
    PermissionDeniedError,
)
from queue_service.cli import app
from queue_service.kafka import Producer
from queue_service.ledger.db import notifier
from queue_service.ledger.queue import pauses
from queue_service.protocol.limits import MAX_PAUSES
from queue_service.settings import parse_settings
from tests.support.batching import line, start
from tests.support.service import Service, eventually, simulated
from tests.support.sync_calls import sdk


@pytest.fixture(scope="module")
def service(new_document):
    models = [simulated() | {"max_in_flight": 1}, simulated("slow", token_seconds=0.05)]
    shared = Service(parse_settings(new_document(auth="keys", models=models, default_model="chat")))
    yield shared
    shared.close()


@pytest.fixture(autouse=True)
def _leave_no_pause(service):
    yield
    service.sql("DELETE FROM ledger.pauses")


@pytest.fixture(scope="module")
def plain(service):
    return service.client_with(service.new_key("plain"))


def queued(client, **fields):
    handle = client.submit("Hi", **fields)
    eventually(lambda: handle.status().status != "pending")
    return handle


def is_held(service, handle):
    """A later request that is served shows that the replica has passed this one over."""
    service.client.submit("Hi").result(30)
    return handle.status().status == "queued"


def test_paused_work_is_kept_in_order_and_can_end_in_other_ways(service, plain):
    running = plain.submit("Hi", model="slow", max_tokens=10, ignore_eos=True)
    eventually(lambda: running.status().started_at)
    assert plain.pause(all=True).created_at == plain.pause(tenant="plain").created_at
    running.result(30)
    cancelled, *held = (queued(plain) for _ in range(4))
    assert is_held(service, held[0])
    assert cancelled.cancel().status == "cancelled"
    assert plain.submit("Hi", expires_in=0.05).wait(30).status == "expired"
    assert [(p.tenant, p.by_admin, p.unfinished) for p in plain.pauses()] == [("plain", False, 3)]
    assert service.model()["blocked_reason"] == "All of its unfinished requests are paused."

    assert plain.resume(all=True).message == "Resumed all work of tenant 'plain'."
    starts = [handle.result(30).started_at for handle in held]
    assert starts == sorted(starts)
    assert plain.resume(all=True).message == "No pause was lifted. This work was not paused."


def test_a_batch_and_a_source_are_paused_alone(service):
    client, kafka = service.client, service.settings.kafka
    service.stop("batches")
    batch = start(sdk(service), [line(1)]).id
    client.pause(batch=batch)
    client.pause(source=kafka.requests_topic)
    service.start("batches")
    [its_line] = eventually(lambda: list(client.list(batch=batch)))
    with Producer(kafka.bootstrap_servers, topic_prefix=kafka.topic_prefix) as producer:
        record = client.get(producer.submit("Hi").id)
    eventually(lambda: record.status().status != "pending")
    assert is_held(service, record)
    assert is_held(service, client.get(its_line.id))
    assert client.resume(batch=batch).still_paused == []
    client.get(its_line.id).result(30)
    assert is_held(service, record)
    client.resume(source=kafka.requests_topic)
    record.result(30)


def test_a_non_admin_key_reaches_only_its_own_tenant_and_its_own_pauses(service, plain):
    for act in (plain.pause, plain.resume):
        with pytest.raises(PermissionDeniedError, match="another tenant"):
            act(tenant="default")
    service.client.pause(batch=start(sdk(service), b"").id)
    assert service.client.pause(tenant="plain", model="chat").by_admin
    assert plain.pause(model="chat").tenant == "plain"
    handle = queued(plain)
    outcome = plain.resume(model="chat")
    assert [p.by_admin for p in outcome.lifted + outcome.still_paused] == [False, True]
    assert outcome.message.endswith("Still paused: model 'chat' of tenant 'plain' (by an admin).")
    assert plain.resume(model="chat").lifted == []
    assert is_held(service, handle)
    assert [len(client.pauses()) for client in (plain, service.client)] == [1, 2]
    service.client.resume(tenant="plain", model="chat")
    handle.result(30)


def test_an_admin_pauses_a_model_for_everyone_and_the_commands_show_it(service, plain):
    def command(*arguments):
        given = [*arguments, "--url", service.url, "--api-key", service.key]
        return CliRunner().invoke(app, given, catch_exceptions=False).stdout

    assert (
        command("pause", "--model", "chat")
        == "Paused model 'chat' of every tenant: 0 unfinished.\n"
    )
    mine, theirs = queued(service.client), queued(plain)
    assert [client.pauses()[0].unfinished for client in (service.client, plain)] == [2, 1]
    assert "resume --model chat" in service.model()["blocked_reason"]
    assert service.model("slow")["blocked_reason"] is None
    assert "model 'chat' of every tenant" in command("status")
    assert "(paused" in command("get", mine.id)
    assert "paused" in command("list", "--status", "queued")
    assert json.loads(command("pauses", "--json"))["data"] == service.client.fleet()["pauses"]
    assert "No pause was lifted. Still paused: model 'chat'" in command("resume", "--all")
    assert json.loads(command("resume", "--model", "chat", "--json"))["lifted"]
    assert [handle.result(30).status for handle in (mine, theirs)] == ["succeeded"] * 2


def test_a_resume_wakes_the_replicas_of_the_models_concerned(service, plain):
    plain.pause(all=True)
    handle = queued(plain)

    async def hear_a_resume():
        heard = asyncio.Queue()
        async with service.database.session() as connection:
            await connection.add_listener(notifier.READY, lambda *call: heard.put_nowait(call[-1]))
            await pauses.resume(service.database, pauses.Scope("plain", "", "", ""), by_admin=False)
            while await asyncio.wait_for(heard.get(), 10) != "chat":
                pass

    service.run(hear_a_resume())
    assert handle.result(30).status == "succeeded"


def test_a_wrong_name_is_refused_unless_a_pause_has_it(service, plain):
    topic = service.settings.kafka.requests_topic
    for kind, name, nearest in [
        ("model", "chta", "chat"),
        ("source", topic[:-1], topic),
        ("tenant", "plian", "plain"),
    ]:
        for act in (service.client.pause, service.client.resume):
            with pytest.raises(NotFoundError, match=f"Did you mean '{nearest}'"):
                act(**{kind: name})
    for names in ({}, {"model": None}, {"model": ""}, {"modle": "chat"}):
        with pytest.raises(InvalidRequestError):
            service.client.pause(**names)
    assert service.client.pauses() == []
    service.run(pauses.pause(service.database, pauses.Scope(model="removed"), by_admin=True))
    assert service.client.resume(model="removed").lifted


@pytest.mark.long
def test_a_tenants_pauses_have_a_limit_that_does_not_bind_an_admin(service, plain):
    own = sdk(service, service.new_key("plain"))
    one_more, *batches = (start(own, b"").id for _ in range(MAX_PAUSES + 1))
    for batch in batches:
        plain.pause(batch=batch)
    assert plain.pause(batch=batch).batch == batch
    with pytest.raises(NotFoundError, match="no batch"):
        service.client.pause(batch=batch)
    with pytest.raises(ConflictError, match=str(MAX_PAUSES)):
        plain.pause(batch=one_more)
    assert service.client.pause(tenant="plain").by_admin
