"""The estimate's error, on a model of an engine with a fixed number of slots."""

import heapq
import random

import pytest

from queue_service.sdk.jobs import sampling
from queue_service.sdk.jobs.sampling import Round, Timing
from queue_service.sdk.jobs.summary import Spending

INPUT_TOKENS = 50


def run(lengths, slots, token_seconds):
    """A replica claims an eighth more than its engine runs, and those wait in the engine."""
    free, claims, timings = [0.0] * slots, [0.0] * (slots + slots // 8), []
    for tokens in lengths:
        end = heapq.heappop(free) + tokens * token_seconds
        heapq.heappush(free, end)
        timings.append(Timing(heapq.heapreplace(claims, end), end, tokens))
    spent = Spending(INPUT_TOKENS * len(lengths), sum(lengths))
    spent = spent._replace(cost=spent.input_tokens + 4 * spent.output_tokens)
    return Round(len(lengths), len(lengths), max(free) + 0.5, spent, timings)


def estimated(rows, slots, token_seconds, shortest):
    chance = random.Random(rows)
    left = [round(shortest * (256 / shortest) ** chance.random()) for _ in range(rows)]
    rounds = []
    while count := sampling.next_round(rounds, sampling.sample_limit(rows)):
        rounds.append(run(left[:count], slots, token_seconds))
        del left[:count]
    return rounds, run(left, slots, token_seconds)


@pytest.mark.parametrize("shortest", [8, 256], ids=["varied", "equal"])
@pytest.mark.parametrize(
    ("rows", "slots", "token_seconds"),
    [(1000, 1, 0.05), (1000, 64, 0.01), (5000, 8, 0.2), (50_000, 64, 0.01), (50_000, 1024, 0.03)],
)
def test_a_uniform_job_is_estimated_within_a_fifth(rows, slots, token_seconds, shortest):
    rounds, rest = estimated(rows, slots, token_seconds, shortest)
    assert rest.requests >= 0.8 * rows
    assert rounds[-1].fills_engines
    spending = sampling.expected_spending(rounds, rest.requests, rest.size)
    assert spending == pytest.approx(rest.spending, rel=0.2)
    assert sampling.expected_seconds(rounds, rest.requests) == pytest.approx(rest.seconds, rel=0.2)


def test_a_sample_that_does_not_fill_the_engines_gives_an_upper_bound():
    rounds, rest = estimated(1000, 1024, 0.03, 64)
    assert not rounds[-1].fills_engines
    assert sampling.expected_seconds(rounds, rest.requests) > rest.seconds


def test_the_speed_is_not_overrated_on_an_engine_whose_steps_slow_down_as_it_fills():
    chance, slots, now, running, timings = random.Random(1), 128, 0, [], []
    waiting = [round(8 * 32 ** chance.random()) for _ in range(364)]

    def step_seconds(size):
        return 0.005 + size * 5e-5

    while waiting or running:
        while waiting and len(running) < slots:
            running.append((tokens := waiting.pop(), Timing(now, 0, tokens)))
        now += step_seconds(len(running))
        timings += [timing._replace(end=now) for left, timing in running if left == 1]
        running = [(left - 1, timing) for left, timing in running if left > 1]
    measured = Round(364, 364, now, Spending(0, 0), timings).tokens_per_second()
    assert measured == pytest.approx(slots / step_seconds(slots), rel=0.01)
