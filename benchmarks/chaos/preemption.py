"""Evidence of preemption: what the replicas logged, and what it cost in the engines' traces."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import orjson

from benchmarks.chaos.history import Claim, History

_EVENT = "requests were preempted"


class Cost(NamedTuple):
    """Of the fillers that no fault or poison can have touched."""

    requests: int = 0
    interrupted: int = 0
    """One that goes on at the very next token on the same engine leaves no mark in the traces."""
    tokens: int = 0
    twice: int = 0


def count_in_logs(logs: Iterable[Path]) -> int:
    """A lower bound, since actors' lines reach the log of `workers` only while that runs."""
    count = 0
    for log in logs:
        with log.open(errors="replace") as lines:
            for line in lines:
                if _EVENT in line:
                    with suppress(ValueError):  # A kill cut it short.
                        count += orjson.loads(line[line.index("{") :])["count"]
    return count


def claims_by_name(history: History) -> dict[str, list[Claim]]:
    found = defaultdict(list)
    for claim in history.claims:
        found[claim.name].append(claim)
    return found


def undisturbed(history: History) -> Callable[[Iterable[Claim]], bool]:
    """Return a test of whether some claims overlap no fault, and no claim of a poison."""
    poisons = {name for name, submit in history.submits.items() if submit.is_poison}
    spans = [(fault.at, fault.whole_at or math.inf) for fault in history.faults]
    spans += [(claim.since, claim.until) for claim in history.claims if claim.name in poisons]
    return lambda claims: (
        not any(
            claim.since <= until and since <= claim.until
            for claim, (since, until) in itertools.product(claims, spans)
        )
    )


def cost(history: History) -> Cost:
    claims, is_undisturbed = claims_by_name(history), undisturbed(history)
    traces = [
        stretches
        for submit in history.submits.values()
        if submit.is_filler
        and (stretches := history.stretches.get(submit.prompt))
        and is_undisturbed(claims.get(submit.name, []))
    ]
    tokens = sum(max(stretch.end for stretch in its) for its in traces)
    made = sum(stretch.end - stretch.first for its in traces for stretch in its)
    return Cost(len(traces), sum(len(its) > 1 for its in traces), tokens, made - tokens)
