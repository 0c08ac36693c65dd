"""The registry of our named Ray actors. They are detached, and outlive this process."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from itertools import count, islice
from typing import Any

import ray
import structlog

from queue_service.consumers.fleet import nodes
from queue_service.consumers.fleet.actor_monitor import ActorMonitor
from queue_service.consumers.fleet.placement import Holdings, remove_orphans
from queue_service.consumers.fleet.state import ActorInfo
from queue_service.consumers.specs import PREFIXES, ActorSpec, Pool, replica_name
from queue_service.settings import Settings

_ADOPTED_PER_ROUND = 200
_SWEEP_SECONDS = 60

log = structlog.get_logger()


class ActorRegistry:
    """Starts, adopts, monitors and retires the fleet's actors."""

    def __init__(self, settings: Settings) -> None:
        self.nodes: list[nodes.Node] = []
        self.settings = settings
        self._monitors: dict[str, ActorMonitor] = {}
        self._has_found_all = False
        self._sweep_at = 0.0

    @property
    def members(self) -> list[ActorInfo]:
        return [monitor.member for monitor in self._monitors.values()]

    @property
    def is_known(self) -> bool:
        """Whether all actors have reported. Until then a serving replica could look unready."""
        return self._has_found_all and not any(w.is_unknown for w in self._monitors.values())

    def refresh(self) -> None:
        """Update every actor's status, and kill those that are lost or drained."""
        self._find_actors()
        for monitor in list(self._monitors.values()):
            if cause := monitor.check():
                self._kill(monitor, cause)
        # Read nodes after the groups, so that no group is seen on a node that joined in between.
        self.nodes = self._read_nodes()
        self._check_nodes()
        if self._has_found_all and time.monotonic() > self._sweep_at:
            self._sweep_at = time.monotonic() + _SWEEP_SECONDS
            for name in remove_orphans("replica-", self._monitors):
                log.warning("removed a placement group that had no actor", group=name)

    def ping(self, idle_seconds: float) -> "list[Future[Any]]":
        """Ping the actors. If all are steady, do so with long polls, and return their replies."""
        monitors = self._monitors.values()
        if idle_seconds and all(monitor.is_steady for monitor in monitors):
            return [monitor.ping_after(idle_seconds) for monitor in monitors]
        for monitor in monitors:
            monitor.ping()
        return []

    def start(self, spec: ActorSpec) -> None:
        if spec.name not in self._monitors:
            log.info("starting an actor", actor=spec.name)
            self._monitors[spec.name] = ActorMonitor(self.settings, spec.name, spec)

    def start_replica(self, pool: Pool, *, is_on_trial: bool) -> None:
        index = next(i for i in count() if replica_name(pool, i) not in self._monitors)
        self.start(ActorSpec(replica_name(pool, index), "replica", index, pool, is_on_trial))

    def retire(self, member: ActorInfo, cause: str) -> None:
        if member.state == "draining" or (monitor := self._monitors.get(member.name)) is None:
            return
        if member.state == "waiting" or member.has_crashed:
            self._kill(monitor, cause)
        else:
            log.info("draining an actor", actor=member.name, cause=cause)
            monitor.retire()

    def place(self) -> None:
        """Advance the placement of each actor that is not created yet."""
        patience = self.settings.workers.patience
        uncreated = [monitor for monitor in self._monitors.values() if monitor.actor is None]
        # A reservation could take the hosts that a group is pinned to.
        is_pinning = any(monitor.placement.pinned for monitor in self._monitors.values())
        for monitor in uncreated:
            placement = monitor.placement
            try:
                placement.seek(self.nodes, patience, may_reserve=not is_pinning)
                monitor.launch(self.nodes)
            except ValueError as error:
                monitor.member.crash(f"Ray refuses the replica: {error}")
            if placement.pinned:
                is_pinning, self.nodes = True, self._without_ours(self.nodes)
                for other in uncreated:
                    other.placement.unreserve()

    def stand_down(self) -> None:
        """Forget all actors, and release the reservations, which the new leader can't see."""
        for monitor in self._monitors.values():
            monitor.placement.unreserve()
        self._monitors.clear()
        self._has_found_all, self._sweep_at = False, 0

    def _find_actors(self) -> None:
        names = {name for name in ray.util.list_named_actors() if name.startswith(PREFIXES)}
        for name, monitor in list(self._monitors.items()):
            if monitor.actor and name not in names:
                monitor.check()
                if not monitor.member.has_crashed:
                    self._kill(monitor, "its actor is gone")
        unknown = names - self._monitors.keys()
        self._has_found_all = len(unknown) <= _ADOPTED_PER_ROUND
        for name in islice(unknown, _ADOPTED_PER_ROUND):
            with suppress(ValueError):  # It has ended since the listing.
                self._monitors[name] = ActorMonitor(self.settings, name, None, ray.get_actor(name))

    def _check_nodes(self) -> None:
        alive = {node.id for node in self.nodes}
        draining = {node.id for node in self.nodes if node.is_draining}
        for monitor in list(self._monitors.values()):
            if not alive.issuperset(monitor.member.holds):
                self._kill(monitor, "one of its hosts is lost")
            elif monitor.node_ids & draining:
                self.retire(monitor.member, "Ray is draining its node")

    def _read_nodes(self) -> list[nodes.Node]:
        reserved = _sum(monitor.placement.reserved() for monitor in self._monitors.values())
        cluster = (replace(n, free=reserved[n.id] + Counter(n.free)) for n in nodes.read_nodes())
        return self._without_ours(cluster)

    def _without_ours(self, cluster: Iterable[nodes.Node]) -> list[nodes.Node]:
        """Subtract what our groups hold, because Ray's free resources lag behind new placements."""
        ours = _sum(w.member.holds or w.placement.pinned for w in self._monitors.values())

        def free(node: nodes.Node) -> nodes.Resources:
            return {
                k: min(n, node.total.get(k, 0) - ours[node.id][k]) for k, n in node.free.items()
            }

        return [replace(node, free=free(node)) for node in cluster]

    def _kill(self, monitor: ActorMonitor, cause: str) -> None:
        log.info("ending an actor", actor=monitor.member.name, cause=cause)
        del self._monitors[monitor.member.name]
        monitor.kill()


def _sum(holdings: Iterable[Holdings]) -> dict[str, Counter[str]]:
    total: dict[str, Counter[str]] = defaultdict(Counter)
    for held in holdings:
        for node_id, resources in held.items():
            total[node_id].update(resources)
    return total
