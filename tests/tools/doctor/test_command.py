import json
import os
import subprocess

import pytest

from queue_service.settings import parse_settings
from queue_service.tools.doctor.cluster import check_cluster
from queue_service.tools.doctor.findings import Finding
from tests.support.cluster import open_cluster
from tests.support.dev_process import SERVICE
from tests.support.doctor import examine, said
from tests.support.service import simulated

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with open_cluster(tmp_path_factory.mktemp("cluster")) as opened:
        opened.add_gpus("l4", "L4", 2)
        opened.wait()
        yield opened


@pytest.fixture
def doctor(tmp_path):
    def doctor(document, *flags, env=None):
        (tmp_path / "settings.yaml").write_text(json.dumps(document))
        command = [*SERVICE, "doctor", "--config", "settings.yaml", *flags]
        options = {"cwd": tmp_path, "env": os.environ | (env or {}), "text": True}
        return subprocess.run(command, capture_output=True, timeout=100, **options)

    return doctor


def findings_of(run):
    report = json.loads(run.stdout)
    assert (report["ok"], run.returncode) in ((True, 0), (False, 1))
    return [Finding(**each) for each in report["checks"]]


def test_warnings_alone_end_in_success(doctor, cluster, new_document):
    models = [simulated() | {"accelerator": {"type": "L4", "count": 2}}]
    run = doctor(new_document(ray={"address": cluster.address}, models=models), env=cluster.env)
    assert (run.returncode, run.stderr) == (0, ""), run.stdout
    lines = [" ".join(line.split()) for line in run.stdout.splitlines()]
    assert "ok ray.pools chat: nodes that suit 2 x L4: 1." in lines
    assert "ok ray.nodes The service is installed. Nodes asked: 2." in lines
    assert "To fix: Start `queue-service workers`, or read its log." in lines


def test_each_pool_is_told_what_its_nodes_lack(doctor, cluster, new_document):
    engine = {"type": "vllm", "command": "no-such-program"}
    models = [
        simulated("large") | {"accelerator": "H100"},
        simulated("spot") | {"accelerator": {"type": "L4", "labels": {"market": "spot"}}},
        {"name": "bare", "weights": "/no/such/weights", "engine": engine, "accelerator": "L4"},
    ]
    document = new_document(ray={"address": cluster.address}, models=models)
    failures = said(findings_of(doctor(document, "--json", env=cluster.env)), "failed")
    assert failures.keys() == {"ray.pools", "engine.nodes"}
    for cause in ("large: No node has the accelerator 1 x H100", "2 x L4", "the label market"):
        assert cause in failures["ray.pools"]
    for cause in ("no-such-program", "/no/such/weights", cluster.nodes()["l4"][:8]):
        assert cause in failures["engine.nodes"]


def test_a_wrong_token_is_named(doctor, cluster, new_document):
    env = cluster.env | {"RAY_AUTH_TOKEN": "not-the-token"}
    run = doctor(new_document(ray={"address": cluster.address}), "--json", env=env)
    assert "RAY_AUTH_TOKEN" in said(findings_of(run), "failed")["ray"]
    assert "not-the-token" not in run.stdout + run.stderr


def test_settings_that_do_not_load_are_a_finding(doctor):
    failures = said(findings_of(doctor({"kafak": {}}, "--json")), "failed")
    assert "Did you mean 'kafka'?" in failures["settings"]


@pytest.mark.parametrize(("address", "variable"), [("local", ""), ("auto", "local"), ("", "")])
async def test_it_starts_no_cluster_of_its_own(address, variable, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", variable)
    monkeypatch.setattr("asyncio.create_subprocess_exec", pytest.fail)
    settings = parse_settings({"ray": {"address": address}})
    problem, rest = await examine(check_cluster(settings, pytest.fail, None))
    assert ("Set ray.address" in problem.remedy, rest.status) == (True, "skipped")


def test_a_missing_node_is_only_a_warning_if_there_may_be_an_autoscaler(
    doctor, cluster, new_document
):
    cluster.add_gpus("managed", "T4", 1, labels={"ray.io/node-group": "small"})
    cluster.wait()
    models = [simulated() | {"accelerator": "H100"}]
    document = new_document(ray={"address": cluster.address}, models=models)
    findings = findings_of(doctor(document, "--json", env=cluster.env))
    assert not said(findings, "failed")
    assert "autoscaler" in said(findings, "warning")["ray.pools"]
