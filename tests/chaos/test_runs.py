"""Short chaos runs on real stacks, with a short lease."""

import json
import os
import subprocess

import pytest

from tests.support import ROOT
from tests.support.dev_process import TIED_TO_US

SMALL = ["--lease=2", "--replicas=2", "--inline-replicas=0", "--slots=32", "--rate=25", "--json"]
KINDS = ["kill:replica", "kill:intake", "kill:postgres", "freeze:replicas", "kill:engine"]
KINDS += ["kill:api", "kill:kafka", "kill:batches", "blip:kafka"]

pytestmark = [pytest.mark.long, pytest.mark.timeout(450)]


def chaos(folder, *options):
    command = [*TIED_TO_US, ROOT / "scripts/chaos", f"--folder={folder}"]
    done = subprocess.run([*command, *SMALL, *options], cwd=ROOT, stdout=subprocess.PIPE)
    assert done.returncode in (0, 1)
    return done.returncode, json.loads(done.stdout)


def test_nothing_is_lost_under_faults(tmp_path):
    status, report = chaos(tmp_path, f"--kinds={','.join(KINDS)}", "--requests=300")
    assert report["violations"][:10] == []
    assert status == 0
    assert sorted(report["recovery"]) == sorted(KINDS)
    assert report["submits"]["accepted"] >= 300
    assert report["routes"]["batch"] > 0
    assert report["audited_results"] == report["ends"]["succeeded"]
    assert report["unattributed_results"] < report["audited_results"] / 10
    assert report["tokens_twice"]["all"]["interruptions"] > 0
    assert report["preemption"]["logged"] > 0


@pytest.mark.timeout(900)
@pytest.mark.skipif(os.geteuid() != 0, reason="Its hosts and disks need root.")
def test_nothing_is_lost_on_a_cluster(tmp_path):
    kinds = ["die:broker", "die:head", "die:primary", "kill:replica", "skew:api", "switch:primary"]
    options = ["--cluster", f"--kinds={','.join(kinds)}", "--lease=10", "--overlap=0.5"]
    status, report = chaos(tmp_path, *options, "--requests=1000")
    assert report["violations"][:10] == []
    assert status == 0
    assert sorted(report["recovery"]) == kinds
    assert all(report["recovery"][kind]["failover"] for kind in ("die:broker", "die:primary"))
    assert all(report["actions"].values())


def test_the_checker_catches_a_broken_fence(tmp_path):
    """The run above has the same fault, with the fence whole."""
    options = ["--break-fence", "--kinds=freeze:replicas", "--faults=2", "--requests=100"]
    status, report = chaos(tmp_path, *options)
    assert list(report["violation_counts"]) == ["stale_write"]
    assert status == 1
