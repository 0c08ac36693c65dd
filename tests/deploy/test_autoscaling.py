"""Ray's own autoscaler reads the RayCluster and the fleet's demand, and scales groups from zero."""

import copy

import pytest
import ray
from ray.autoscaler._private.kuberay.autoscaling_config import (
    _derive_autoscaling_config_from_ray_cr,
)
from ray.autoscaler.v2.instance_manager.cloud_providers.kuberay.cloud_provider import (
    KubeRayProvider,
)
from ray.autoscaler.v2.instance_manager.config import AutoscalingConfig
from ray.autoscaler.v2.scheduler import ResourceDemandScheduler, SchedulingRequest
from ray.autoscaler.v2.utils import ResourceRequestUtil
from ray.core.generated.autoscaler_pb2 import GangResourceRequest
from ray.core.generated.common_pb2 import LABEL_OPERATOR_IN, LABEL_OPERATOR_NOT_IN

from queue_service.consumers.fleet import placement
from queue_service.settings.accelerators import Accelerator

APART = ResourceRequestUtil.PlacementConstraintType.ANTI_AFFINITY


class Kubernetes:
    """An API server that has the RayCluster and no pods, and notes the sizes that it is given."""

    def __init__(self, cluster):
        self.cluster, self.sizes = copy.deepcopy(cluster), {}
        self.cluster["metadata"]["resourceVersion"] = "1"
        for group in self.cluster["spec"]["workerGroupSpecs"]:
            group["replicas"] = group["minReplicas"]

    def get(self, path):
        pods = {"items": [], "metadata": {"resourceVersion": "1"}}
        return self.cluster if path.startswith("rayclusters") else pods

    def patch(self, _, changes, **__):
        for change in (each for each in changes if each["path"].endswith("/replicas")):
            group = self.cluster["spec"]["workerGroupSpecs"][int(change["path"].split("/")[3])]
            self.sizes[group["groupName"]] = change["value"]


def constraint(key, rule):
    values = rule.removeprefix("!").removeprefix("in(").removesuffix(")").split(",")
    return key, LABEL_OPERATOR_NOT_IN if rule.startswith("!") else LABEL_OPERATOR_IN, values


@pytest.fixture
def scale(monkeypatch):
    """The `replicas` that the autoscaler writes, when a pool wants some and there are no nodes."""
    asked = []

    def placement_group(bundles, strategy="PACK", *, bundle_label_selector, **_):
        spread = [(APART, f"group-{len(asked)}", "")] if strategy == "STRICT_SPREAD" else None
        requests = [
            ResourceRequestUtil.make(bundle, spread, [[constraint(*it) for it in labels.items()]])
            for bundle, labels in zip(bundles, bundle_label_selector, strict=True)
        ]
        asked.append(GangResourceRequest(requests=requests))

    def get_placement_group(name):
        raise ValueError(name)

    monkeypatch.setattr(ray.util, "placement_group", placement_group)
    monkeypatch.setattr(ray.util, "get_placement_group", get_placement_group)
    monkeypatch.setattr(ray, "init", None)  # Any other call would start a cluster.

    def sizes(cluster, accelerator, replicas=1):
        asked.clear()
        for _ in range(replicas):
            placement.Placement("replica", accelerator).seek([], patience=1, may_reserve=True)
        config = AutoscalingConfig(_derive_autoscaling_config_from_ray_cr(cluster), True)
        types = config.get_node_type_configs()
        request = SchedulingRequest(True, types, gang_resource_requests=asked)
        launches = ResourceDemandScheduler().schedule(request).to_launch
        pods = {each.instance_type: each.count for each in launches if each.instance_type != "cpu"}
        server = Kubernetes(cluster)
        provider = KubeRayProvider("ray", {"namespace": "ray"}, None, k8s_api_client=server)
        provider.launch(pods, "once")
        assert not provider.poll_errors()
        return server.sizes

    return sizes


@pytest.mark.parametrize(
    ("index", "group", "each"), [(0, "l4", 1), (1, "l4-spot", 1), (2, "h100", 2), (3, "v6e-4x4", 1)]
)
def test_each_pool_scales_its_own_group_with_room_for_a_rollout(
    scale, find, settings, index, group, each
):
    assert len(settings.models) == 4
    pool = settings.models[index]
    for replicas in (1, pool.replicas.max + 1):
        assert scale(find("RayCluster"), pool.accelerator, replicas) == {group: each * replicas}


def test_only_the_actors_without_accelerators_keep_nodes(find, settings):
    specs = find("RayCluster")["spec"]["workerGroupSpecs"]
    chosen = [group for group in specs if settings.ray.labels.items() <= group["labels"].items()]
    assert [group for group in specs if group["minReplicas"]] == chosen != []
    assert not any(pool.replicas.min for pool in settings.models)
    assert not any("replicas" in group for group in specs), "applying would undo the autoscaler"


@pytest.mark.parametrize("wanted", ["A100", {"type": "TPU-V6E", "count": 4}])
def test_a_pool_with_no_group_starts_none(scale, find, wanted):
    assert scale(find("RayCluster"), Accelerator.model_validate(wanted), replicas=4) == {}


@pytest.mark.parametrize(("index", "field"), [(0, "resources"), (1, "labels"), (3, "nodeSelector")])
def test_a_group_that_does_not_describe_itself_never_starts(scale, find, settings, index, field):
    cluster = copy.deepcopy(find("RayCluster"))
    for group in cluster["spec"]["workerGroupSpecs"]:
        (group if field in group else group["template"]["spec"]).pop(field, None)
    assert scale(cluster, settings.models[index].accelerator, replicas=4) == {}
