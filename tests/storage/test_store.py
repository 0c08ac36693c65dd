"""The store, on Postgres and on an object store."""

import asyncio
import random
from contextlib import AsyncExitStack

import pytest

from queue_service.ledger.db.database import LedgerUnavailableError, open_database
from queue_service.ledger.files import files
from queue_service.ledger.files.files import DraftLimits, FileGoneError, StorageQuotaError
from queue_service.protocol.envelope import RefusedError
from queue_service.settings import SettingsError, parse_settings
from queue_service.storage import drafts, objects, outages, transfers
from queue_service.storage.outages import OtherStoreError, StorageUnavailableError
from queue_service.storage.store import FileStore
from tests.support.relay import Relay
from tests.support.service import closed_port

PART = 1000
DATA = random.Random(1).randbytes(40 * PART + 7)
ROOMY = 1 << 30
SECRET = "a-secret-key"


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(drafts, "PART_BYTES", PART)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "the files"


@pytest.fixture(params=["postgres", "folder"])
def store(request, database, folder):
    return new_store(database, url=folder.as_uri() if request.param == "folder" else None)


@pytest.fixture
def dead_s3():
    with closed_port() as port:
        keys = {"access_key_id": "the-key-id", "secret_access_key": SECRET}
        yield {"url": "s3://bucket/qs", "options": keys | {"endpoint": f"http://127.0.0.1:{port}"}}


def new_store(database, **settings):
    return FileStore(parse_settings({"files": settings}), database)


async def written(store, data=DATA, tenant="a", is_limited=True):
    limit = 5 * PART if tenant == "small" else ROOMY
    draft = await store.draft(tenant, limit=limit if is_limited else None)
    await draft.write(data)
    await draft.finish()
    return draft


async def listed(store, database, data=DATA, tenant="a"):
    draft = await written(store, data, tenant)
    await files.publish(database, draft.id, purpose="batch", filename="x", seconds=3600)
    return draft.id


async def read(store, file_id, start=0):
    return b"".join([part async for part in store.read(file_id, start)])


async def pass_time(database, seconds):
    statement = "UPDATE ledger.files SET expires_at = expires_at - make_interval(secs => $1)"
    await database.fetch(statement, seconds)


async def assert_nothing_is_left(database, folder):
    assert not await database.fetch("SELECT FROM ledger.files")
    assert not await database.fetch("SELECT FROM ledger.file_totals WHERE size <> 0")
    assert not list(folder.glob("*"))


async def test_what_is_written_in_any_pieces_reads_back_from_any_offset(store):
    for size in (0, 1, PART, 3 * PART + 1):
        draft, chance = await store.draft("a", limit=ROOMY), random.Random(size)
        while draft.size < size:
            await draft.write(DATA[draft.size : min(size, draft.size + chance.randrange(2 * PART))])
        await draft.finish()
        for start in (0, 1, PART - 1, PART, size):
            assert await read(store, draft.id, start) == DATA[start:size]


async def test_the_sweep_takes_the_deleted_the_expired_and_the_abandoned(store, database, folder):
    deleted, expiring = await listed(store, database), await listed(store, database)
    abandoned = await written(store)
    assert await files.delete(database, "a", deleted)
    assert await files.stored_bytes(database, "a") == 2 * len(DATA)
    await store.sweep()
    with pytest.raises(FileGoneError):
        await read(store, deleted)
    assert await read(store, expiring) == await read(store, abandoned.id) == DATA
    await pass_time(database, 3600)
    assert await files.find(database, "a", expiring) is None
    await asyncio.gather(store.sweep(), store.sweep())
    await assert_nothing_is_left(database, folder)
    with pytest.raises(FileGoneError):
        await files.publish(database, abandoned.id, purpose="batch", filename="x", seconds=60)
    with pytest.raises(FileGoneError):
        await abandoned.write(DATA)


async def test_a_read_that_the_sweep_overtakes_fails(store, database):
    parts = store.read(file_id := await listed(store, database))
    await anext(parts)
    await files.delete(database, "a", file_id)
    await store.sweep()
    with pytest.raises(FileGoneError):
        await anext(parts)


async def test_a_slow_draft_and_a_silent_output_are_not_swept(database, monkeypatch):
    monkeypatch.setattr(drafts, "_RENEW_SECONDS", 0)
    store = new_store(database)
    slow, output = await store.draft("a", limit=ROOMY), await written(store, is_limited=False)
    for _ in range(3):
        await pass_time(database, 500)
        await store.sweep()
        await slow.write(b"x")
    await slow.finish()
    assert await read(store, slow.id) == b"xxx"
    await pass_time(database, 12 * 3600)
    await store.sweep()
    assert await read(store, output.id) == DATA


@pytest.mark.parametrize("column", ["input_file_id", "only_file_id"])
async def test_a_deleted_file_stays_until_its_batch_has_loaded_it(database, folder, column):
    store = new_store(database)
    file_id = await listed(store, database)
    await database.fetch(
        """INSERT INTO ledger.batches (id, tenant, fingerprint, endpoint, input_file_id,
            completion_window, run_order, created_at, expires_at, status)
        VALUES ('b', 'a', '', 'any', '', '24h', 'file', now(), now(), 'validating')"""
    )
    await database.fetch(f"UPDATE ledger.batches SET {column} = $1", file_id)
    await files.delete(database, "a", file_id)
    await store.sweep()
    assert await files.find(database, "a", file_id) is None
    assert await read(store, file_id) == DATA
    await database.fetch("UPDATE ledger.batches SET is_loaded = true")
    await pass_time(database, 10)
    await store.sweep()
    await assert_nothing_is_left(database, folder)


async def test_uploads_at_once_share_the_limit_and_outputs_pass_it(store, database):
    tries = [written(store, DATA[:PART], "small") for _ in range(12)]
    outcomes = await asyncio.gather(*tries, return_exceptions=True)
    assert sum(isinstance(outcome, StorageQuotaError) for outcome in outcomes) == 7
    await written(store, tenant="small", is_limited=False)
    assert await files.stored_bytes(database, "small") == 5 * PART + len(DATA)


async def test_a_part_whose_reply_was_lost_is_stored_and_counted_once(database):
    file_id = await files.begin(database, "a", None, 60)
    for limit in (3, 3, None):
        await files.append(database, file_id, 0, 3, b"abc", DraftLimits(limit, seconds=60))
    assert await read(new_store(database), file_id) == b"abc"
    assert await files.stored_bytes(database, "a") == 3


async def test_an_outage_in_mid_transfer_is_retried_unless_it_lasts(ledger_url, monkeypatch):
    with Relay(ledger_url) as relay:
        settings = parse_settings({"postgres": {"url": relay.url}})
        monkeypatch.setattr(outages, "backoff", lambda *_, **__: relay.restore() or 0)
        async with open_database(settings.postgres) as database:
            store = FileStore(settings, database)
            draft = await written(store, DATA[:PART])
            relay.cut()
            await draft.write(DATA[PART:])
            await draft.finish()
            first = await anext(parts := store.read(draft.id))
            relay.cut()
            assert first + b"".join([part async for part in parts]) == DATA
            monkeypatch.setattr(outages, "RETRY_SECONDS", 0)
            relay.cut()
            with pytest.raises(LedgerUnavailableError):
                await draft.write(DATA)
            relay.restore()
            with pytest.raises(FileGoneError, match="lost a part"):
                await draft.finish()


async def test_a_writer_that_the_sweep_overtakes_leaves_no_object(database, folder, monkeypatch):
    folder.mkdir()
    store, put = new_store(database, url=folder.as_uri()), objects.Folder.put

    async def after_a_long_freeze(*arguments):
        await pass_time(database, 3600)
        await store.sweep()
        await put(*arguments)

    monkeypatch.setattr(objects.Folder, "put", after_a_long_freeze)
    with pytest.raises(FileGoneError):
        await written(store)
    await assert_nothing_is_left(database, folder)


@pytest.mark.parametrize("damage", [lambda p: p.unlink(), lambda p: p.write_bytes(b"short")])
async def test_a_lost_or_cut_object_is_an_error(database, folder, damage):
    store = new_store(database, url=folder.as_uri())
    draft = await written(store)
    damage(max((folder / draft.id).iterdir()))
    with pytest.raises(FileGoneError):
        await read(store, draft.id)


async def test_files_stay_readable_when_the_url_changes(database, folder, tmp_path):
    urls = (None, folder.as_uri(), (tmp_path / "other").as_uri())
    stores = [new_store(database, url=url) for url in urls]
    for file_id in [await listed(store, database, DATA[:PART]) for store in stores]:
        assert [await read(store, file_id) for store in stores] == [DATA[:PART]] * 3


async def test_a_store_that_is_down_holds_up_only_its_own_files(database, dead_s3):
    store, plain = new_store(database, **dead_s3), new_store(database)
    draft = await store.draft("a", limit=ROOMY)
    with pytest.raises(StorageUnavailableError, match="s3://bucket/qs") as caught:
        await draft.write(DATA)
    assert not any(value in str(caught.value) for value in dead_s3["options"].values())
    with pytest.raises(OtherStoreError, match=r"files\.url"):
        await read(plain, draft.id)
    await listed(plain, database)
    for sweeper in (store, plain):
        await pass_time(database, 7200)
        await sweeper.sweep()
        assert [row["id"] for row in await database.fetch("TABLE ledger.files")] == [draft.id]


@pytest.mark.parametrize(
    ("url", "options", "cause"),
    [
        ("/var/files", {}, "must be s3://"),
        ("file://relative/folder", {}, "must be s3://"),
        ("memory:///", {}, "must be s3://"),
        (f"s3://id:{SECRET}@bucket", {}, "go in files.options"),
        (f"az://container?sig={SECRET}", {}, "go in files.options"),
        (None, {}, "options need a url"),
        ("s3://bucket", {"regoin": "x"}, "'regoin' is not valid"),
        ("s3://bucket", {"endpoint": "127.0.0.1:9"}, "an endpoint must be a URL"),
        ("s3://bucket", {"skip_signature": SECRET}, "as boolean"),
    ],
)
def test_bad_settings_are_refused_at_load_and_show_no_secret(dead_s3, url, options, cause):
    with pytest.raises(SettingsError, match=cause) as caught:
        parse_settings({"files": {"url": url, "options": dead_s3["options"] | options}})
    assert SECRET not in str(caught.value) + repr(parse_settings({"files": dead_s3}))


async def test_transfers_wait_for_a_slot_and_busy_tenants_leave_some(monkeypatch):
    monkeypatch.setattr(transfers, "WAIT_SECONDS", 0.05)
    bound = transfers.Transfers()

    async def take(tenant):
        async with bound.place(tenant):
            return True

    async with AsyncExitStack() as held:
        for tenant in "abc" * transfers.MAX_TENANT_TRANSFERS:
            await held.enter_async_context(bound.place(tenant))
        with pytest.raises(RefusedError, match="16 at once"):
            await take("a")
        assert await take("d")
        waiting = asyncio.create_task(take("a"))
        await asyncio.sleep(0)
        assert not waiting.done()
    assert await waiting
