"""Evidence of preemption: what the replicas logged, and what it cost in the engines' traces."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from benchmarks.chaos.history import Claim, History

_EVENT = re.compile(rb"requests were preempted.*?\bcount\W+(\d+)")


class Cost(NamedTuple):
    """Of the fillers that no fault or poison can have touched."""

    requests: int = 0
    interrupted: int = 0
    """One that goes on at the very next token on the same engine leaves no mark in the traces."""
    tokens: int = 0
    twice: int = 0


def count_in_logs(logs: Iterable[Path]) -> int:
    """A lower bound: replicas log a sum now and then, and only while `workers` runs is it kept."""
    return sum(int(count) for log in logs for count in _EVENT.findall(log.read_bytes()))


def claims_by_name(history: History) -> dict[str, list[Claim]]:
    found = defaultdict(list)
    for claim in history.claims:
        found[claim.name].append(claim)
    return found


def undisturbed(history: History) -> Callable[[Iterable[Claim]], bool]:
    """Return a test of whether some claims met no fault, and no poison on their replica."""
    faults = [(fault.at, fault.whole_at or math.inf) for fault in history.faults]
    names = {name for name, submit in history.submits.items() if submit.is_poison}
    poisons = [claim for claim in history.claims if claim.name in names]

    def is_disturbed(claim: Claim) -> bool:
        spans = faults + [(p.since, p.until) for p in poisons if p.pid == claim.pid]
        return any(claim.since <= until and since <= claim.until for since, until in spans)

    return lambda claims: not any(map(is_disturbed, claims))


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
