"""Which faults happen, in what order and for how long: a pure function of the seed."""

import itertools
import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_PROCESSES = (
    *("replica", "engine", "intake", "delivery", "upkeep", "batches"),
    *("api", "workers", "ray", "kafka", "postgres"),
)
KINDS = (
    *(f"{action}:{target}" for action in ("kill", "pause", "freeze") for target in _PROCESSES),
    *(f"{action}:{server}" for action in ("blip", "cut") for server in ("postgres", "kafka")),
    *("freeze:replicas", "hang:replica", "hang:engine", "term:replica", "kill:everything"),
)
FENCE_KINDS = ("freeze:replicas", "freeze:replica")
"""These leave replicas with finished answers whose claims have been taken away."""

# After the first round: more of what the headline figures rest on, and none of the slowest.
_EXTRA = ("kill:replica",) * 4 + ("kill:engine", "term:replica")
_ONCE = ("hang:replica", "hang:engine")
_OVERLAP_SHARE = 0.25
_SHORT, _LONG = (0.1, 0.4), (1.5, 1.9)
_LEASES = {"pause": _SHORT, "blip": _SHORT, "freeze": _LONG, "cut": _LONG}


class Step(NamedTuple):
    kind: str
    leases: float
    """How long it lasts, where that is ours to say."""
    choice: float
    """From 0 to 1: which of several targets."""
    overlap: float | None
    """In leases after the start of the fault before. None waits until the stack is whole."""


def steps(seed: int, kinds: Sequence[str] = KINDS) -> Iterator[Step]:
    """Yield faults for ever, in shuffled rounds. The first has each kind once."""
    chance = random.Random(seed)
    later = [kind for kind in kinds if kind not in _ONCE] or list(kinds)
    later += [kind for kind in _EXTRA if kind in kinds]
    for kinds_now in itertools.chain([list(kinds)], itertools.repeat(later)):
        for kind in chance.sample(kinds_now, len(kinds_now)):
            leases = chance.uniform(*_LEASES.get(kind.partition(":")[0], (0, 0)))
            overlap = chance.uniform(0.05, 0.5) if chance.random() < _OVERLAP_SHARE else None
            yield Step(kind, leases, chance.random(), overlap)
