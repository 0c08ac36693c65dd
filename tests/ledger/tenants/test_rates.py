"""The token buckets that all processes share."""

from queue_service.ledger.tenants import rates
from queue_service.ledger.tenants.rates import RateLimiter
from queue_service.protocol.rates import Rate

DAY = 86_400


async def let_pass(database, seconds):
    statement = "UPDATE ledger.rate_buckets SET counted_at = counted_at - $1 * interval '1 second'"
    await database.fetch(statement, seconds)


async def test_a_lowered_rate_is_not_in_debt_for_what_the_old_one_allowed(database):
    lowered = Rate(10, DAY)
    assert await RateLimiter(database).take("a", Rate(10_000, DAY), 10_000) == 10_000
    assert await RateLimiter(database).take("a", lowered, 10) == 0
    await let_pass(database, DAY / 2)
    assert await RateLimiter(database).take("a", lowered, 10) == 5


async def test_a_rate_holds_bulk_work_back_only_while_its_share_is_in_use(database):
    limiter = RateLimiter(database)
    for tenant, rate in {"slow": Rate(1, DAY), "fast": Rate(100, DAY)}.items():
        while room := limiter.room_for_bulk(tenant, rate):
            await limiter.spend(tenant, rate, room)
    for seconds, tenants in [(0, {"slow", "fast"}), (DAY * 0.8, {"slow"}), (DAY * 0.3, set())]:
        await let_pass(database, seconds)
        assert await rates.holding_back(database) == tenants
