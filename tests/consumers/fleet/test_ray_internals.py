"""The private calls that the fleet makes still work on the installed Ray."""

import pytest

from queue_service.consumers.fleet.ray_internals import tpu_head_resource
from tests.support.cluster import eventually, open_cluster

INTERNALS = "__import__('importlib').import_module('queue_service.consumers.fleet.ray_internals')"


@pytest.mark.parametrize(
    ("kind", "topology", "resource"),
    [("TPU-V6E", "4x4", "TPU-v6e-16-head"), ("TPU-V4", "2x2x2", "TPU-v4-16-head")],
)
def test_the_head_resource_of_a_slice(kind, topology, resource):
    assert tpu_head_resource(kind, topology) == resource


def test_free_resources_and_draining_are_reported_by_node(tmp_path_factory):
    with open_cluster(tmp_path_factory.mktemp("ray")) as cluster:
        cluster.add_gpus("spot", "L4", 2)
        cluster.wait()
        node = cluster.nodes()["spot"]

        def free_gpus():
            return cluster.ask(f"{INTERNALS}.free_resources()").get(node, {}).get("GPU")

        def draining():
            return cluster.ask(f"list({INTERNALS}.draining_node_ids())")

        eventually(lambda: free_gpus() == 2)
        # The group also keeps the node alive while it drains.
        cluster.ask("ray.util.placement_group([{'GPU': 1}], lifetime='detached').wait(30)")
        eventually(lambda: free_gpus() == 1)
        assert draining() == []
        cluster.drain("spot")
        eventually(lambda: draining() == [node])
