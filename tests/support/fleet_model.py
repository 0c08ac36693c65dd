"""The reconciler on fake nodes and a fake clock, so that an hour takes a moment."""

import itertools
from collections import Counter
from dataclasses import replace
from unittest.mock import patch

from queue_service.consumers import specs
from queue_service.consumers.fleet import nodes, reconciler
from queue_service.consumers.fleet.state import ActorInfo
from queue_service.ledger.stats.demand import Demand
from queue_service.settings import parse_settings

ROUND_SECONDS, DRAIN_SECONDS = 2, 4
_LOADING = ("starting", "failed")


class World:
    """A fake actor registry. It places actors in request order, where they fit."""

    is_known = True

    def __init__(self, cluster, *models):
        self.nodes, self.now = cluster, 0
        self.broken = set()
        """The revisions that can't start."""
        self._pools, self._since, self._numbers = {}, {}, itertools.count()
        self.restart(*models)

    def restart(self, *models):
        """A new `workers`, which doesn't know the pool of a replica that has no node."""
        with patch.object(reconciler, "ActorRegistry", lambda _: self):
            self._fleet = reconciler.Reconciler(parse_settings({"models": list(models)}))
        for member in self.members:
            member.pool = None if member.state == "waiting" else member.pool

    def run(self, seconds, **queued):
        """Returns for how many seconds each model had a ready replica."""
        demands = {model: Demand(queued=count) for model, count in queued.items()}
        served = Counter()
        with (
            patch.object(reconciler, "time", self),
            patch.object(nodes, "are_nodes_coming", lambda: False),
        ):
            for _ in range(seconds // ROUND_SECONDS):
                self.now += ROUND_SECONDS
                self.plans = self._fleet.reconcile(demands)
                ready = {member.model for member in self.members if member.state == "ready"}
                served.update(dict.fromkeys(ready, ROUND_SECONDS))
        return served

    def ready(self):
        """The model, revision and node of each ready replica."""
        ready = (member for member in self.members if member.state == "ready")
        return sorted((m.model, m.pool.model.revision, *m.holds) for m in ready)

    @property
    def members(self):
        return list(self._pools)

    def monotonic(self):
        return self.now

    def refresh(self):
        for member in self.members:
            pool, age = self._pools[member], self.now - self._since[member]
            if member.state == "draining" and age >= DRAIN_SECONDS:
                self._remove(member)
            elif member.state == "waiting":
                self._seek(member, pool)
            elif member.state in _LOADING and age >= pool.model.engine.args.start_seconds:
                self._start(member, pool)

    def start_replica(self, pool, is_on_trial):
        known = {"model": pool.model.name, "version": pool.version, "pool": pool}
        name = specs.replica_name(pool, next(self._numbers))
        member = ActorInfo(name=name, created_at=self.now, **known)
        self._pools[member], self._since[member] = pool, self.now

    def retire(self, member, cause):
        if member.state == "waiting":
            self._remove(member)
        elif member.state != "draining":
            member.state, self._since[member] = "draining", self.now

    def start(self, spec):
        pass

    def place(self):
        pass

    def _seek(self, member, pool):
        if wanted := pool.model.accelerator:
            needs = nodes.needs(wanted)
            free = [n for n in nodes.suitable(wanted, self.nodes) if nodes.covers(n.free, needs)]
            if len(free) < wanted.hosts:
                return
            member.holds = {node.id: {"GPU": wanted.per_host} for node in free[: wanted.hosts]}
            self._shift(member, -1)
        member.state, member.pool = "starting", pool
        member.placed_at = self._since[member] = self.now

    def _start(self, member, pool):
        if pool.model.revision in self.broken:
            member.state, member.error, self._since[member] = "failed", "It is broken.", self.now
            member.failed_starts += 1
        else:
            member.state, member.error, member.ready_at = "ready", None, self.now
            member.failed_starts = 0

    def _remove(self, member):
        del self._pools[member]
        self._shift(member, 1)

    def _shift(self, member, sign):
        self.nodes = [
            replace(n, free=n.free | {"GPU": n.free["GPU"] + sign * member.holds[n.id]["GPU"]})
            if n.id in member.holds
            else n
            for n in self.nodes
        ]
