"""The fleet on a real Ray cluster of several nodes with declared GPUs. No test leaves a group."""

import psutil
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

MARKET = "ray.io/market-type"
LONG = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 500, "ignore_eos": True}
MODELS = [
    pool("chat", {"type": "L4", "labels": {MARKET: "spot"}}),
    pool("chat", {"type": "L4", "count": 2, "labels": {MARKET: "!spot"}}),
    pool("wide", {"type": "H100", "count": 4, "hosts": 2}),
    pool("absent", {"type": "B200"}),
    pool("broken", {"type": "L4"}, faults={"start_error": "No memory for the cache."}),
    pool("refused", {"type": "L4", "cpus": 0.00001}),
    pool("first", {"type": "A10G"}),
    pool("second", {"type": "A10G"}),
    pool("any-l4", {"type": "L4"}),
]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with open_cluster(tmp_path_factory.mktemp("gpus")) as opened:
        opened.add_gpus("spot", "L4", 2, {MARKET: "spot"})
        opened.add_gpus("steady", "L4", 2)
        opened.add_gpus("lone", "A10G", 1)
        for name in ("big-0", "big-1"):
            opened.add_gpus(name, "H100", 2)
        opened.wait()
        yield opened


@pytest.fixture(scope="module")
def deployment(new_document, cluster, tmp_path_factory):
    workers = {"lease": 4, "drain": 0.5, "patience": 2, "turn": 1}
    document = new_document(models=MODELS, default_model="chat", workers=workers)
    made = Deployment(document, cluster, tmp_path_factory.mktemp("workers"))
    made.start_workers()
    yield made
    made.close()


def test_two_pools_rise_from_zero_on_their_own_nodes_and_drain_one_queue(cluster, deployment):
    handles = [deployment.client.submit("Hi", **ENDLESS) for _ in range(2)]
    replicas = deployment.ready(2)
    eventually(lambda: [handle.status().status for handle in handles] == ["running"] * 2)
    assert {cluster.node_of(replica["pid"]) for replica in replicas} == {"spot", "steady"}
    held = {cluster.hosts_of(g)[0]: g["bundles"]["0"]["GPU"] for g in cluster.groups()}
    assert held == {"spot": 1, "steady": 2}

    for handle in handles:
        handle.cancel()
    eventually(lambda: not any(psutil.pid_exists(replica["pid"]) for replica in replicas))
    assert deployment.service.model()["blocked_reason"] is None


def test_the_actors_with_no_accelerator_keep_off_the_costly_nodes(cluster, deployment):
    assert deployment.client.submit("Hi").result(90).text
    actors = cluster.ask("ray._private.state.actors()").values()
    service_specs = [
        a for a in actors if a["State"] == "ALIVE" and not a["Name"].startswith("replica")
    ]
    assert len(service_specs) == 4
    assert {actor["Address"]["NodeID"] for actor in service_specs}.isdisjoint(
        cluster.nodes().values()
    )


def test_a_replica_waits_for_its_type_and_takes_no_other(cluster, deployment):
    handle = deployment.client.submit("Hi", model="absent")
    assert "2 x L4" in deployment.blocked("absent", "No node has the accelerator 1 x B200")
    [group] = cluster.groups()
    assert (group["state"], handle.status().status) == ("PENDING", "queued")


def test_an_engine_that_cannot_start_gives_its_accelerator_back(cluster, deployment):
    handle = deployment.client.submit("Hi", model="broken")
    deployment.blocked("broken", "No memory for the cache.")
    eventually(lambda: cluster.groups() == [])
    assert "No memory for the cache." in deployment.service.model("broken")["blocked_reason"]
    assert (handle.status().status, handle.status().attempts) == ("queued", 0)


def test_a_replica_that_ray_refuses_says_why_and_stops_no_other(cluster, deployment):
    deployment.client.submit("Hi", model="refused")
    deployment.blocked("refused", "cannot go beyond 0.0001")
    eventually(lambda: cluster.groups() == [])
    assert deployment.processes[-1].poll() is None


def test_two_models_with_endless_work_take_turns_on_one_gpu(deployment):
    for model in ("first", "second"):
        deployment.client.submit("Hi", model=model, **ENDLESS)
    turns = []

    def note_the_turn():
        running = [m["name"] for m in deployment.client.fleet()["models"] if m["running"]]
        assert len(running) <= 1
        turns.extend(name for name in running if [name] != turns[-1:])
        return len(turns) == 3

    eventually(note_the_turn, 120)
    assert set(turns) == {"first", "second"}


def test_a_replica_on_two_hosts_moves_as_a_whole_when_one_is_lost(cluster, deployment):
    handle = deployment.client.submit(LONG | {"model": "wide"})
    [replica] = deployment.ready(1, "wide")
    [group] = cluster.groups()
    first, _, second, _ = hosts = cluster.hosts_of(group)
    assert hosts == [first, first, second, second]
    assert {first, second} == {"big-0", "big-1"}
    assert [bundle["GPU"] for bundle in group["bundles"].values()] == [1] * 4
    assert cluster.node_of(replica["pid"]) == first

    eventually(lambda: handle.status().status == "running")
    cluster.kill(second)
    deployment.blocked("wide", "needs 2 nodes")
    assert not psutil.pid_exists(replica["pid"])
    cluster.add_gpus("big-2", "H100", 2)
    assert handle.result(120).text == expected_text(LONG)


def test_a_node_that_ray_drains_hands_its_work_back_at_no_attempt(cluster, deployment):
    handle = deployment.client.submit(LONG | {"model": "any-l4"})
    [replica] = deployment.ready(1, "any-l4")
    eventually(lambda: handle.status().status == "running")
    leaving = cluster.node_of(replica["pid"])
    cluster.drain(leaving)
    eventually(lambda: deployment.ready(1, "any-l4")[0]["pid"] != replica["pid"])
    assert {cluster.node_of(deployment.ready(1, "any-l4")[0]["pid"]), leaving} == {"spot", "steady"}
    assert (handle.result(60).text, handle.status().attempts) == (expected_text(LONG), 1)
