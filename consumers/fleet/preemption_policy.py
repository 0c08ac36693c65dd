"""Choose the replicas to preempt when accelerators are scarce. This module doesn't call Ray.

Ray grants free resources to whoever asks, and never takes them back. Without preemption, a model
with an endless backlog would starve the others, and a full cluster could never roll out a change.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum, auto

from queue_service.consumers.fleet.nodes import Node, covers, device, needs, sites
from queue_service.consumers.fleet.state import ActorInfo
from queue_service.settings.accelerators import Accelerator

_STARTS_PER_TURN = 10
_SHORTEST_TURN_SECONDS = 30


class _Reason(IntEnum):
    """Why a replica may be preempted, from the least harmful reason to the most."""

    IS_OUTDATED = auto()
    IS_IDLE = auto()
    HAS_MORE = auto()
    HAD_ITS_TURN = auto()


@dataclass(frozen=True, slots=True, kw_only=True)
class WaitingPool:
    """A pool with replicas that wait for accelerators."""

    model: str
    accelerator: Accelerator
    waiting: int
    has_work: bool
    is_overdue: bool
    """Whether it has waited so long that no new node is expected."""
    outdated: Collection[ActorInfo] = ()
    replaceable: int = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class ClusterSnapshot:
    """The state of the cluster on which a preemption is decided."""

    members: Sequence[ActorInfo]
    nodes: Sequence[Node]
    idle: Collection[str]
    """The models that have had no work for a while."""
    least: Mapping[str, int]
    """Each model's `min`, summed over its pools."""
    turn: float | None
    now: float
    promised: frozenset[str] = frozenset()
    """Nodes whose replicas keep their turns, because an earlier pool waits for several to end."""
    are_turns_over: bool = False


def make_room(waiter: WaitingPool, snapshot: ClusterSnapshot) -> tuple[list[ActorInfo], int]:
    """Return the replicas to preempt, and how many waiting replicas then fit."""
    places = sites(waiter.accelerator, snapshot.nodes)
    search = _Search(waiter, snapshot, {node.id for site in places for node in site})
    while search.gained < waiter.waiting and search.clear_one_of(places):
        pass
    return search.victims, search.gained


def reserve_nodes(waiter: WaitingPool, snapshot: ClusterSnapshot) -> ClusterSnapshot:
    """Return the snapshot for later pools, with nodes set aside for one that got no room.

    Otherwise smaller replicas would take each turn as it ends, and a large one would never find
    enough accelerators free at once.
    """
    is_served = any(m.is_placed and m.model == waiter.model for m in snapshot.members)
    if is_served or not make_room(waiter, replace(snapshot, are_turns_over=True))[0]:
        return snapshot
    usable = (node.id for site in sites(waiter.accelerator, snapshot.nodes) for node in site)
    return replace(snapshot, promised=snapshot.promised.union(usable))


class _Search:
    """A greedy search for the cheapest victims that make room for one pool."""

    def __init__(self, waiter: WaitingPool, snapshot: ClusterSnapshot, usable: set[str]) -> None:
        self.victims: list[ActorInfo] = []
        self.gained = 0
        self._waiter, self._snapshot = waiter, snapshot
        self._needs = needs(waiter.accelerator)
        self._free: dict[str, Counter[str]] = defaultdict(Counter)
        self._on_node: dict[str, list[ActorInfo]] = defaultdict(list)
        self._replicas, self._held = Counter[str](), Counter[str]()
        for node in snapshot.nodes:
            self._free[node.id].update(node.free)
        for member in (member for member in snapshot.members if member.is_placed):
            self._replicas[member.model] += 1
            if not usable.isdisjoint(member.holds):
                self._held[member.model] += member.accelerators
            for node_id in member.holds:
                self._on_node[node_id].append(member)
        # A draining replica's resources are about to be free.
        for member in (member for member in snapshot.members if member.state == "draining"):
            for node_id, resources in member.holds.items():
                self._free[node_id].update(resources)

    def clear_one_of(self, places: Sequence[Sequence[Node]]) -> bool:
        ordered = (sorted(site, key=self._cost) for site in places)
        return any(self._clear(site) for site in sorted(ordered, key=lambda s: self._cost(s[0])))

    def _cost(self, node: Node) -> tuple[int, float, int]:
        free = self._free[node.id]
        if covers(free, self._needs):
            return 0, 0, 0
        best = self._best_on(node)
        reason = best and self._reason(best)
        room = free[device(self._waiter.accelerator)]
        return reason or len(_Reason) + 1, -room, best.in_flight if best else 0

    def _clear(self, site: Sequence[Node]) -> bool:
        """Make room for one replica, or else change nothing."""
        before, hosts = len(self.victims), []
        for node in site:
            if self._clear_node(node):
                hosts.append(node)
            if len(hosts) == self._waiter.accelerator.hosts:
                for host in hosts:
                    self._free[host.id].subtract(self._needs)
                self.gained += 1
                self._replicas[self._waiter.model] += 1
                self._held[self._waiter.model] += self._waiter.accelerator.count
                return True
        self._undo(before)
        return False

    def _clear_node(self, node: Node) -> bool:
        before = len(self.victims)
        while not covers(self._free[node.id], self._needs):
            if (victim := self._best_on(node)) is None:
                self._undo(before)
                return False
            self.victims.append(victim)
            self._shift(victim, 1)
        return True

    def _undo(self, kept: int) -> None:
        while len(self.victims) > kept:
            self._shift(self.victims.pop(), -1)

    def _shift(self, victim: ActorInfo, sign: int) -> None:
        self._replicas[victim.model] -= sign
        self._held[victim.model] -= sign * victim.accelerators
        for node_id, resources in victim.holds.items():
            self._free[node_id].update({name: sign * n for name, n in resources.items()})

    def _best_on(self, node: Node) -> ActorInfo | None:
        others = (member for member in self._on_node[node.id] if member not in self.victims)
        willing = [(reason, m) for m in others if (reason := self._reason(m))]
        return (
            min(willing, key=lambda pair: (pair[0], pair[1].keep_priority))[1] if willing else None
        )

    def _reason(self, victim: ActorInfo) -> _Reason | None:
        waiter, least = self._waiter, self._snapshot.least
        if victim.model == waiter.model:
            taken = sum(each.model == waiter.model for each in self.victims)
            may_go = waiter.is_overdue and victim in waiter.outdated and taken < waiter.replaceable
            return _Reason.IS_OUTDATED if may_go else None
        own, theirs = self._replicas[waiter.model], self._replicas[victim.model]
        is_owed = own < least.get(waiter.model, 0)
        is_starved = waiter.has_work and not own and waiter.is_overdue
        is_spare = theirs > least.get(victim.model, 0)
        if victim.model in self._snapshot.idle:
            is_needed = is_starved or (is_spare and (waiter.has_work or is_owed))
            return _Reason.IS_IDLE if is_needed else None
        if theirs == 1:
            return _Reason.HAD_ITS_TURN if is_starved and self._had_its_turn(victim) else None
        left = self._held[victim.model] - victim.accelerators
        is_fair = waiter.has_work and left >= self._held[waiter.model] + waiter.accelerator.count
        is_due = is_starved or (waiter.is_overdue and is_spare and (is_owed or is_fair))
        return _Reason.HAS_MORE if is_due else None

    def _had_its_turn(self, victim: ActorInfo) -> bool:
        """Return whether a replica's turn is over: by default, after ten times its load time."""
        if not self._snapshot.promised.isdisjoint(victim.holds):
            return False
        if self._snapshot.are_turns_over:
            return True
        if victim.ready_at is None or (loading := victim.loading_seconds) is None:
            return False
        turn = self._snapshot.turn or max(_STARTS_PER_TURN * loading, _SHORTEST_TURN_SECONDS)
        return self._snapshot.now - victim.ready_at >= turn
