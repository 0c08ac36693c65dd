"""Estimate what is in engines' prefix caches, from the prompts that they have started.

Engines don't say what they have cached, nor always how much they can. So a prefix has an *age*: the
bytes of new prompts that its replica has started since it last used it. The older it is, the less
likely it is to be there. An idle replica's cache doesn't age.
"""

from collections import OrderedDict
from collections.abc import Collection, Hashable, Sequence
from itertools import pairwise
from typing import NamedTuple

from queue_service.scheduling.prefixes import LENGTHS

HOT_USES = 256
"""A prefix that was used this often in a row is *hot*, and no longer affects order or placement.

Computing it once more would add under 1% to what it has saved. So it spreads over the fleet.
"""

_EVEN_ODDS_AGE = 1 << 20
"""At this age a prefix counts as half cached. It is about 260,000 tokens."""
_RECENT_AGE = _EVEN_ODDS_AGE // 4
_MAX_KEYS = 1 << 16
_SEGMENTS = [end - start for start, end in pairwise([0, *LENGTHS])]


class Match(NamedTuple):
    """What a cache is expected to have of one prompt."""

    cached: float = 0
    """The expected bytes."""
    at_stake: float = 0
    """The part of `cached` that is not hot, and so may be lost by running later or elsewhere."""
    recent_keys: int = 0
    """How many of the prompt's keys were used so recently that they are surely cached."""


NO_MATCH = Match()


class _Use(NamedTuple):
    replica: Hashable
    at: float
    in_a_row: int


class CacheModel:
    """The prefixes of one replica's cache, or of several. For each it keeps the last user."""

    def __init__(self, max_age: float) -> None:
        self._max_age = max_age
        self._uses: OrderedDict[bytes, _Use] = OrderedDict()
        self._clocks: dict[Hashable, float] = {}
        self._matches: dict[bytes, Match] = {}

    def match(self, keys: Sequence[bytes]) -> Match:
        depth = 0
        while depth < len(keys) and keys[depth] in self._uses:
            depth += 1
        if not depth:
            return NO_MATCH
        if (match := self._matches.get(keys[depth - 1])) is None:
            match = self._matches[keys[depth - 1]] = self._weigh(keys[:depth])
        return match

    def use(self, keys: Sequence[bytes], replica: Hashable = None) -> Match:
        """Note that a replica starts a prompt, and return the match from before."""
        match = self.match(keys)
        new_bytes = max(LENGTHS[len(keys) - 1] - match.cached, 0)
        now = self._clocks.get(replica, 0) + new_bytes
        # Backwards, so that a prefix is dropped after those that continue it.
        for key in reversed(keys):
            last = self._uses.pop(key, None)
            in_a_row = last.in_a_row if last and self._age(last) <= _EVEN_ODDS_AGE else 0
            self._uses[key] = _Use(replica, now, in_a_row + 1)
        self._clocks[replica] = now
        while len(self._uses) > _MAX_KEYS:
            self._uses.popitem(last=False)
        self._matches.clear()
        return match

    def keep_only(self, replicas: Collection[Hashable]) -> None:
        if gone := self._clocks.keys() - replicas:
            self._clocks = {r: at for r, at in self._clocks.items() if r not in gone}
            self._uses = OrderedDict(u for u in self._uses.items() if u[1].replica not in gone)
            self._matches.clear()

    def _weigh(self, keys: Sequence[bytes]) -> Match:
        cached, at_stake, recent_keys = 0.0, 0.0, 0
        for depth, (key, size) in enumerate(zip(keys, _SEGMENTS, strict=False), 1):
            use = self._uses[key]
            if (age := self._age(use)) <= self._max_age:
                expected = size / (1 + age / _EVEN_ODDS_AGE)
                cached += expected
                at_stake += expected * (use.in_a_row < HOT_USES)
                recent_keys = depth if age <= _RECENT_AGE else recent_keys
        return Match(cached, at_stake, recent_keys)

    def _age(self, use: _Use) -> float:
        return self._clocks[use.replica] - use.at
