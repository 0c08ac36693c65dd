"""Bulk actions on a batch that has most of its lines still in its file."""

import json
import threading
from asyncio import to_thread

import pytest

from queue_service import NotFoundError
from queue_service.api.bulk.actions import BulkAction
from queue_service.ledger.batches import batch_work
from queue_service.settings import parse_settings
from tests.support.batching import counts, ended, line, read, start
from tests.support.bulk import Tenant
from tests.support.service import Service, eventually, simulated
from tests.support.sync_calls import sdk

NAMES = [f"t{n}" for n in range(20)]
LINES = [line(i, max_tokens=1) | {"metadata": {"user": i % 4}} for i in range(40)]


@pytest.fixture(scope="module")
def service(new_document):
    document = new_document(
        auth="keys",
        models=[simulated(), simulated("other")],
        default_model="chat",
        tenants={name: {"max_queued": 5} for name in NAMES},
    )
    shared = Service(parse_settings(document))
    yield shared
    shared.close()


@pytest.fixture
def tenant(service):
    """A paused tenant, whose backlog takes four lines."""
    made = Tenant(service, NAMES.pop())
    made.client.pause(all=True)
    with sdk(service).with_options(api_key=made.key) as made.openai:
        yield made


def half_admitted(tenant, lines=LINES):
    batch = start(tenant.openai, lines)
    eventually(lambda: len(tenant.listed(batch=batch.id)) == 4)
    return batch


def finish(tenant, batch):
    tenant.client.resume(all=True)
    return ended(tenant.openai, batch)


@pytest.mark.parametrize("flags", ["--batch {}", "--all", "--model chat"])
def test_a_cancel_of_all_its_lines_stops_the_batch(tenant, flags):
    batch = half_admitted(tenant)
    cancel = ["cancel", *flags.format(batch.id).split()]
    assert tenant.command(*cancel, "--dry-run").endswith("\n40 would be cancelled\n")
    assert tenant.client.get_batch(batch.id)["status"] == "in_progress"
    assert tenant.command(*cancel) == f"{batch.id} stopped\n40 cancelled\n"
    batch = finish(tenant, batch)
    assert (batch.status, counts(batch)) == ("cancelled", (40, 0, 40))
    codes = [each["error"]["code"] for each in read(tenant.openai, batch.error_file_id)]
    assert codes == ["batch_cancelled"] * 40


def test_a_retry_says_how_to_run_the_lines_that_a_cancel_left_in_the_file(tenant):
    batch = half_admitted(tenant, [line(i) for i in range(1010)])
    assert tenant.client.cancel(batch=batch.id).count == 1010
    ended(tenant.openai, batch)
    retried = tenant.client.retry(batch=batch.id, dry_run=True)
    [skipped] = retried.skipped
    assert retried.count + skipped.count == 1010
    assert f"POST /v1/batches/{batch.id}/retry" in skipped.message


def test_a_batch_is_stopped_before_its_file_is_checked(service, tenant):
    service.stop("batches")
    batch = start(tenant.openai, LINES)
    printed = tenant.command("cancel", "--batch", batch.id)
    service.start("batches")
    assert printed == f"{batch.id} stopped\n"
    assert (finish(tenant, batch).status, tenant.listed()) == ("cancelled", [])


def test_an_erase_of_a_batch_leaves_no_line_and_no_file(tenant):
    batch = half_admitted(tenant)
    assert tenant.client.erase(batch=batch.id).count == 40
    batch = finish(tenant, batch)
    assert (batch.status, counts(batch)) == ("cancelled", (40, 0, 40))
    assert (tenant.listed(), batch.output_file_id, batch.error_file_id) == ([], None, None)


def test_an_erase_of_unfinished_lines_misses_none_however_slow_its_search(tenant, monkeypatch):
    batch, sweep = half_admitted(tenant), BulkAction._sweep

    async def after_the_batch_worker(bulk, *arguments):
        def has_settled():
            now = tenant.client.get_batch(batch.id)
            return now["status"] in ("in_progress", "cancelled")

        await to_thread(eventually, has_settled)
        return await sweep(bulk, *arguments)

    monkeypatch.setattr(BulkAction, "_sweep", after_the_batch_worker)
    assert tenant.client.erase(batch=batch.id, status=["queued", "running"]).count == 40
    assert (counts(finish(tenant, batch)), tenant.listed()) == ((40, 0, 40), [])


def test_an_erase_while_the_files_are_written_leaves_none(service, tenant, monkeypatch):
    written, is_erased, end = {}, threading.Event(), batch_work.end

    async def after_the_erase(database, job, files, seconds):
        written.update(files)
        await to_thread(is_erased.wait, 30)
        await end(database, job, files, seconds)

    monkeypatch.setattr(batch_work, "end", after_the_erase)
    tenant.client.resume(all=True)
    batch = start(tenant.openai, LINES[:2])
    eventually(lambda: written)
    assert tenant.client.erase(batch=batch.id).count == 2
    is_erased.set()
    assert ended(tenant.openai, batch).output_file_id is None
    assert [file.id for file in tenant.openai.files.list()] == [batch.input_file_id]
    parts = "SELECT FROM ledger.file_parts WHERE file_id = $1"
    eventually(lambda: not service.sql(parts, written["output"]))


def test_a_selector_reaches_just_its_own_lines_among_those_not_admitted(service, tenant):
    lines = [*LINES[:39], line(39, model="other", max_tokens=1)]
    batch = half_admitted(tenant, lines)
    assert tenant.client.erase(metadata={"user": 1}).stopped_batches == []
    tenant.client.cancel(custom_id="30")
    tenant.client.cancel(custom_id="33")  # It is erased all the same.
    tenant.client.cancel(custom_id="34", metadata={"user": 0})  # No line has both.
    tenant.client.cancel(model="other")
    tenant.client.cancel(status="running")
    tenant.client.cancel(created_before="2020-01-01T00:00:00Z")
    batch = finish(tenant, batch)
    assert (batch.status, counts(batch)) == ("completed", (40, 28, 12))
    assert {s.custom_id: s.status for s in tenant.client.list()} == {
        str(i): "cancelled" if i in (30, 39) else "succeeded" for i in range(40) if i % 4 != 1
    }
    assert not service.sql("SELECT FROM ledger.line_filters WHERE batch_id = $1", batch.id)


def test_the_batch_commands_and_another_tenants_admin(service, tenant):
    faulty = ended(tenant.openai, start(tenant.openai, b"{oops\n"))
    batch = half_admitted(tenant)
    admin = service.client
    for action in (admin.cancel, admin.erase, admin.retry, admin.pause):
        with pytest.raises(NotFoundError, match="in the tenant 'default'"):
            action(batch=batch.id)

    listed = [row.split()[:2] for row in tenant.command("batches", "list").splitlines()[1:]]
    assert listed == [[batch.id, "in_progress"], [faulty.id, "failed"]]
    assert "\nline 1: " in tenant.command("batches", "get", faulty.id)
    shown = tenant.command("batches", "get", batch.id)
    assert shown == f"{batch.id} in_progress (0 completed and 0 failed of 40)\n"
    assert json.loads(tenant.command("batches", "cancel", batch.id, "--json"))["cancelling_at"]
    assert ended(tenant.openai, batch).status == "cancelled"
