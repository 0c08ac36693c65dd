"""Changes of settings on a real Ray cluster: one model has a spare GPU, and the other has none."""

import itertools

import pytest

from queue_service.engines.simulated import expected_text
from tests.support.cluster import eventually, open_cluster
from tests.support.deployment import Deployment
from tests.support.service import simulated

pytestmark = [pytest.mark.long, pytest.mark.timeout(300)]

BODY = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 40, "ignore_eos": True}
GPUS = {"roomy": "L4", "tight": "A10G"}


def models(revision, **faults_by_model):
    return [
        simulated(name, token_seconds=0.01, faults=faults_by_model.get(name, {}))
        | {"revision": revision, "accelerator": {"type": kind}}
        for name, kind in GPUS.items()
    ]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with open_cluster(tmp_path_factory.mktemp("rollouts")) as opened:
        opened.add_gpus("two", "L4", 2)
        opened.add_gpus("one", "A10G", 1)
        opened.wait()
        yield opened


@pytest.fixture(scope="module")
def deployment(new_document, cluster, tmp_path_factory):
    document = new_document(models=models("v1"), workers={"lease": 4, "patience": 2})
    made = Deployment(document, cluster, tmp_path_factory.mktemp("workers"))
    made.start_workers("--drain-on-exit")
    for model in GPUS:
        made.ready(1, model)
    yield made
    made.close()


def revision_that_answers(deployment, model):
    status = deployment.client.submit(BODY | {"model": model}).result(90)
    assert (status.text, status.attempts) == (expected_text(BODY), 1)
    return status.revision


def test_a_change_rolls_with_no_request_lost_and_each_result_has_its_revision(cluster, deployment):
    seen = {model: [revision_that_answers(deployment, model)] for model in GPUS}
    deployment.restart_workers(models=models("v2"))

    def has_rolled():
        assert any(r["state"] == "ready" for r in deployment.service.model("roomy")["replicas"])
        for model, revisions in seen.items():
            revisions.append(revision_that_answers(deployment, model))
        return len(cluster.groups()) == 2 and all(each[-1] == "v2" for each in seen.values())

    eventually(has_rolled, 120)
    assert [revision for revision, _ in itertools.groupby(seen["tight"])] == ["v1", "v2"]
    assert seen["roomy"][0] == "v1"


def test_a_broken_version_leaves_the_old_one_serving_or_brings_it_back(deployment):
    [untouched], [displaced] = deployment.ready(1, "roomy"), deployment.ready(1, "tight")
    faults = {"roomy": {"dies_always": True}, "tight": {"start_error": "A gated model."}}
    deployment.restart_workers(models=models("v3", **faults))
    for model, cause in (("roomy", "fails a test prompt"), ("tight", "A gated model.")):
        deployment.blocked(model, cause, by="rollout_error")
        assert revision_that_answers(deployment, model) == "v2"
    assert deployment.ready(1, "roomy")[0]["pid"] == untouched["pid"]
    assert deployment.ready(1, "tight")[0]["pid"] != displaced["pid"]


def test_a_removed_models_backlog_waits_visibly_for_its_return(cluster, deployment):
    [kept] = deployment.ready(1, "roomy")
    roomy, tight = models("v2")
    deployment.restart_workers(models=[roomy])
    eventually(lambda: [cluster.hosts_of(group) for group in cluster.groups()] == [["two"]])
    handle = deployment.client.submit(BODY | {"model": "tight"})
    eventually(lambda: deployment.service.model("tight")["queued"] == 1)
    deployment.blocked("tight", "no such model")

    deployment.restart_workers(models=[roomy, tight])
    assert handle.result(90).revision == "v2"
    assert deployment.ready(1, "roomy")[0]["pid"] == kept["pid"]


def test_a_drain_on_exit_leaves_no_group(cluster, deployment):
    leader = deployment.processes[-1]
    leader.terminate()
    assert leader.wait(90) == 0
    assert cluster.groups() == []
