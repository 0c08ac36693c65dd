"""A replica on several hosts: its placement group, and the weights on each. Needs Ray."""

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
from queue_service.engines.weights import Wanted, Weights, WeightsError


@dataclass(frozen=True, slots=True)
class Hosts:
    group: PlacementGroup
    others: dict[int, str]
    """One bundle on each host but this one, with the host's name."""
    environment: dict[str, str]
    """For the launcher."""

    async def provide(self, wanted: Wanted) -> Weights:
        """The same weights on every host. A branch may move, so this host decides the commit."""
        if wanted.is_on_hub:
            wanted = replace(wanted, revision=await downloads.resolve_commit(wanted))
        here, *others = await self._provide_everywhere(wanted)
        if here.format and any(there.format != here.format for there in others):
            here, *others = await self._provide_everywhere(replace(wanted, formats=(here.format,)))
        for host, there in zip(self.others.values(), others, strict=True):
            # vLLM sends its workers the path that it was given.
            if there != here:
                raise WeightsError(
                    f"Every host needs the same weights at one path. This one has {here.version} "
                    f"in {here.folder}, and the host {host} has {there.version} in {there.folder}."
                )
        return here

    async def _provide_everywhere(self, wanted: Wanted) -> list[Weights]:
        tasks = [self._send(wanted, bundle) for bundle in self.others]
        waits = (downloads.provide(wanted), *map(_receive, self.others.values(), tasks))
        try:
            # One host's failure must not cost the others what they have half downloaded.
            outcomes = await asyncio.gather(*waits, return_exceptions=True)
        except asyncio.CancelledError:
            for task in tasks:
                ray.cancel(task, force=True)
            raise
        for outcome in outcomes:
            if isinstance(outcome, BaseException):
                raise outcome
        return [outcome for outcome in outcomes if isinstance(outcome, Weights)]

    def _send(self, wanted: Wanted, bundle: int) -> "ray.ObjectRef[Weights | str]":
        place = PlacementGroupSchedulingStrategy(self.group, bundle)
        # One call, so that no idle worker stays on the host.
        task = ray.remote(num_cpus=0, max_retries=0, max_calls=1)(_provide_there)
        return task.options(scheduling_strategy=place).remote(wanted)


def find_hosts() -> Hosts:
    """Those of the actor that this runs in. It blocks."""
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
    return Hosts(group, others, environment)


def _provide_there(wanted: Wanted) -> Weights | str:
    try:
        return asyncio.run(downloads.provide(wanted))
    except WeightsError as error:
        return str(error)


async def _receive(host: str, task: "ray.ObjectRef[Weights | str]") -> Weights:
    try:
        outcome: Weights | str = await task
    except RayError as error:
        raise WeightsError(f"The host {host} gave no weights: {type(error).__name__}.") from None
    if isinstance(outcome, str):
        raise WeightsError(f"On the host {host}: {outcome}")
    return outcome
