"""`queue-service workers` on a real Ray cluster. Tests share one, and the last ends it."""

import contextlib
import os
import signal
import time

import psutil
import pytest

from queue_service.engines.simulated import expected_text
from tests.support.cluster import eventually, open_cluster
from tests.support.deployment import Deployment
from tests.support.service import simulated

pytestmark = pytest.mark.timeout(240)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with open_cluster(tmp_path_factory.mktemp("head")) as opened:
        yield opened


@pytest.fixture(scope="module")
def deployment(new_document, cluster, tmp_path_factory):
    chat = simulated(slots=4, token_seconds=0.01) | {"replicas": 2}
    document = new_document(models=[chat, simulated("other")], default_model="chat")
    made = Deployment(document, cluster, tmp_path_factory.mktemp("workers"))
    made.start_workers("--drain-on-exit")
    yield made
    made.close()


def is_draining(deployment):
    return any(r["state"] == "draining" for r in deployment.service.model()["replicas"])


def test_each_model_is_served_by_its_own_replicas(deployment, new_receiver):
    receiver = new_receiver()
    pids = {r["pid"] for r in deployment.ready(2) + deployment.ready(1, "other")}
    assert len(pids) == 3
    assert all(psutil.Process(pid).name().startswith("ray::") for pid in pids)
    for model in ("chat", "other"):
        handle = deployment.client.submit("Hi", model=model, webhook=receiver.url)
        assert handle.result(60).model == model
    eventually(lambda: len(receiver.received) == 2)


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP], ids=lambda blow: blow.name)
def test_a_lost_replicas_requests_finish_elsewhere_and_it_is_replaced(deployment, blow):
    deployment.watched(2)
    bodies = [
        {"messages": [{"role": "user", "content": str(i)}], "max_tokens": 200, "ignore_eos": True}
        for i in range(16)
    ]
    handles = [deployment.client.submit(body) for body in bodies]
    victim = eventually(lambda: next((r for r in deployment.ready(2) if r["in_flight"]), None))
    process = psutil.Process(victim["pid"])
    process.send_signal(blow)

    statuses = [handle.result(90) for handle in handles]
    assert [status.text for status in statuses] == [expected_text(body) for body in bodies]
    assert max(status.attempts for status in statuses) == 2
    eventually(lambda: victim["pid"] not in {r["pid"] for r in deployment.ready(2)})
    eventually(lambda: not process.is_running())


def test_sigterm_drains_a_replica_and_costs_no_attempt(deployment):
    deployment.ready(2)
    body = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 200, "ignore_eos": True}
    handle = deployment.client.submit(body)
    busy = eventually(lambda: next((r for r in deployment.ready(2) if r["in_flight"]), None))
    os.kill(busy["pid"], signal.SIGTERM)
    eventually(lambda: is_draining(deployment))
    assert (handle.result(30).text, handle.status().attempts) == (expected_text(body), 1)
    eventually(lambda: busy["pid"] not in {r["pid"] for r in deployment.ready(2)})


@pytest.mark.long
def test_a_short_lease_leaves_ray_time_to_restart_an_actor(deployment):
    victim = psutil.Process(deployment.watched(2)[0]["pid"])
    raylet, leader = victim.parent(), deployment.processes[-1]
    ended = leader.log().count("ending an actor")
    raylet.suspend()
    victim.kill()
    time.sleep(9)  # More than four leases.
    raylet.resume()
    eventually(lambda: victim.pid not in {r["pid"] for r in deployment.ready(2)})
    assert leader.log().count("ending an actor") == ended


@pytest.mark.long
def test_a_standby_takes_over_without_reloading_a_model_and_applies_its_settings(deployment):
    kept, [retired] = deployment.ready(2), deployment.ready(1, "other")
    leader = deployment.processes[-1]
    models = [deployment.document["models"][0], simulated("other", slots=1)]
    standby = deployment.start_workers("--drain-on-exit", models=models)
    eventually(lambda: "standing by" in standby.log())
    assert [r["pid"] for r in deployment.ready(1, "other")] == [retired["pid"]]

    leader.kill()
    eventually(lambda: not psutil.pid_exists(retired["pid"]))
    assert deployment.client.submit("Hi", model="other").result(90).text
    assert [r["pid"] for r in deployment.ready(2)] == [r["pid"] for r in kept]


@pytest.mark.long
def test_a_new_leader_replaces_actors_that_are_already_stopped_or_frozen(deployment):
    before = {r["pid"] for r in deployment.ready(2)}
    [frozen] = deployment.ready(1, "other")
    handle = deployment.client.submit("Hi", max_tokens=500, ignore_eos=True)
    eventually(lambda: handle.status().status == "running")
    leader = deployment.processes[-1]
    os.kill(frozen["pid"], signal.SIGSTOP)
    leader.terminate()
    eventually(lambda: is_draining(deployment))
    leader.kill()

    deployment.start_workers("--drain-on-exit", **leader.changes)
    eventually(lambda: not before & {r["pid"] for r in deployment.ready(2)})
    assert handle.result(30).attempts == 1
    assert deployment.client.submit("Hi", model="other").result(90).text


@pytest.mark.long
def test_a_short_lease_leaves_a_new_actor_time_to_start(cluster, new_document, tmp_path):
    document = new_document(workers={"lease": 1})
    with contextlib.closing(Deployment(document, cluster, tmp_path)) as late:
        leader = late.start_workers(ray=late.document["ray"] | {"labels": {"node": "to-come"}})
        eventually(lambda: "starting an actor" in leader.log())
        time.sleep(15)  # More than twelve leases.
        assert leader.poll() is None
        assert "ending an actor" not in leader.log()


def test_a_drain_finishes_running_work_and_leaves_no_actor(deployment):
    pids = [r["pid"] for r in deployment.ready(2)]
    handle = deployment.client.submit("Hi", max_tokens=300, ignore_eos=True)
    eventually(lambda: handle.status().status == "running")
    leader = deployment.processes[-1]
    leader.terminate()
    assert leader.wait(90) == 0
    assert (handle.status().status, handle.status().attempts) == ("succeeded", 1)
    assert deployment.service.model()["replicas"] == []
    eventually(lambda: not any(map(psutil.pid_exists, pids)))
