"""The only uses of Ray's private members: three facts for which it has no public call.

Ray's own libraries use the same calls. `pyproject.toml` pins Ray's minor version, and
`tests/consumers/fleet/test_ray_internals.py` checks each call against it.
"""

from typing import cast

from ray._private import state
from ray._private.accelerators.tpu import infer_tpu_pod_type_from_topology


def free_resources() -> dict[str, dict[str, float]]:
    """Return each node's free resources, by node id. Ray's public call sums over all nodes."""
    free = state.available_resources_per_node()  # type: ignore[no-untyped-call]
    return cast(dict[str, dict[str, float]], free)


def draining_node_ids() -> set[str]:
    """Return the nodes that Ray is draining. `ray.nodes()` shows them only as alive."""
    return set(state.state.get_draining_nodes())


def tpu_head_resource(accelerator_type: str, topology: str) -> str:
    """Return the name of the resource that Ray gives to the first host of a TPU slice."""
    return f"TPU-{infer_tpu_pod_type_from_topology(topology, accelerator_type)}-head"
