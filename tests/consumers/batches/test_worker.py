import asyncio
import threading

import pytest

from queue_service.consumers.batches import spool
from queue_service.consumers.batches.worker import BatchWorker
from queue_service.ledger.batches import batch_work
from queue_service.ledger.stats import demand
from queue_service.settings import parse_settings
from queue_service.storage.drafts import DraftFile
from queue_service.storage.outages import StorageUnavailableError
from queue_service.storage.parts import Parts
from tests.support.batching import answers, counts, ended, expected, line, once, read, start
from tests.support.service import eventually, simulated
from tests.support.sync_calls import sdk

LINES = [line(i, f"Rules {i % 3}. " * 60 + f"Row {i}", max_tokens=2) for i in range(60)]
SMALL_BACKLOG = {"default": {"max_queued": 20}}


def count(service, table):
    return service.sql(f"SELECT count(*) FROM ledger.{table}")[0][0]


@pytest.fixture
def half_loaded(new_service):
    """A batch that waits for room in its tenant's backlog, since nothing runs."""
    service = new_service(without=["replicas"], tenants=SMALL_BACKLOG, workers={"lease": 1})
    client = sdk(service)
    batch = start(client, LINES)
    eventually(lambda: count(service, "queue") == 18)
    return service, client, batch


def test_another_worker_loads_the_rest_even_of_a_deleted_file(half_loaded):
    service, client, batch = half_loaded
    own = service.client.submit("There is room for this one")
    service.stop("batches")
    client.files.delete(batch.input_file_id)
    service.start("replicas")
    assert own.result(30).text
    eventually(lambda: count(service, "results") == 19)
    assert client.batches.retrieve(batch.id).status == "in_progress"

    service.start("batches")
    batch = ended(client, batch)
    assert (batch.status, counts(batch)) == ("completed", (60, 60, 0))
    assert answers(read(client, batch.output_file_id)) == expected(LINES)
    assert count(service, "requests") == 61


def half_load(new_service, model, **changes):
    service = new_service(["replicas"], tenants=SMALL_BACKLOG, workers={"lease": 1}, **changes)
    client = sdk(service)
    batch = start(client, [line(i, model=model, max_tokens=2) for i in range(60)])
    eventually(lambda: count(service, "queue") == 18)
    return service, client, batch


def demands(service):
    found = service.run(demand.read(service.database, service.settings))
    return {model: its.backlog for model, its in found.items()}


def test_a_batch_for_an_adapter_is_selected_by_its_name_and_scales_its_model(new_service):
    models = [simulated() | {"adapters": {"sql": "sql"}}]
    service, client, batch = half_load(new_service, "sql", models=models)
    assert demands(service) == {"chat": 60}
    for action in (service.client.erase, service.client.cancel):
        done = action(model="chat")
        assert (done.count, done.stopped_batches) == (0, [])
    assert client.batches.retrieve(batch.id).model == "sql"
    done = service.client.cancel(model="sql")
    assert (done.count, done.stopped_batches) == (60, [batch.id])


def test_a_batch_whose_alias_is_pointed_elsewhere_belongs_to_both_models(new_service):
    old, new, alias = simulated("old"), simulated("new"), {"aliases": ["latest"]}
    service, client, batch = half_load(new_service, "latest", models=[old | alias, new])
    service.stop("batches")
    changed = parse_settings({"models": [old, new | alias]})
    service.settings = service.settings.model_copy(update={"models": changed.models, "tenants": {}})
    service.start("batches")
    eventually(lambda: count(service, "queue") == 60)
    assert demands(service) == {"old": 18, "new": 42}
    done = service.client.erase(model="old")
    assert (done.count, done.stopped_batches) == (18, [])
    assert client.batches.retrieve(batch.id).model is None


def test_a_cancel_accounts_for_lines_that_were_not_admitted_yet(half_loaded):
    service, client, batch = half_loaded
    client.batches.cancel(batch.id)
    batch = ended(client, batch)
    assert (batch.status, counts(batch)) == ("cancelled", (60, 0, 60))
    assert [(f["custom_id"], f["error"]["code"]) for f in read(client, batch.error_file_id)] == [
        (str(i), "batch_cancelled") for i in range(60)
    ]
    assert {row[0] for row in service.sql("SELECT status FROM ledger.results")} == {"cancelled"}


def test_nothing_of_a_cancelled_batch_starts_while_no_worker_ends_its_lines(half_loaded):
    service, client, batch = half_loaded
    service.stop("batches")
    client.batches.cancel(batch.id)
    service.start("replicas")
    assert service.client.submit("After all of them").result(30).text
    assert count(service, "queue WHERE attempts = 0") == 18


def test_a_batch_cancelled_while_it_is_checked_admits_nothing(new_service):
    service = new_service(without=["batches"])
    client = sdk(service)
    batch = start(client, LINES)
    job = service.run(batch_work.take(service.database, "load", 600))
    assert client.batches.cancel(batch.id).status == "cancelling"
    assert not service.run(batch_work.begin(service.database, job, 60, "chat"))

    service.start("batches")
    batch = ended(client, batch)
    assert (batch.status, counts(batch), batch.error_file_id) == ("cancelled", (0, 0, 0), None)


def test_a_worker_that_lost_its_lease_while_it_wrote_lists_no_second_file(
    new_service, new_receiver, monkeypatch
):
    receiver, finish, frozen, thaw = new_receiver(), DraftFile.finish, [], asyncio.Event()
    service = new_service(without=["replicas"], workers={"lease": 1})
    client = sdk(service)
    batch = start(client, LINES, webhook=receiver.url)

    async def freeze_once(draft):
        await finish(draft)
        if not frozen:
            frozen.append(draft.id)
            await thaw.wait()

    monkeypatch.setattr(DraftFile, "finish", freeze_once)
    first = service.consumers["batches"]
    monkeypatch.setattr(first, "_keep_lease", lambda _: asyncio.Event().wait())
    service.start("replicas")
    eventually(lambda: frozen)
    assert client.batches.retrieve(batch.id).status == "finalizing"
    service.add("second", BatchWorker(service.settings, service.database))
    batch = ended(client, batch)

    service._loop.call_soon_threadsafe(thaw.set)
    eventually(lambda: not first._held["close"] and not count(service, "outbox"))
    assert client.batches.retrieve(batch.id) == batch
    assert [f.id for f in client.files.list(purpose="batch_output")] == [batch.output_file_id]
    assert answers(read(client, batch.output_file_id)) == expected(LINES)
    assert len(receiver.received) == 1


def test_retention_waits_for_a_batch_and_then_takes_all_of_it(new_service):
    models = [simulated(), simulated("later")]
    retention = {"results": 0.05, "ids": 0.05, "files": 3}
    service = new_service(models=models, default_model="chat", retention=retention)
    client, lines = sdk(service), [*LINES[:3], line("last", model="later")]
    service.client.pause(model="later")
    longer = {"anchor": "created_at", "seconds": 3600}
    batch = start(client, lines, output_expires_after=longer)
    batch = once(client, batch, lambda now: counts(now) == (4, 3, 0))
    later = service.client.submit("Ends after them, and is forgotten")
    eventually(lambda: service.http.get(f"/v1/requests/{later.id}").status_code == 404)

    service.client.resume(model="later")
    assert answers(read(client, ended(client, batch).output_file_id)) == expected(lines)
    tables = ("batches", "tallies", "requests", "files", "file_parts")
    eventually(lambda: not any(count(service, table) for table in tables))


def test_an_erased_line_is_left_out_and_holds_nothing_up(new_service):
    service = new_service(without=["replicas"])
    client = sdk(service)
    batch = start(client, LINES[:3])
    listed = {"batch": batch.id, "custom_id": "1"}
    [status] = eventually(lambda: service.http.get("/v1/requests", params=listed).json()["data"])
    service.http.delete(f"/v1/requests/{status['id']}").raise_for_status()
    service.start("replicas")
    batch = ended(client, batch)
    assert (batch.status, counts(batch), batch.error_file_id) == ("completed", (3, 2, 1), None)
    assert answers(read(client, batch.output_file_id)) == expected(LINES[:3:2])


def test_lines_with_one_prefix_start_together_and_the_tenants_webhook_hears(
    new_service, new_receiver
):
    receiver = new_receiver()
    service = new_service(tenants={"default": {"webhook": receiver.url}})
    client = sdk(service)
    batch = ended(client, start(client, LINES))
    rows = service.sql("SELECT custom_id::int % 3 FROM ledger.requests ORDER BY seq")
    assert [len({row[0] for row in rows[at : at + 20]}) for at in (0, 20, 40)] == [1, 1, 1]
    assert batch.id.encode() in eventually(lambda: receiver.received)[0].body


def test_a_huge_files_first_lines_run_while_the_rest_is_ranked(new_service, monkeypatch):
    lines = [line(i, f"Rules {i % 3}. " * 60 + f"Row {i}", max_tokens=1) for i in range(200)]
    rank, may_rank = spool.Spool.rank, threading.Event()

    def held_rank(self):
        if self.total == len(lines):
            may_rank.wait(60)
        rank(self)

    monkeypatch.setattr(spool, "RANKED_AT_ONCE", 100)
    monkeypatch.setattr(spool.Spool, "rank", held_rank)
    service = new_service()
    client = sdk(service)
    batch = once(client, start(client, lines), lambda now: counts(now) == (200, 2, 0))
    may_rank.set()
    assert answers(read(client, ended(client, batch).output_file_id)) == expected(lines)
    rows = service.sql("SELECT custom_id::int FROM ledger.requests ORDER BY seq")
    assert [row[0] for row in rows] == [
        0,
        1,
        *range(2, 200, 3),
        *range(3, 200, 3),
        *range(4, 200, 3),
    ]


def test_loads_that_wait_for_room_keep_to_it_and_hold_up_no_other_batch(new_service):
    models, tenants = [simulated(), simulated("held")], {"default": {"max_queued": 100}}
    service = new_service(models=models, default_model="chat", tenants=tenants)
    service.client.pause(model="held")
    client = sdk(service)
    waiting = [start(client, [line(i, model="held") for i in range(200)]) for _ in range(5)]
    for batch in waiting:
        once(client, batch, lambda now: now.status == "in_progress")
    assert counts(ended(client, start(client, LINES[:3]))) == (3, 3, 0)
    assert count(service, "queue") == 90 + 4


def test_a_cancel_ends_admitted_lines_while_the_file_can_not_be_read(half_loaded, monkeypatch):
    service, client, batch = half_loaded

    async def away(*_):
        raise StorageUnavailableError("It is away")

    service.stop("batches")
    with monkeypatch.context() as patch:
        patch.setattr(Parts, "read", away)
        client.batches.cancel(batch.id)
        service.start("batches")
        eventually(lambda: count(service, "results") == 18)
    assert counts(ended(client, batch)) == (60, 0, 60)


def test_a_batch_whose_input_is_lost_halfway_fails_and_keeps_what_it_has(half_loaded):
    service, client, batch = half_loaded
    service.stop("batches")
    service.sql("DELETE FROM ledger.file_parts")
    service.start("batches")
    service.start("replicas")
    batch = ended(client, batch)
    assert (batch.status, counts(batch)) == ("failed", (60, 18, 0))
    assert batch.errors.data[0].code == "file_not_found"
    assert len(read(client, batch.output_file_id)) == 18


def test_a_batch_that_is_never_checked_expires(new_service):
    service = new_service(without=["batches"])
    client = sdk(service)
    batch = start(client, LINES)
    job = service.run(batch_work.take(service.database, "load", 600))
    service.sql("UPDATE ledger.batches SET expires_at = now() - interval '11 minutes'")
    service.start("batches")
    assert ended(client, batch).status == "expired"
    assert not service.run(batch_work.begin(service.database, job, 60, "chat"))
