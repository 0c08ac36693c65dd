"""The concurrency limit on modelled servers, with a controlled clock."""

import pytest

from queue_service.consumers.replica.concurrency import (
    FIRST_LIMIT,
    LONGEST_PAUSE_SECONDS,
    ConcurrencyLimit,
)
from queue_service.engines.protocol import Load
from tests.support.engine_model import CAP, Caller, Fixed, Server

CACHE_BOUND = {"slots": 256, "cache": 20_000, "prompts": (200, 600), "prefill": 0.0001}


def best_fixed(levels, seconds, **server):
    callers = [Caller(Fixed(concurrency)) for concurrency in levels]
    for caller in callers:
        Server(**server).run(seconds, caller)
    return max(caller.tokens for caller in callers)


@pytest.mark.parametrize("slots", [8, 256, 1024])
@pytest.mark.parametrize("sign", ["metrics", "refusals", "neither"])
@pytest.mark.long
def test_from_a_cold_start_it_reaches_the_best_fixed_limit(slots, sign):
    limit = {"limit": slots} if sign == "refusals" else {}
    caller = Caller()
    waiting = Server(slots, metrics=sign == "metrics", **limit).run(40, caller)
    assert caller.tokens >= 0.95 * best_fixed([slots, 2 * slots], 40, slots=slots)
    assert waiting <= (slots / 6 + 2 if sign == "metrics" else slots / 2 + 16)
    if sign != "neither":
        assert caller.polls < 4 * 40


@pytest.mark.parametrize("slots", [None, 256])
def test_very_short_requests_get_a_margin_that_covers_the_refill(slots):
    caller = Caller(ConcurrencyLimit(CAP, slots))
    Server(256, answers=(1, 4)).run(20, caller)
    assert caller.tokens >= 0.95 * best_fixed([1024], 20, slots=256, answers=(1, 4))


def test_gauges_that_lag_do_not_make_it_overshoot():
    caller = Caller()
    Server(64, lag=80).run(30, caller)
    assert 64 < caller.highest <= 1.5 * 64


@pytest.mark.parametrize("slots", [None, 256])
def test_it_comes_down_to_what_the_cache_holds_and_goes_up_when_prompts_get_short(slots):
    server, caller = Server(**CACHE_BOUND), Caller(ConcurrencyLimit(CAP, slots))
    server.run(90, caller)
    assert caller.tokens >= 0.95 * best_fixed([36, 44, 52, 288], 90, **CACHE_BOUND)
    assert server.run(20, caller) < 3
    assert caller.concurrency.value < 52
    server.prompts = (5, 10)
    server.answers = (20, 60)
    server.run(15, caller)
    assert 256 <= caller.concurrency.value <= 330


def test_it_preempts_far_less_than_a_limit_set_by_the_slots():
    tuned, by_slots = Server(**CACHE_BOUND), Server(**CACHE_BOUND)
    tuned.run(120, Caller())
    by_slots.run(120, Caller(Fixed(288)))
    assert tuned.preemptions < by_slots.preemptions / 2


@pytest.mark.parametrize("demand", [0, 5])
def test_little_or_no_demand_moves_it_neither_way(demand):
    server, caller = Server(256), Caller(demand=demand)
    server.run(30, caller)
    assert (caller.concurrency.value, caller.polls <= 30) == (FIRST_LIMIT, True)
    caller.demand = CAP
    server.run(10, caller)
    caller.demand = demand
    server.run(5, caller)
    found = caller.concurrency.value
    server.run(60, caller)
    assert 256 < caller.concurrency.value == found < 400


@pytest.mark.parametrize(("cap", "slots", "most"), [(5, None, 5), (40, 64, 40), (CAP, 256, 512)])
def test_the_cap_and_known_slots_limit_it(cap, slots, most):
    caller = Caller(ConcurrencyLimit(cap, slots))
    Server(1024).run(10, caller)
    assert caller.highest == most


@pytest.mark.parametrize(("retry_after", "most"), [(None, 150), (10, 15)])
def test_at_a_servers_limit_refusals_are_few_and_nothing_pauses(retry_after, most):
    server, caller = Server(256, metrics=False, limit=256, retry_after=retry_after), Caller()
    server.run(5, caller)
    server.run(60, caller)
    assert 0 < caller.refusals <= most
    assert caller.concurrency.paused_until < 0
    server.slots = server.limit = 512
    server.run(15, caller)
    assert caller.concurrency.value >= 500


def test_a_server_that_takes_nothing_gets_pauses_that_grow_and_end_with_the_outage():
    server, caller = Server(256, metrics=False, limit=0), Caller()
    server.run(60, caller)
    assert caller.refusals <= 13 * FIRST_LIMIT
    server.limit = 256
    server.run(12, caller)
    assert caller.concurrency.value >= 250


@pytest.mark.parametrize(("asked", "kept"), [(5, 5), (300, LONGEST_PAUSE_SECONDS)])
def test_retry_after_is_honoured_up_to_a_limit(asked, kept):
    concurrency = ConcurrencyLimit(CAP, None)
    concurrency.on_refused(0, asked, now=100)
    assert concurrency.room(0, 100 + kept - 0.01) == 0 < concurrency.room(0, 100 + kept)


@pytest.mark.parametrize("slots", [8, 256])
@pytest.mark.parametrize("sign", ["metrics", "refusals"])
def test_a_second_replica_on_a_full_server_comes_to_an_even_share(slots, sign):
    server = Server(slots) if sign == "metrics" else Server(slots, metrics=False, limit=slots)
    first, second = Caller(), Caller()
    server.run(10, first)
    server.run(60, first, second)
    assert server.run(60, first, second) <= slots / 6 + 4
    assert 0.35 < second.tokens / (first.tokens + second.tokens) < 0.65


def test_two_replicas_on_a_silent_server_neither_starve_nor_run_to_the_cap():
    server, first, second = Server(64, metrics=False), Caller(), Caller()
    server.run(10, first)
    server.run(300, first, second)
    assert server.run(60, first, second) < 2 * 256
    assert min(first.concurrency.value, second.concurrency.value) >= FIRST_LIMIT


def test_behind_another_clients_long_queue_it_keeps_a_place_and_adds_little():
    server, stranger, caller = Server(256), Caller(Fixed(1000)), Caller()
    server.run(60, stranger, caller)
    assert 16 <= caller.concurrency.value <= 32
    stranger.demand = 0
    server.run(20, stranger, caller)
    assert caller.concurrency.value > 256


def test_it_keeps_a_place_where_another_client_keeps_the_cache_full():
    server, stranger, caller = Server(256, cache=6000), Caller(Fixed(100)), Caller()
    server.run(120, stranger, caller)
    assert caller.concurrency.value >= 5


def test_preemptions_from_before_it_came_do_not_count():
    concurrency = ConcurrencyLimit(CAP, None)
    concurrency.on_load(Load(FIRST_LIMIT, 0, cache_usage=0.1, preemptions=900), FIRST_LIMIT, now=0)
    assert concurrency.value == 2 * FIRST_LIMIT


def test_what_very_short_requests_add_to_the_limit_lapses_when_they_stop():
    concurrency = ConcurrencyLimit(CAP, None)
    for _ in range(5):
        for _ in range(concurrency.value):
            concurrency.on_ended(now=1)
        concurrency.on_filled()
        concurrency.on_load(Load(running=3, waiting=0), in_flight=3, now=1)
    assert concurrency.room(0, now=1.1) > 100
    assert concurrency.room(0, now=2) == 16


def test_an_engine_that_reads_one_long_prompt_at_a_time_never_runs_out():
    limit, running, waiting, read_at = ConcurrencyLimit(CAP, None), 0, 0, 0.0
    for tenth in range(1, 61):
        now = tenth / 10
        if room := limit.room(running + waiting, now):
            waiting += room
            limit.on_filled()
        if waiting and tenth % 2:
            running, waiting = running + 1, waiting - 1
        if limit.is_moving(now) or now - read_at >= 1:
            limit.on_load(Load(running, waiting, running / 100), running + waiting, now)
            read_at = now
    assert running == 30
