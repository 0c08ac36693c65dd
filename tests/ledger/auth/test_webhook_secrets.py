import asyncio

from queue_service.ledger.auth.webhook_secrets import MAX_SECRETS, rotate, webhook_secrets
from queue_service.settings import Settings


async def signing(database, tenant="a"):
    return (await webhook_secrets(database, Settings(), [tenant]))[tenant]


async def let_pass(database, seconds):
    statement = "UPDATE ledger.webhook_secrets SET expires_at = expires_at - $1 * interval '1 s'"
    await database.fetch(statement, float(seconds))


async def test_each_old_secret_signs_until_its_own_grace_ends(database):
    [first] = await signing(database)
    second, _ = await rotate(database, "a", 100)
    third, *old = await rotate(database, "a", 1000)
    assert old == [second, first]
    await let_pass(database, 101)
    assert await signing(database) == [third, second]
    await let_pass(database, 900)
    assert await signing(database) == [third]


async def test_no_grace_ends_every_old_secret_of_that_tenant_alone(database):
    await signing(database, "b")
    others = await rotate(database, "b", 100)
    old = [(await rotate(database, "a", 100))[0] for _ in range(3)]
    [new] = await rotate(database, "a", 0)
    assert new not in old
    assert await webhook_secrets(database, Settings(), ["a", "b"]) == {"a": [new], "b": others}
    assert len(await database.fetch("SELECT FROM ledger.webhook_secrets")) == 3


async def test_past_the_limit_the_oldest_goes_whatever_the_graces(database):
    made = [(await rotate(database, "a", grace))[0] for grace in range(1200, 0, -100)]
    assert await signing(database) == made[::-1][:MAX_SECRETS]


async def test_racing_callers_are_all_told_a_secret_that_signs(database):
    calls = [rotate(database, "a", 100) if i % 2 else signing(database) for i in range(8)]
    told = {secret for secrets in await asyncio.gather(*calls) for secret in secrets}
    assert told == set(await signing(database))
