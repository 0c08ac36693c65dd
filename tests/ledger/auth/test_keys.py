import asyncio

import pytest

from queue_service.ledger.auth import keys


async def test_the_ledger_holds_no_key(database):
    secret, key = await keys.create(database, "support", name="ci")
    [row] = await database.fetch("SELECT k::text AS all FROM ledger.api_keys k")
    assert keys.is_key(secret)
    assert secret[3:-4] not in row["all"]
    assert secret[3:-4].encode().hex() not in row["all"]
    assert key.hint == f"qs_...{secret[-4:]}"


async def test_live_keys_are_sent_again_only_after_a_change(database):
    none = await keys.live(database)
    first, _ = await keys.create(database, "a", admin=True)
    one = await keys.live(database, none)
    assert (none.callers, one.callers) == ({}, {keys.hashed(first): keys.Caller("a", True)})
    assert await keys.live(database, one) is one

    second, key = await keys.create(database, "b")
    await keys.revoke(database, first)
    other = await keys.live(database, one)
    assert other.callers == {keys.hashed(second): keys.Caller("b", False)}
    await keys.revoke(database, key.id)
    assert (await keys.live(database, other)).callers == {}


async def test_to_revoke_again_changes_nothing(database):
    secret, key = await keys.create(database, "a")
    revoked = await keys.revoke(database, key.id)
    assert revoked.revoked_at
    assert await keys.revoke(database, secret) == revoked
    for unknown in ("", "\0", "\udcff", key.hint, "key_" + "0" * 16, "qs_" + "a" * 43):
        assert await keys.revoke(database, unknown) is None


async def test_the_table_is_bounded_also_under_a_race(database, monkeypatch):
    monkeypatch.setattr(keys, "MAX_LIVE_KEYS", 3)
    monkeypatch.setattr(keys, "MAX_REVOKED_KEYS", 2)
    tries = (keys.create(database, "a") for _ in range(8))
    made = [
        t[1].id for t in await asyncio.gather(*tries, return_exceptions=True) if type(t) is tuple
    ]
    assert len(made) == 3
    with pytest.raises(keys.TooManyKeysError):
        await keys.create(database, "b")

    for key_id in made:
        await keys.revoke(database, key_id)
    _, new = await keys.create(database, "b")
    assert {key.id for key in await keys.listed(database)} == {*made[1:], new.id}
    assert await keys.listed(database, "b") == [new]
