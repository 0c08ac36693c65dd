"""The fleet on a real Ray cluster with two declared TPU v6e 4x4 slices. No test leaves a group."""

import subprocess
import sys

import pytest

from queue_service.engines.simulated import expected_text
from tests.support.cluster import eventually, open_cluster
from tests.support.deployment import Deployment, pool
from tests.support.service import ENDLESS

pytestmark = [
    pytest.mark.long,
    pytest.mark.timeout(300),
    pytest.mark.usefixtures("no_group_is_left"),
]

SLICE = {"type": "TPU-V6E", "topology": "4x4"}
WHOLE = [[f"{name}-{host}" for host in range(4)] for name in ("east", "west")]
MODELS = [
    pool("chat", SLICE, most=3),
    pool("single", SLICE),
    pool("broken", SLICE, faults={"start_error": "The model does not fit."}),
    pool("small", {"type": "TPU-V6E", "topology": "2x2"}),
    pool("chips", {"type": "TPU-V6E", "count": 4}),
]
# What a `workers` leaves that is killed between making a group and making its actor.
STRAY = """
import sys, ray
ray.init(sys.argv[1], namespace=sys.argv[2])
ray.util.placement_group([{"TPU": 4}], name="replica-gone-0badc0de-0", lifetime="detached").wait(60)
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with open_cluster(tmp_path_factory.mktemp("slices")) as opened:
        yield opened


@pytest.fixture(scope="module")
def deployment(new_document, cluster, tmp_path_factory):
    document = new_document(models=MODELS, default_model="chat", workers={"lease": 4, "drain": 0.5})
    made = Deployment(document, cluster, tmp_path_factory.mktemp("workers"))
    made.start_workers()
    yield made
    made.close()


def held_slices(cluster):
    return sorted(cluster.hosts_of(g) for g in cluster.groups() if g["state"] == "CREATED")


def test_two_slices_that_come_up_together_are_each_given_whole(cluster, deployment):
    for _ in range(2):
        deployment.client.submit("Hi", **ENDLESS)
    deployment.blocked("chat", "No node has the accelerator TPU-V6E 4x4")
    eventually(lambda: [group["state"] for group in cluster.groups()] == ["PENDING"] * 2)
    # Enough for one reservation, and for no replica.
    for name in ("east", "west"):
        cluster.add_slice(name, hosts=[0, 1])
    [scattered] = eventually(lambda: held_slices(cluster))
    assert sorted(scattered) == ["east-0", "east-1", "west-0", "west-1"]
    for name in ("east", "west"):
        cluster.add_slice(name, hosts=[2, 3])
    deployment.ready(2)
    assert (held_slices(cluster), len(cluster.groups())) == (WHOLE, 2)


def test_two_slices_are_held_at_once_and_a_killed_workers_leaves_no_reservation(
    cluster, deployment
):
    for _ in range(3):
        deployment.client.submit("Hi", **ENDLESS)
    replicas = deployment.ready(2)
    assert held_slices(cluster) == WHOLE
    assert {cluster.node_of(replica["pid"]) for replica in replicas} == {"east-0", "west-0"}
    [reservation] = eventually(lambda: [g for g in cluster.groups() if g["state"] == "PENDING"])
    assert (reservation["name"], reservation["bundles"]["0"]["TPU-v6e-16-head"]) == ("", 1)

    deployment.processes[-1].kill()
    eventually(lambda: len(cluster.groups()) == 2)
    assert {b["TPU"] for group in cluster.groups() for b in group["bundles"].values()} == {4}
    deployment.restart_workers()
    eventually(lambda: len(cluster.groups()) == 3)
    assert [r["pid"] for r in deployment.ready(2)] == [r["pid"] for r in replicas]


def test_a_new_leader_removes_a_group_that_has_no_actor(cluster, deployment):
    deployment.processes[-1].kill()
    ray = deployment.document["ray"]
    command = [sys.executable, "-c", STRAY, ray["address"], ray["namespace"]]
    subprocess.run(command, env=deployment.env, check=True)
    assert len(cluster.groups()) == 1
    leader = deployment.restart_workers()
    eventually(lambda: "removed a placement group" in leader.log())


def test_a_replica_of_one_host_takes_no_part_of_a_larger_slice(cluster, deployment):
    for model in ("small", "chips"):
        deployment.client.submit("Hi", model=model)
    for model in ("small", "chips"):
        deployment.blocked(model, "ray.io/tpu-topology=4x4")
    assert [group["state"] for group in cluster.groups()] == ["PENDING"] * 2


def test_a_failed_start_gives_the_slice_back(cluster, deployment):
    handle = deployment.client.submit("Hi", model="broken")
    deployment.blocked("broken", "The model does not fit.")
    eventually(lambda: cluster.groups() == [])
    assert (handle.status().status, handle.status().attempts) == ("queued", 0)


def test_a_lost_host_replaces_the_slice(cluster, deployment):
    body = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 800, "ignore_eos": True}
    handle = deployment.client.submit(body | {"model": "single"})
    eventually(lambda: handle.status().status == "running")
    [first] = held_slices(cluster)
    cluster.kill(first[2])
    eventually(lambda: held_slices(cluster) == [each for each in WHOLE if each != first])
    assert (handle.result(90).text, handle.status().attempts) == (expected_text(body), 2)


def test_a_slice_is_taken_once_its_last_host_has_joined_and_its_reservation_goes(
    cluster, deployment
):
    [missing] = {host for hosts in WHOLE for host in hosts} - cluster.nodes().keys()
    for _ in range(2):
        deployment.client.submit("Hi", **ENDLESS)
    deployment.ready(1)
    deployment.blocked("chat", "held by replicas of chat")
    assert sorted(group["state"] for group in cluster.groups()) == ["CREATED", "PENDING"]
    cluster.add_slice(missing[:4], hosts=[2])
    deployment.ready(2)
    assert (held_slices(cluster), len(cluster.groups())) == (WHOLE, 2)
