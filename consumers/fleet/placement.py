"""Placement groups. Every replica with an accelerator has one, under its own name.

A single-host group is simply requested. A multi-host group is pinned to hosts that we choose,
because Ray would scatter a replica's GPUs over any number of nodes, and reserve a TPU slice that is
already in use. While no hosts are free, a *reservation* shows the autoscaler what is needed. It may
land across several slices, so it is never used, and whatever it holds counts as free.

A group is detached, like its actor. A reservation is not, and so ends with this process.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, cast

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.tpu import slice_placement_group

from queue_service.consumers.fleet import nodes, ray_internals
from queue_service.consumers.fleet.nodes import Node, Resources
from queue_service.settings.accelerators import Accelerator

_PINNED_SECONDS = 10
"""Pinned hosts that Ray has not granted within this time were taken by other work."""

Holdings = dict[str, Resources]


class Placement:
    """Acquires and holds one replica's placement group."""

    def __init__(self, name: str, accelerator: Accelerator | None) -> None:
        """Without an accelerator, adopt the existing group of this name, if any."""
        self.group = None if accelerator else _find(name)
        self.pinned: Holdings = {}
        """The chosen hosts, until Ray has granted them."""
        self._name, self._accelerator = name, accelerator
        self._pinned_at = 0.0
        self._reservation: PlacementGroup | None = None
        self._incomplete_since: dict[str, float] = {}
        self._excluded: set[str] = set()

    @property
    def is_stale(self) -> bool:
        return bool(self.pinned) and time.monotonic() > self._pinned_at + _PINNED_SECONDS

    def holdings(self) -> Holdings:
        """Return the group's resources by node. Empty until the whole group is placed."""
        if found := _holdings(self.group):
            self.pinned = {}
        return found

    def reserved(self) -> Holdings:
        return _holdings(self._reservation)

    def seek(self, cluster: Sequence[Node], patience: float, *, may_reserve: bool) -> None:
        """Request the group if possible, or else a reservation."""
        accelerator = self._accelerator
        if self.group or accelerator is None:
            return
        if accelerator.hosts == 1:
            self._create(accelerator, [])
        elif hosts := _free_hosts(accelerator, cluster):
            self._create(accelerator, hosts)
            self.pinned = dict.fromkeys((host.id for host in hosts), nodes.needs(accelerator))
            self._pinned_at = time.monotonic()
        elif may_reserve:
            self._exclude_broken_slices(accelerator, cluster, patience)
            self._reservation = self._reservation or _reservation(accelerator, self._excluded)

    def unreserve(self) -> None:
        if self._reservation:
            ray.util.remove_placement_group(self._reservation)
            self._reservation = None

    def release(self) -> None:
        self.unreserve()
        if self.group:
            ray.util.remove_placement_group(self.group)
            self.group, self.pinned = None, {}

    def _create(self, accelerator: Accelerator, hosts: Sequence[Node]) -> None:
        _remove(self._name)
        self.group = _group(accelerator, hosts, name=self._name, lifetime="detached")

    def _exclude_broken_slices(
        self, accelerator: Accelerator, cluster: Sequence[Node], patience: float
    ) -> None:
        """Keep the reservation off slices that stay incomplete. A slice's hosts join one by one."""
        now, seen = time.monotonic(), self._incomplete_since
        whole = {node.id for site in nodes.sites(accelerator, cluster) for node in site}
        rest = (node for node in nodes.suitable(accelerator, cluster) if node.id not in whole)
        names = {node.labels[nodes.SLICE] for node in rest if nodes.SLICE in node.labels}
        self._incomplete_since = {name: seen.get(name, now) for name in names}
        broken = {name for name in names if now > self._incomplete_since[name] + patience}
        if broken != self._excluded:
            self._excluded = broken
            self.unreserve()


def remove_orphans(prefix: str, wanted: Collection[str]) -> list[str]:
    """Remove groups whose `workers` was killed before it created their actors."""
    live = {g["name"] for g in ray.util.placement_group_table().values() if g["state"] != "REMOVED"}
    return [name for name in live - set(wanted) if name.startswith(prefix) and _remove(name)]


def _group(accelerator: Accelerator, hosts: Sequence[Node], **options: Any) -> PlacementGroup:
    bundle, selector = nodes.needs(accelerator), nodes.selector(accelerator)
    if accelerator.topology:
        chosen = {nodes.SLICE: hosts[0].labels[nodes.SLICE]} if hosts else {}
        whole = slice_placement_group(
            accelerator.topology,
            accelerator.type,
            resources_per_bundle={"CPU": 0} | bundle,
            tpu_resource_per_chip=1,
            bundle_label_selector=[selector | chosen] * accelerator.hosts,
            **options,
        )
        return cast(PlacementGroup, whole.placement_group)
    bundles, selectors = [bundle], [selector]
    if hosts:
        # vLLM wants one bundle a GPU. The first on each host holds the rest of what it needs.
        one = {"GPU": 1.0} | nodes.of_type(accelerator)
        bundles = [bundle | one, *[one] * (accelerator.per_host - 1)] * len(hosts)
        selectors = [{nodes.NODE_ID: h.id} for h in hosts for _ in range(accelerator.per_host)]
    return _ask_for(bundles, selectors, **options)


def _reservation(accelerator: Accelerator, excluded: Collection[str]) -> PlacementGroup:
    # One bundle a host, also for a slice: KubeRay rounds a request for fewer hosts down to none.
    bundles, selector = [nodes.needs(accelerator)] * accelerator.hosts, nodes.selector(accelerator)
    if accelerator.topology:
        head = ray_internals.tpu_head_resource(accelerator.type or "", accelerator.topology)
        bundles[0] = bundles[0] | {head: 1}
        selector = ({nodes.SLICE: f"!in({','.join(excluded)})"} if excluded else {}) | selector
    return _ask_for(bundles, [selector] * len(bundles), strategy="STRICT_SPREAD")


def _ask_for(
    bundles: Sequence[Resources], selectors: Sequence[Mapping[str, str]], **options: Any
) -> PlacementGroup:
    group = ray.util.placement_group(bundles, bundle_label_selector=selectors, **options)
    return cast(PlacementGroup, group)


def _free_hosts(accelerator: Accelerator, cluster: Sequence[Node]) -> list[Node]:
    wanted = nodes.needs(accelerator)
    for site in nodes.sites(accelerator, cluster):
        if len(free := [n for n in site if nodes.covers(n.free, wanted)]) >= accelerator.hosts:
            return free[: accelerator.hosts]
    return []


def _holdings(group: PlacementGroup | None) -> Holdings:
    """Return a group's resources by node. The bundles of a lost node have an empty id."""
    table: Mapping[str, Any] = ray.util.placement_group_table(group) if group else {}
    if table.get("state") not in ("CREATED", "RESCHEDULING"):
        return {}
    held: dict[str, Counter[str]] = defaultdict(Counter)
    for index, node_id in table["bundles_to_node_id"].items():
        held[node_id].update(table["bundles"][index])
    return dict(held)


def _find(name: str) -> PlacementGroup | None:
    """Look up a group by name, in our namespace only."""
    with suppress(ValueError):
        return cast(PlacementGroup, ray.util.get_placement_group(name))
    return None


def _remove(name: str) -> bool:
    if group := _find(name):
        ray.util.remove_placement_group(group)
    return group is not None
