"""Placement groups. Every replica with an accelerator has one, under its own name.

A group for one host is simply asked for. One for several is pinned to hosts that we choose: left to
itself, Ray scatters a replica's GPUs over any number of nodes, and reserves a TPU slice that is
already in use. While no hosts are free, a reservation shows the autoscaler what is wanted.

A group is detached, as its actor is. A reservation is not, and so ends with this process.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

import ray
from ray._private.accelerators.tpu import infer_tpu_pod_type_from_topology
from ray.util.placement_group import PlacementGroup
from ray.util.tpu import slice_placement_group

from queue_service.consumers.fleet import nodes
from queue_service.consumers.fleet.nodes import Node, Resources
from queue_service.settings.accelerators import Accelerator

_PINNED_SECONDS = 10
"""Hosts that were free when chosen, and aren't given by then, have gone to somebody else."""

Holdings = dict[str, Resources]


class Placement:
    """One replica's way to its accelerators."""

    def __init__(self, name: str, accelerator: Accelerator | None) -> None:
        """With no accelerator, it stands for the group that has the name, if there is one."""
        self.group = None if accelerator else _find(name)
        self.promised: Holdings = {}
        """What is set aside for it before its group is ready: chosen hosts, or a reservation's."""
        self._name, self._accelerator = name, accelerator
        self._reservation: PlacementGroup | None = None
        self._shunned: set[str] = set()
        self._since = time.monotonic()

    @property
    def is_pinning(self) -> bool:
        return self.group is not None and bool(self.promised)

    @property
    def is_stale(self) -> bool:
        return self.is_pinning and time.monotonic() > self._since + _PINNED_SECONDS

    def holdings(self) -> Holdings:
        """Empty until the whole group is placed."""
        if found := _holdings(self.group):
            self.promised = {}
        return found

    def seek(self, cluster: Sequence[Node], patience: float, *, may_reserve: bool) -> None:
        """Ask for the group, if that can be done now. `cluster` counts its own promise as free."""
        accelerator = self._accelerator
        if self.group or accelerator is None:
            return
        if accelerator.hosts == 1:
            self._create(accelerator, [])
        elif hosts := _free_hosts(accelerator, cluster, preferred=self.promised):
            self._create(accelerator, hosts)
            self.unreserve()
            self.promised = dict.fromkeys((host.id for host in hosts), nodes.needs(accelerator))
            self._since = time.monotonic()
        elif may_reserve:
            self._reserve(accelerator, cluster, patience)

    def look_at_reservation(self) -> None:
        if self._reservation and not self.promised:
            self.promised, self._since = _holdings(self._reservation), time.monotonic()

    def unreserve(self) -> None:
        if self._reservation:
            ray.util.remove_placement_group(self._reservation)
            self._reservation, self.promised = None, {}

    def release(self) -> None:
        self.unreserve()
        if self.group:
            ray.util.remove_placement_group(self.group)
            self.group, self.promised = None, {}

    def _create(self, accelerator: Accelerator, hosts: Sequence[Node]) -> None:
        _remove(self._name)
        self.group = _group(accelerator, hosts, name=self._name, lifetime="detached")

    def _reserve(self, accelerator: Accelerator, cluster: Sequence[Node], patience: float) -> None:
        # A slice's hosts join one by one. One that stays incomplete must not hold the reservation.
        here = [node for node in cluster if node.id in self.promised]
        if len(here) < len(self.promised) or (here and time.monotonic() > self._since + patience):
            self._shunned = {n.labels[nodes.SLICE] for n in here if nodes.SLICE in n.labels} | (
                self._shunned & {node.labels.get(nodes.SLICE, "") for node in cluster}
            )
            self.unreserve()
        if self._reservation is None:
            self._reservation = _reservation(accelerator, self._shunned)


def remove_strays(prefix: str, wanted: Collection[str]) -> list[str]:
    """Remove the groups of a `workers` that was killed before it had made their actors."""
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
        group: PlacementGroup = whole.placement_group
        return group
    bundles, selectors = [bundle], [selector]
    if hosts:
        # vLLM wants one bundle a GPU. The first on each host holds the rest of what it needs.
        one = {"GPU": 1.0} | nodes.of_type(accelerator)
        bundles = [bundle | one, *[one] * (accelerator.per_host - 1)] * len(hosts)
        selectors = [{nodes.NODE_ID: h.id} for h in hosts for _ in range(accelerator.per_host)]
    return ray.util.placement_group(bundles, bundle_label_selector=selectors, **options)


def _reservation(accelerator: Accelerator, shunned: Collection[str]) -> PlacementGroup:
    bundles, selector = [nodes.needs(accelerator)] * accelerator.hosts, accelerator.labels
    if accelerator.topology:
        # The chips keep it off a slice that is in use. The autoscaler brings the other hosts.
        pod = infer_tpu_pod_type_from_topology(accelerator.topology, accelerator.type or "")
        bundles = [{f"TPU-{pod}-head": 1, "TPU": accelerator.per_host}]
        selector = ({nodes.SLICE: f"!in({','.join(shunned)})"} if shunned else {}) | selector
    selectors = [selector] * len(bundles)
    return ray.util.placement_group(bundles, "STRICT_SPREAD", bundle_label_selector=selectors)


def _free_hosts(
    accelerator: Accelerator, cluster: Sequence[Node], preferred: Collection[str]
) -> list[Node]:
    wanted = nodes.needs(accelerator)
    sites = nodes.sites(accelerator, cluster)
    for site in sorted(sites, key=lambda site: site[0].id not in preferred):
        free = [node for node in site if nodes.covers(node.free, wanted)]
        if len(free) >= accelerator.hosts:
            return sorted(free, key=lambda node: node.id not in preferred)[: accelerator.hosts]
    return []


def _holdings(group: PlacementGroup | None) -> Holdings:
    """A group that has lost a node shows that node's bundles under no id."""
    table: Mapping[str, Any] = ray.util.placement_group_table(group) if group else {}
    if table.get("state") not in ("CREATED", "RESCHEDULING"):
        return {}
    held: dict[str, Counter[str]] = defaultdict(Counter)
    for index, node_id in table["bundles_to_node_id"].items():
        held[node_id].update(table["bundles"][index])
    return dict(held)


def _find(name: str) -> PlacementGroup | None:
    """Names are looked up in our namespace alone."""
    with suppress(ValueError):
        return ray.util.get_placement_group(name)
    return None


def _remove(name: str) -> bool:
    if group := _find(name):
        ray.util.remove_placement_group(group)
    return group is not None
