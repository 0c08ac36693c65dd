"""The registry of our named Ray actors. They are detached, and outlive this process."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import count, islice

import ray
import structlog

from queue_service.consumers.fleet import nodes
from queue_service.consumers.fleet import placement as groups
from queue_service.consumers.fleet.actor_monitor import Watch
from queue_service.consumers.fleet.specs import PREFIXES, Pool, Post, replica_name
from queue_service.consumers.fleet.state import Member
from queue_service.settings import Settings

_ADOPTED_A_ROUND = 200
_SWEEP_SECONDS = 60

log = structlog.get_logger()


class Crew:
    """Starts, adopts, monitors and retires the fleet's actors."""

    def __init__(self, settings: Settings) -> None:
        self.nodes: list[nodes.Node] = []
        self._settings = settings
        self._watches: dict[str, Watch] = {}
        self._has_found_all = False
        self._sweep_at = 0.0

    @property
    def members(self) -> list[Member]:
        return [watch.member for watch in self._watches.values()]

    @property
    def is_known(self) -> bool:
        """Whether all actors have reported. Until then a serving replica could look unready."""
        return self._has_found_all and not any(w.is_unknown for w in self._watches.values())

    def look(self) -> None:
        """Update every actor's status, and kill those that are lost or drained."""
        self._find_actors()
        for watch in list(self._watches.values()):
            if cause := watch.check():
                self._kill(watch, cause)
        # Read nodes after the groups, so that no group is seen on a node that joined in between.
        self.nodes = self._read_nodes()
        self._mind_nodes()
        if self._has_found_all and time.monotonic() > self._sweep_at:
            self._sweep_at = time.monotonic() + _SWEEP_SECONDS
            for name in groups.remove_strays("replica-", self._watches):
                log.warning("removed a placement group that had no actor", group=name)

    def start(self, post: Post) -> None:
        if post.name not in self._watches:
            log.info("starting an actor", actor=post.name)
            self._watches[post.name] = Watch(self._settings, post.name, post)

    def start_replica(self, pool: Pool, *, is_on_trial: bool) -> None:
        index = next(i for i in count() if replica_name(pool, i) not in self._watches)
        self.start(Post(replica_name(pool, index), "replica", index, pool, is_on_trial))

    def retire(self, member: Member, cause: str) -> None:
        if member.state == "draining" or (watch := self._watches.get(member.name)) is None:
            return
        if member.state == "waiting" or member.has_crashed:
            self._kill(watch, cause)
        else:
            log.info("draining an actor", actor=member.name, cause=cause)
            watch.retire()

    def place(self) -> None:
        """Advance the placement of each actor that is not created yet."""
        patience = self._settings.workers.patience
        unmade = [watch for watch in self._watches.values() if watch.actor is None]
        # A reservation could take the hosts that a group is pinned to.
        is_pinning = any(watch.placement.pinned for watch in self._watches.values())
        for watch in unmade:
            placement = watch.placement
            try:
                placement.seek(self.nodes, patience, may_reserve=not is_pinning)
                watch.launch(self.nodes)
            except ValueError as error:
                watch.member.crash(f"Ray refuses the replica: {error}")
            if placement.pinned:
                is_pinning, self.nodes = True, self._without_ours(self.nodes)
                for other in unmade:
                    other.placement.unreserve()

    def stand_down(self) -> None:
        """Forget all actors, and release the reservations, which the new leader can't see."""
        for watch in self._watches.values():
            watch.placement.unreserve()
        self._watches.clear()
        self._has_found_all, self._sweep_at = False, 0

    def _find_actors(self) -> None:
        names = {name for name in ray.util.list_named_actors() if name.startswith(PREFIXES)}
        for name, watch in list(self._watches.items()):
            if watch.actor and name not in names:
                watch.check()
                if not watch.member.has_crashed:
                    self._kill(watch, "its actor is gone")
        strangers = names - self._watches.keys()
        self._has_found_all = len(strangers) <= _ADOPTED_A_ROUND
        for name in islice(strangers, _ADOPTED_A_ROUND):
            with suppress(ValueError):  # It has ended since the listing.
                self._watches[name] = Watch(self._settings, name, None, ray.get_actor(name))

    def _mind_nodes(self) -> None:
        alive = {node.id for node in self.nodes}
        draining = {node.id for node in self.nodes if node.is_draining}
        for watch in list(self._watches.values()):
            if not alive.issuperset(watch.member.holds):
                self._kill(watch, "one of its hosts is lost")
            elif watch.node_ids & draining:
                self.retire(watch.member, "Ray is draining its node")

    def _read_nodes(self) -> list[nodes.Node]:
        reserved = _sum(watch.placement.reserved() for watch in self._watches.values())
        cluster = (replace(n, free=reserved[n.id] + Counter(n.free)) for n in nodes.read_nodes())
        return self._without_ours(cluster)

    def _without_ours(self, cluster: Iterable[nodes.Node]) -> list[nodes.Node]:
        """Subtract what our groups hold, because Ray's free resources lag behind new placements."""
        ours = _sum(w.member.holds or w.placement.pinned for w in self._watches.values())

        def free(node: nodes.Node) -> nodes.Resources:
            return {
                k: min(n, node.total.get(k, 0) - ours[node.id][k]) for k, n in node.free.items()
            }

        return [replace(node, free=free(node)) for node in cluster]

    def _kill(self, watch: Watch, cause: str) -> None:
        log.info("ending an actor", actor=watch.member.name, cause=cause)
        del self._watches[watch.member.name]
        watch.kill()


def _sum(holdings: Iterable[groups.Holdings]) -> dict[str, Counter[str]]:
    total: dict[str, Counter[str]] = defaultdict(Counter)
    for held in holdings:
        for node_id, resources in held.items():
            total[node_id].update(resources)
    return total
