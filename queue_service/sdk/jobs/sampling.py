"""How large a job's sample must be, and what it says about the rest. This module does no I/O.

A sample that fits into the engines at once shows only how long one request takes, and not how many
run in a second. So the sample grows in rounds, until most of a round has waited for a slot and the
mean request is known well enough. The first round is small: it finds errors cheaply, and takes the
cost of loading the model and filling its prefix cache.
"""

import math
import statistics
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from queue_service.sdk.jobs.summary import Spending

_FIRST_ROUND = 8
_SMALL_SAMPLE, _LARGEST_SAMPLE = 200, 5000
_GROWTH, _FASTEST_GROWTH = 4, 16
_ROUND_SECONDS = 60
"""A round that is expected to take longer than this is no more than `_GROWTH` times the last."""
_ENOUGH_SECONDS = 120
"""After sampling for this long, any round that has filled the engines is the last."""
_STEADY_WAVES, _STEADY_SECONDS = 3, 1.0
_STANDARD_ERROR = 0.05
_FULL_SHARE = 0.8
"""The engines were full if no more than this share of a round ran at once."""
_FIRST_ROUND_OVERHEAD = 2.0


class Timing(NamedTuple):
    """When a request started and ended, in seconds, and the tokens that took most of that time."""

    start: float
    end: float
    tokens: int


@dataclass(frozen=True)
class Round:
    """One batch of a sample."""

    requests: int
    size: int
    """The bytes of its requests."""
    seconds: float
    """From sending it to having its results."""
    spending: Spending
    timings: list[Timing]
    """Of the requests that succeeded."""

    @cached_property
    def concurrency(self) -> int:
        """The most requests that ran at once."""
        changes = [(t.start, 1) for t in self.timings] + [(t.end, -1) for t in self.timings]
        return max(1, *accumulate(change for _, change in sorted(changes)))

    @property
    def busy_seconds(self) -> float:
        """How long requests waited for a slot."""
        return max(t.start for t in self.timings) - min(t.start for t in self.timings)

    @property
    def fills_engines(self) -> bool:
        return self.concurrency <= _FULL_SHARE * len(self.timings) and self.busy_seconds > 0

    def tokens_per_second(self) -> float:
        """The rate up to the last start. After that, slots stay empty that a job would refill."""
        if not self.fills_engines:
            seconds = sum(t.end - t.start for t in self.timings)
            return self.concurrency * sum(t.tokens for t in self.timings) / max(seconds, 0.001)
        until = max(t.start for t in self.timings)
        ended = [t for t in self.timings if t.end <= until]
        # An engine's steps get faster as it empties, so a request that outlasts the last start
        # was until then no faster than those that ended in a full engine.
        full_pace = sum(t.tokens for t in ended) / max(sum(t.end - t.start for t in ended), 0.001)
        partly_done = (
            (until - t.start) * min(t.tokens / (t.end - t.start), full_pace or math.inf)
            for t in self.timings
            if t.end > until
        )
        return (sum(t.tokens for t in ended) + sum(partly_done)) / self.busy_seconds


def sample_limit(requests: int) -> int:
    """The largest sample: a quarter of a small job, a tenth of a large one."""
    small = min(_SMALL_SAMPLE, math.ceil(requests / 4))
    return max(small, min(requests // 10, _LARGEST_SAMPLE))


def next_round(rounds: list[Round], limit: int) -> int:
    """How many requests to sample next, or 0 if it is time to stop."""
    room = limit - sum(each.requests for each in rounds)
    if not rounds:
        return min(_FIRST_ROUND, room)
    last = rounds[-1]
    if not last.timings or room <= last.requests or _is_enough(rounds):
        return 0
    growth = min(max(_ROUND_SECONDS / last.seconds, _GROWTH), _FASTEST_GROWTH)
    size = int(last.requests * (_GROWTH if last.fills_engines and len(rounds) > 1 else growth))
    # The last round gives the rate, so leave no room that is too small for another.
    return room if room < 2 * size else size


def _is_enough(rounds: list[Round]) -> bool:
    last = rounds[-1]
    if len(rounds) == 1 or not last.fills_engines:
        return False
    if sum(each.seconds for each in rounds[1:]) > _ENOUGH_SECONDS:
        return True
    tokens = [timing.tokens for each in rounds for timing in each.timings]
    error = statistics.stdev(tokens) / statistics.fmean(tokens) / math.sqrt(len(tokens))
    has_waves = len(last.timings) >= _STEADY_WAVES * last.concurrency
    return has_waves and last.busy_seconds >= _STEADY_SECONDS and error <= _STANDARD_ERROR


def expected_spending(rounds: list[Round], requests: int, size: int) -> Spending:
    """Input tokens follow the bytes of the requests, and output tokens their number."""
    spent = Spending.total([each.spending for each in rounds])
    input_tokens = round(spent.input_tokens * size / sum(each.size for each in rounds))
    output_tokens = round(spent.output_tokens * requests / sum(each.requests for each in rounds))
    warm = Spending.total([each.spending for each in rounds[1:] or rounds])
    if warm.cost is None or not warm.tokens:
        return Spending(input_tokens, output_tokens)
    cost = warm.cost * (input_tokens + output_tokens) / warm.tokens
    return Spending(input_tokens, output_tokens, cost)


def expected_seconds(rounds: list[Round], requests: int) -> float:
    """The time from sending this many requests to having their results."""
    last = rounds[-1]
    tokens = sum(timing.tokens for each in rounds for timing in each.timings)
    tokens_each = tokens / sum(each.requests for each in rounds)
    durations = [timing.end - timing.start for timing in last.timings]
    # The last requests run on engines that are no longer full.
    tail = max(durations) - statistics.fmean(durations)
    running = max(requests * tokens_each / last.tokens_per_second() + tail, max(durations))
    span = max(t.end for t in last.timings) - min(t.start for t in last.timings)
    overhead = max(last.seconds - span, 0)
    # The first round may have waited for the model to load.
    return running + (overhead if len(rounds) > 1 else min(overhead, _FIRST_ROUND_OVERHEAD))
