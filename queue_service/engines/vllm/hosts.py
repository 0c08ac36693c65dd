"""Prepare a replica that spans several hosts. Importing this module requires Ray."""

import asyncio
import os
from dataclasses import dataclass, replace

import ray
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from queue_service.engines import downloads
from queue_service.engines.protocol import EngineDeadError
from queue_service.engines.vllm import launcher
from queue_service.engines.weights import Weights, WeightsError, WeightsSpec


@dataclass(frozen=True, slots=True)
class ReplicaHosts:
    """The hosts in a replica's placement group."""

    group: PlacementGroup
    others: dict[int, str]
    """For each other host, the index of one of its bundles, and its name."""
    environment: dict[str, str]
    """The variables that tell `launcher.py` how to join Ray and the group."""

    async def provide(self, spec: WeightsSpec) -> Weights:
        """Put the same weights on all hosts. This host picks the commit, as a branch may move."""
        if spec.is_on_hub:
            spec = replace(spec, revision=await downloads.resolve_commit(spec))
        local, *others = await self._provide_everywhere(spec)
        if local.format and any(remote.format != local.format for remote in others):
            local, *others = await self._provide_everywhere(replace(spec, formats=(local.format,)))
        for host, remote in zip(self.others.values(), others, strict=True):
            # vLLM sends its workers the path that it was given.
            if remote != local:
                raise WeightsError(
                    f"Every host needs the same weights at one path. This one has {local.version} "
                    f"in {local.folder}, and the host {host} has {remote.version} in "
                    f"{remote.folder}."
                )
        return local

    async def _provide_everywhere(self, spec: WeightsSpec) -> list[Weights]:
        tasks = [self._send(spec, bundle) for bundle in self.others]
        waits = (downloads.provide(spec), *map(_receive, self.others.values(), tasks))
        try:
            # One host's failure must not cancel the others' partial downloads.
            outcomes = await asyncio.gather(*waits, return_exceptions=True)
        except asyncio.CancelledError:
            for task in tasks:
                ray.cancel(task, force=True)
            raise
        for outcome in outcomes:
            if isinstance(outcome, BaseException):
                raise outcome
        return [outcome for outcome in outcomes if isinstance(outcome, Weights)]

    def _send(self, spec: WeightsSpec, bundle: int) -> "ray.ObjectRef[Weights | str]":
        strategy = PlacementGroupSchedulingStrategy(self.group, bundle)
        # max_calls=1, so that no idle worker stays on the host.
        task = ray.remote(num_cpus=0, max_retries=0, max_calls=1)(_provide_on_host)
        return task.options(scheduling_strategy=strategy).remote(spec)


def find_hosts() -> ReplicaHosts:
    """Return the hosts of the current actor's placement group. This call blocks."""
    group = ray.util.get_current_placement_group() if ray.is_initialized() else None
    if group is None:
        raise EngineDeadError("A replica on several hosts must run in a placement group of Ray.")
    context = ray.get_runtime_context()
    nodes = ray.nodes()  # type: ignore[no-untyped-call]
    names = {node["NodeID"]: node["NodeManagerHostname"] for node in nodes}
    placed = ray.util.placement_group_table(group)["bundles_to_node_id"]
    bundles = {node: bundle for bundle, node in placed.items() if node != context.get_node_id()}
    address = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
    environment = {
        launcher.GROUP: group.id.hex(),
        "VLLM_HOST_IP": os.environ.get("VLLM_HOST_IP", address),
        launcher.NODE: address,
        "RAY_ADDRESS": context.gcs_address,
    }
    others = {bundle: names.get(node, "that was lost") for node, bundle in bundles.items()}
    return ReplicaHosts(group, others, environment)


def _provide_on_host(spec: WeightsSpec) -> Weights | str:
    try:
        return asyncio.run(downloads.provide(spec))
    except WeightsError as error:
        return str(error)


async def _receive(host: str, task: "ray.ObjectRef[Weights | str]") -> Weights:
    try:
        outcome: Weights | str = await task
    except RayError as error:
        raise WeightsError(
            f"The host {host} failed to get the weights: {type(error).__name__}."
        ) from None
    if isinstance(outcome, str):
        raise WeightsError(f"On the host {host}: {outcome}")
    return outcome
