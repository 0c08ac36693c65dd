import random
from collections import Counter

import pytest

from queue_service.scheduling.fair import FairScheduler
from queue_service.scheduling.flow import Flow


def flow(number, tenant, weight=1, priority=0):
    return Flow(id=number, tenant=tenant, priority=priority, weight=weight, head=0, oldest=number)


class Engine:
    """Slots that each make ten tokens a step, for flows that never run out."""

    def __init__(self, lengths, slots=16):
        self.scheduler, self.lengths, self.slots = FairScheduler(), lengths, slots
        self.running, self.token = {}, 0

    def fill(self):
        plan = self.scheduler.plan(self.slots - len(self.running))
        for number in plan.elements():
            self.token += 1
            self.scheduler.open(self.token, number, 0)
            self.running[self.token] = [number, 0, self.lengths[number]()]
        return plan

    def run(self, steps):
        made = Counter()
        for _ in range(steps):
            self.fill()
            for token, request in list(self.running.items()):
                number, done, length = request
                gain = min(10, length - done)
                made[number] += gain
                request[1] += gain
                self.scheduler.add(token, gain)
                if request[1] == length:
                    self.scheduler.close(token, length)
                    del self.running[token]
        return made


def shares_of(made):
    return {number: tokens / made.total() for number, tokens in made.items()}


@pytest.mark.parametrize("seed", range(3))
def test_tokens_follow_the_weights_whatever_the_lengths(seed):
    lengths = random.Random(seed)
    ranges = lengths.sample([(10, 30), (50, 300), (200, 2000)], 3)
    engine = Engine({n: lambda r=r: lengths.randint(*r) for n, r in enumerate(ranges)})
    engine.scheduler.offer(flow(n, f"t{n}", weight=2**n) for n in range(3))
    assert shares_of(engine.run(5000)) == pytest.approx({0: 1 / 7, 1: 2 / 7, 2: 4 / 7}, rel=0.03)


def test_a_tenant_gets_no_more_for_having_more_flows():
    engine = Engine({0: lambda: 100, 1: lambda: 20, 2: lambda: 100, 3: lambda: 400})
    engine.scheduler.offer([flow(0, "a"), flow(1, "b"), flow(2, "b"), flow(3, "b")])
    expected = {0: 1 / 2, 1: 1 / 6, 2: 1 / 6, 3: 1 / 6}
    assert shares_of(engine.run(3000)) == pytest.approx(expected, rel=0.05)


def test_endless_answers_are_paid_for_as_they_grow_and_so_leave_slots():
    engine = Engine({0: lambda: 10**9, 1: lambda: 100})
    engine.scheduler.offer([flow(0, "endless"), flow(1, "brief")])
    assert shares_of(engine.run(2000))[1] > 1 / 3


def test_a_higher_priority_takes_every_turn_until_it_is_empty():
    scheduler = FairScheduler()
    scheduler.offer([flow(0, "a", weight=1000), flow(1, "b", priority=1)])
    assert scheduler.plan(9) == {1: 9}
    scheduler.withdraw(1)
    assert scheduler.plan(9) == {0: 9}
    scheduler.withdraw(0)
    assert not scheduler.plan(9)


@pytest.mark.parametrize("tenant", ["another", "bulk"])
def test_a_newcomer_goes_next_and_then_gets_half(tenant):
    engine = Engine({0: lambda: 100, 1: lambda: 100})
    engine.scheduler.offer([flow(0, "bulk")])
    engine.run(1003)
    engine.scheduler.offer([flow(1, tenant)])
    assert engine.scheduler.plan(1) == {1: 1}
    assert shares_of(engine.run(300))[1] == pytest.approx(0.5, abs=0.05)


def test_using_an_idle_engine_leaves_no_debt():
    engine = Engine({0: lambda: 5000, 1: lambda: 100})
    engine.scheduler.offer([flow(0, "night owl")])
    engine.fill()
    engine.scheduler.withdraw(0)
    engine.run(500)
    engine.lengths[0] = lambda: 100
    engine.scheduler.offer([flow(1, "early bird")])
    engine.scheduler.offer([flow(0, "night owl")])
    assert shares_of(engine.run(500))[0] == pytest.approx(0.5, abs=0.05)


def test_refunds_of_a_high_estimate_are_no_credit_against_a_newcomer():
    engine = Engine({0: lambda: 20_000, 1: lambda: 100})
    engine.scheduler.offer([flow(0, "shrinking")])
    engine.run(2000)
    engine.lengths[0] = lambda: 100
    engine.fill()
    engine.scheduler.offer([flow(1, "newcomer")])
    assert shares_of(engine.run(300))[1] > 0.45


def test_work_that_is_cut_short_pays_for_its_prompt_and_all_its_choices():
    scheduler = FairScheduler()
    scheduler.offer([flow(0, "a")])
    for token in (1, 2, 3):
        scheduler.open(token, 0, 25_000)
    scheduler.add(2, 8 * 7, prompt=20_000)
    for token in (2, 3):
        scheduler.waive_prompt(token)
    assert [scheduler.close(token) for token in (1, 2, 3)] == [25_000, 20_056, 16]


def test_a_tenant_that_cancels_every_long_prefill_gets_only_its_share():
    scheduler, tokens = FairScheduler(), Counter()
    scheduler.offer([flow(0, "cancels"), flow(1, "finishes")])
    for token in range(2000):
        [number] = scheduler.plan(1)
        scheduler.open(token, number, 100 if number else 20_000)
        scheduler.close(token, 200 if number else None)
        tokens[number] += 200 if number else 20_000
    assert shares_of(tokens)[1] == pytest.approx(0.5, abs=0.03)


def test_leaving_for_a_moment_clears_no_debt():
    scheduler = FairScheduler()
    scheduler.offer([flow(0, "a"), flow(1, "b")])
    scheduler.open(1, 0, 0)
    scheduler.withdraw(0)
    scheduler.close(1, 100_000)
    scheduler.drop_idle()
    scheduler.offer([flow(0, "a")])
    assert scheduler.plan(50) == {1: 50}


def test_requests_that_fail_at_once_do_not_have_every_turn():
    scheduler, turns = FairScheduler(), Counter()
    scheduler.offer([flow(0, "faulty"), flow(1, "sound")])
    for token in range(1000):
        [number] = scheduler.plan(1)
        scheduler.open(token, number, 0)
        scheduler.close(token, 160 if number else None)
        turns[number] += 1
    assert turns[1] > 50


def test_accounts_go_when_their_work_has():
    scheduler = FairScheduler()
    scheduler.offer(flow(n, f"t{n % 10}") for n in range(100))
    for n in range(100):
        scheduler.open(n, n, 0)
        scheduler.withdraw(n)
    scheduler.drop_idle()
    assert len(scheduler._flows) == 100
    for n in range(100):
        scheduler.close(n, 50)
    scheduler.drop_idle()
    assert not (scheduler._flows or scheduler._tenants or scheduler._levels[0].members)
