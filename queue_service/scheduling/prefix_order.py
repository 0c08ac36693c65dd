"""Choose a replica's next requests in a flow of long prompts, so that caches get reused.

The replica sees a *window* of each flow, whose size doesn't depend on the backlog: its first
requests, and later ones that share a prefix with what the replica has started. It finds those by a
*lookup* in the ledger whenever it starts a new prefix, and among new arrivals. It takes, in order:

1. Requests that were returned to the queue, and the flow's first if it was overtaken for too long.
2. Those of which it has the most cached.
3. The oldest that no other replica has more of.
4. Those that another replica has, once they have waited about as long as the prefill would take.

So replicas settle on different groups without any owner being recorded, and one that runs out of
work joins another's group. Replicas tell each other what they start. A lost message costs only
some reuse.
"""

import math
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from queue_service.scheduling import prefixes
from queue_service.scheduling.cache_model import CacheModel, Match
from queue_service.scheduling.flow import Flow
from queue_service.scheduling.prefill import BYTES_PER_SECOND

FIRST_REQUESTS = 128
"""A window has this many from the front of its flow."""
NEW_REQUESTS = 1024
"""At most this many arrivals are checked each time that a window is read."""
RELATIVES = 128
"""A lookup returns at most this many neighbours on each side."""

OVERTAKEN_SECONDS = 30
"""The longest that the first request of a flow is overtaken."""
HORIZON_SECONDS = 600
"""No request overtakes one that was accepted more than this long before it."""

_MAX_LATER_REQUESTS = 512
_REREAD_SECONDS = 0.25
_LONGEST_PATIENCE_SECONDS = 0.5
_BUSY_PATIENCE_SECONDS = 0.05
"""A fully loaded replica leaves a new request this long to the others, so the idlest gets it."""
_LEAST_ADVANTAGE = 1000
"""Another replica must have this many more bytes of a prompt for it to be left there."""
_OWN_MAX_AGE, _OTHERS_MAX_AGE = 4 << 20, 4 << 20
_MAX_NEW_PREFIXES = 256


@dataclass(slots=True, eq=False)
class Candidate:
    """A queued request, as a window has it."""

    seq: int
    flow: int
    is_fresh: bool
    rank: int
    path: bytes
    accepted_at: float
    seen_at: float = 0
    overtaken_at: float = math.inf
    keys: list[bytes] = field(default_factory=list)

    @property
    def turn(self) -> tuple[bool, int]:
        return self.is_fresh, self.rank


class WindowQuery(NamedTuple):
    """Asks for a flow's first requests, its arrivals from `tail` on, and which `seqs` remain."""

    flow: int
    head: int
    tail: int
    seqs: list[int]


class Lookup(NamedTuple):
    """Asks for the queued neighbours of `path` whose paths start with `prefix`."""

    path: bytes
    prefix: bytes


@dataclass(slots=True)
class _Window:
    rows: dict[int, Candidate] = field(default_factory=dict)
    front: set[int] = field(default_factory=set)
    has_more: bool = True
    """Whether the flow continued beyond its front when it was read."""
    has_changed: bool = True
    read_at: float = -math.inf
    tail: int = 0
    ready_at: float | None = None

    def is_stale(self, count: int, now: float) -> bool:
        if self.has_more and len(self.front) <= FIRST_REQUESTS // 2:
            return True
        is_long = len(self.front) > max(count, FIRST_REQUESTS // 2)
        return self.has_changed and (not is_long or now - self.read_at >= _REREAD_SECONDS)

    def drop(self, seq: int) -> None:
        self.rows.pop(seq, None)
        self.front.discard(seq)


class PrefixOrder:
    """One replica's windows, and what it knows of the fleet's caches."""

    def __init__(self) -> None:
        self.has_peers = False
        self._own, self._others = CacheModel(_OWN_MAX_AGE), CacheModel(_OTHERS_MAX_AGE)
        self._windows: dict[int, _Window] = {}
        self._lookups: list[Lookup] = []
        self._new_prefixes = 1
        """How many to start before their lookups. It grows while lookups find nothing."""

    def query(self, flow: Flow, count: int, now: float) -> WindowQuery | None:
        """Return what to read before choosing `count` from a flow, if anything."""
        window = self._windows.setdefault(flow.id, _Window())
        if not window.is_stale(count, now):
            return None
        window.has_changed = False
        later = list(window.rows.keys() - window.front)
        return WindowQuery(flow.id, flow.head, max(window.tail, flow.head), later)

    def set_window(self, flow_id: int, found: Iterable[Candidate], now: float) -> None:
        """Replace a flow's window with the answer to its query."""
        window = self._windows[flow_id]
        known, rows = window.rows, {row.seq: row for row in found}
        ordered = sorted(rows.values(), key=lambda row: row.turn)
        for index, row in enumerate(ordered):
            before = known.get(row.seq)
            ordered[index] = before if before and before.turn == row.turn else _seen(row, now)
        front, later = ordered[:FIRST_REQUESTS], ordered[FIRST_REQUESTS:]
        window.front = {row.seq for row in front}
        window.rows = {row.seq: row for row in (*front, *self._most_cached(later))}
        window.has_more, window.read_at = len(front) == FIRST_REQUESTS, now
        window.tail = max([window.tail, *(row.rank + 1 for row in ordered)])

    def has_backlog(self, flow_id: int) -> bool:
        window = self._windows.get(flow_id)
        return window is not None and window.has_more and bool(window.rows)

    def lookups(self) -> list[Lookup]:
        """Return the lookups to make before the next choice."""
        lookups, self._lookups = self._lookups, []
        return lookups

    def add_relatives(self, found: Collection[Candidate], now: float) -> None:
        self._new_prefixes = 1 if found else min(2 * self._new_prefixes, _MAX_NEW_PREFIXES)
        for row in found:
            window = self._windows.setdefault(row.flow, _Window())
            if row.seq not in window.rows:
                window.rows[row.seq] = _seen(row, now)
                window.has_changed |= len(window.rows) > FIRST_REQUESTS + 2 * _MAX_LATER_REQUESTS

    def choose(
        self, flow: Flow, count: int, *, prefill: float, load: float, now: float
    ) -> list[Candidate]:
        """Return up to `count` requests to claim, or fewer once they need `prefill` bytes read.

        `load` is from 0 for an idle replica to 1.
        """
        window = self._windows[flow.id]
        chosen, new_prefixes = [], 0
        for row in self._in_order(flow, window, load, now):
            chosen.append(row)
            size, cached = prefixes.size_of(row.path), self._own.match(row.keys).cached
            prefill -= size - cached
            new_prefixes += cached < size / 2
            if len(chosen) == count or prefill <= 0 or new_prefixes == self._new_prefixes:
                break
        return chosen

    def ready_at(self, flow_id: int) -> float | None:
        """After `choose` returned nothing, return when it will, unless the flow is empty."""
        return self._windows[flow_id].ready_at

    def start(self, flow_id: int, seq: int, path: bytes, now: float) -> Match:
        """Note that this replica has claimed a request, and return what it had cached of it."""
        if window := self._windows.get(flow_id):
            window.drop(seq)
            if first := min(window.rows.values(), key=lambda row: row.turn, default=None):
                is_overtaken = first.seq < seq
                first.overtaken_at = min(first.overtaken_at, now if is_overtaken else math.inf)
        match = self._own.use(prefixes.keys_of(path))
        if (known := match.recent_keys * prefixes.KEY_BYTES) < len(path):
            self._lookups.append(Lookup(path, path[: known + prefixes.KEY_BYTES]))
        return match

    def start_elsewhere(self, replica: Hashable, flow_id: int, seq: int, path: bytes) -> None:
        if window := self._windows.get(flow_id):
            window.drop(seq)
        self._others.use(prefixes.keys_of(path), replica)
        self.has_peers = True

    def miss(self, row: Candidate) -> None:
        """Note that a chosen request was no longer there, so that others may be gone too."""
        window = self._windows[row.flow]
        window.drop(row.seq)
        window.has_changed, window.read_at = True, -math.inf

    def notice(self, flow_id: int) -> None:
        """Note that a flow may have new requests."""
        if window := self._windows.get(flow_id):
            window.has_changed = True

    def keep_flows(self, flow_ids: Collection[int]) -> None:
        self._windows = {i: window for i, window in self._windows.items() if i in flow_ids}
        for window in self._windows.values():
            window.has_changed = True

    def keep_peers(self, replicas: Collection[Hashable]) -> None:
        self.has_peers = bool(replicas)
        self._others.keep_only(replicas)

    def _in_order(
        self, flow: Flow, window: _Window, load: float, now: float
    ) -> Iterable[Candidate]:
        """Yield the requests that may start now, best first."""
        window.ready_at = None
        if not window.rows:
            return
        first = min(window.rows.values(), key=lambda row: row.turn)
        horizon = min(HORIZON_SECONDS, math.inf if flow.due is None else flow.due / 10)
        latest = first.accepted_at + max(horizon, 0)

        def sort_key(row: Candidate) -> tuple[float, bool, int]:
            is_owed = not row.is_fresh or now - row.overtaken_at >= OVERTAKEN_SECONDS
            return -math.inf if is_owed else -self._own.match(row.keys).at_stake, *row.turn

        rows = [(sort_key(row), row) for row in window.rows.values() if row.accepted_at <= latest]
        elsewhere, has_own = [], False
        for (gain, *_), row in sorted(rows, key=lambda entry: entry[0]):
            advantage = self._advantage_elsewhere(row)
            ready_at = row.seen_at + self._patience(advantage, load)
            if gain == -math.inf or (now >= ready_at and not advantage):
                has_own = True
                yield row
            elif now >= ready_at:
                elsewhere.append((advantage, row))
            else:
                window.ready_at = min(window.ready_at or math.inf, ready_at)
        if elsewhere and not has_own:
            # Only one, since the rest of its group is then cached here too.
            yield min(elsewhere, key=lambda entry: entry[0])[1]

    def _advantage_elsewhere(self, row: Candidate) -> float:
        there = self._others.match(row.keys)
        advantage = min(there.at_stake, there.cached - self._own.match(row.keys).cached)
        return advantage if advantage >= _LEAST_ADVANTAGE else 0

    def _patience(self, advantage: float, load: float) -> float:
        if not self.has_peers:
            return 0
        for_cache = min(advantage / BYTES_PER_SECOND, _LONGEST_PATIENCE_SECONDS)
        return for_cache + load * _BUSY_PATIENCE_SECONDS

    def _most_cached(self, rows: list[Candidate]) -> list[Candidate]:
        cached = [row for row in rows if self._own.match(row.keys).at_stake]
        cached.sort(key=lambda row: -self._own.match(row.keys).at_stake)
        return cached[:_MAX_LATER_REQUESTS]


def _seen(row: Candidate, now: float) -> Candidate:
    row.seen_at, row.keys = now, prefixes.keys_of(row.path)
    return row
