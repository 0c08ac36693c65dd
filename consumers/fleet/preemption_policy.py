"""Choose the replicas to preempt when accelerators are scarce. This module doesn't call Ray.

Ray grants free resources to whoever asks, and never takes them back. Without preemption, a model
with an endless backlog would starve the others, and a full cluster could never roll out a change.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum, auto

from queue_service.consumers.fleet.nodes import Node, covers, device, needs, sites
from queue_service.consumers.fleet.state import Member
from queue_service.settings.accelerators import Accelerator

_STARTS_A_TURN = 10
_SHORTEST_TURN_SECONDS = 30


class _Grounds(IntEnum):
    """Why a replica may be preempted, from the least harmful reason to the most."""

    IS_OUTDATED = auto()
    IS_IDLE = auto()
    HAS_MORE = auto()
    HAD_ITS_TURN = auto()


@dataclass(frozen=True, slots=True, kw_only=True)
class Seeker:
    """A pool with replicas that wait for accelerators."""

    model: str
    accelerator: Accelerator
    waiting: int
    has_work: bool
    is_overdue: bool
    """Whether it has waited so long that no new node is expected."""
    outdated: Collection[Member] = ()
    replaceable: int = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class Scene:
    """The state of the cluster on which a preemption is decided."""

    members: Sequence[Member]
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


def make_room(seeker: Seeker, scene: Scene) -> tuple[list[Member], int]:
    """Return the replicas to preempt, and how many waiting replicas then fit."""
    places = sites(seeker.accelerator, scene.nodes)
    search = _Search(seeker, scene, {node.id for site in places for node in site})
    while search.gained < seeker.waiting and search.clear_one_of(places):
        pass
    return search.donors, search.gained


def keep_place(seeker: Seeker, scene: Scene) -> Scene:
    """Return the snapshot for later pools, with nodes set aside for one that got no room.

    Otherwise smaller replicas would take each turn as it ends, and a large one would never find
    enough accelerators free at once.
    """
    is_served = any(m.is_placed and m.model == seeker.model for m in scene.members)
    if is_served or not make_room(seeker, replace(scene, are_turns_over=True))[0]:
        return scene
    usable = (node.id for site in sites(seeker.accelerator, scene.nodes) for node in site)
    return replace(scene, promised=scene.promised.union(usable))


class _Search:
    """A greedy search for the cheapest victims that make room for one pool."""

    def __init__(self, seeker: Seeker, scene: Scene, usable: set[str]) -> None:
        self.donors: list[Member] = []
        self.gained = 0
        self._seeker, self._scene = seeker, scene
        self._needs = needs(seeker.accelerator)
        self._free: dict[str, Counter[str]] = defaultdict(Counter)
        self._on_node: dict[str, list[Member]] = defaultdict(list)
        self._replicas, self._held = Counter[str](), Counter[str]()
        for node in scene.nodes:
            self._free[node.id].update(node.free)
        for member in (member for member in scene.members if member.is_placed):
            self._replicas[member.model] += 1
            if not usable.isdisjoint(member.holds):
                self._held[member.model] += member.accelerators
            for node_id in member.holds:
                self._on_node[node_id].append(member)
        # A draining replica's resources are about to be free.
        for member in (member for member in scene.members if member.state == "draining"):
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
        grounds = best and self._grounds(best)
        room = free[device(self._seeker.accelerator)]
        return grounds or len(_Grounds) + 1, -room, best.in_flight if best else 0

    def _clear(self, site: Sequence[Node]) -> bool:
        """Make room for one replica, or else change nothing."""
        before, hosts = len(self.donors), []
        for node in site:
            if self._clear_node(node):
                hosts.append(node)
            if len(hosts) == self._seeker.accelerator.hosts:
                for host in hosts:
                    self._free[host.id].subtract(self._needs)
                self.gained += 1
                self._replicas[self._seeker.model] += 1
                self._held[self._seeker.model] += self._seeker.accelerator.count
                return True
        self._undo(before)
        return False

    def _clear_node(self, node: Node) -> bool:
        before = len(self.donors)
        while not covers(self._free[node.id], self._needs):
            if (donor := self._best_on(node)) is None:
                self._undo(before)
                return False
            self.donors.append(donor)
            self._shift(donor, 1)
        return True

    def _undo(self, kept: int) -> None:
        while len(self.donors) > kept:
            self._shift(self.donors.pop(), -1)

    def _shift(self, donor: Member, sign: int) -> None:
        self._replicas[donor.model] -= sign
        self._held[donor.model] -= sign * donor.accelerators
        for node_id, resources in donor.holds.items():
            self._free[node_id].update({name: sign * n for name, n in resources.items()})

    def _best_on(self, node: Node) -> Member | None:
        others = (member for member in self._on_node[node.id] if member not in self.donors)
        willing = [(grounds, m) for m in others if (grounds := self._grounds(m))]
        return min(willing, key=lambda pair: (pair[0], pair[1].worth))[1] if willing else None

    def _grounds(self, donor: Member) -> _Grounds | None:
        seeker, least = self._seeker, self._scene.least
        if donor.model == seeker.model:
            taken = sum(each.model == seeker.model for each in self.donors)
            may_go = seeker.is_overdue and donor in seeker.outdated and taken < seeker.replaceable
            return _Grounds.IS_OUTDATED if may_go else None
        own, theirs = self._replicas[seeker.model], self._replicas[donor.model]
        is_owed = own < least.get(seeker.model, 0)
        is_starved = seeker.has_work and not own and seeker.is_overdue
        is_spare = theirs > least.get(donor.model, 0)
        if donor.model in self._scene.idle:
            is_needed = is_starved or (is_spare and (seeker.has_work or is_owed))
            return _Grounds.IS_IDLE if is_needed else None
        if theirs == 1:
            return _Grounds.HAD_ITS_TURN if is_starved and self._had_its_turn(donor) else None
        left = self._held[donor.model] - donor.accelerators
        is_fair = seeker.has_work and left >= self._held[seeker.model] + seeker.accelerator.count
        is_due = is_starved or (seeker.is_overdue and is_spare and (is_owed or is_fair))
        return _Grounds.HAS_MORE if is_due else None

    def _had_its_turn(self, donor: Member) -> bool:
        """Return whether a replica's turn is over. By default a turn lasts ten times its load time."""
        if not self._scene.promised.isdisjoint(donor.holds):
            return False
        if self._scene.are_turns_over:
            return True
        if donor.ready_at is None or (loading := donor.loading_seconds) is None:
            return False
        turn = self._scene.turn or max(_STARTS_A_TURN * loading, _SHORTEST_TURN_SECONDS)
        return self._scene.now - donor.ready_at >= turn
