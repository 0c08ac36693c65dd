"""vLLM's own Ray executor, in the placement group that the fleet makes for two hosts."""

import contextlib

import psutil
import pytest

from tests.real_vllm import official
from tests.real_vllm.counting import count_through
from tests.support.attempts import is_alive
from tests.support.cluster import eventually, open_cluster
from tests.support.deployment import Deployment


@pytest.fixture
def cluster(settings, tmp_path):
    official.needs_no_device()
    with open_cluster(tmp_path) as opened:
        for name in "ab":
            opened.add_gpus(name, "L4", 1)
        opened.wait()
        yield opened


@pytest.fixture
def deployment(cluster, settings, new_document, tmp_path):
    model = settings(accelerator={"type": "L4", "count": 2, "hosts": 2})
    entry = model.model_dump(mode="json", exclude_unset=True)
    document = new_document(models=[entry], workers={"checkpoint": 0.2, "lease": 20})
    with contextlib.closing(Deployment(document, cluster, tmp_path)) as made:
        made.start_workers()
        yield made


def test_vllm_fills_the_replicas_group_again_after_a_death_and_leaves_nothing(cluster, deployment):
    def replica():
        return official.ready_replica(deployment.service)["pid"]

    def workers():
        actors = cluster.ask("list(ray._private.state.actors().values())")
        alive = (a for a in actors if a["State"] == "ALIVE" and "RayWorker" in a["ActorClassName"])
        found = [(cluster.node_of(actor["Pid"]), actor["Pid"]) for actor in alive]
        assert sorted(node for node, _ in found) == ["a", "b"]
        return dict(found)

    home = cluster.node_of(replica())
    [group], first = cluster.groups(), workers()
    [far] = (psutil.Process(pid) for node, pid in first.items() if node != home)
    count_through(deployment.client, far.kill, replica)
    assert not any(map(is_alive, first.values()))
    assert [g["placement_group_id"] for g in cluster.groups()] == [group["placement_group_id"]]

    process_tree = [
        *workers().values(),
        *(process.pid for process in official.process_tree(replica())),
    ]
    psutil.Process(replica()).kill()
    eventually(lambda: not any(map(is_alive, process_tree)))
