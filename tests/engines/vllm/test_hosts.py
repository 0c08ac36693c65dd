"""vLLM on several devices and hosts: on a real Ray, with a stand-in for vLLM."""

import json
import os
import signal
import site
import subprocess
import sys
import venv

import pytest
from pydantic import ValidationError

from queue_service.engines.protocol import EngineDeadError
from queue_service.engines.vllm import command, launcher, loading
from tests.support import ROOT
from tests.support.attempts import is_alive, model, started
from tests.support.cluster import open_cluster
from tests.support.hub import open_hub
from tests.support.service import eventually

pytestmark = pytest.mark.server

SLICE = {"type": "TPU-V6E", "topology": "4x4"}
TP, PP, DP = "tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"

# As in a replica, the engine runs in a thread of an actor in the group's first bundle.
REPLICA = """
import asyncio, sys, ray
from concurrent.futures import ThreadPoolExecutor
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from queue_service.engines import ModelSettings, create_engine

@ray.remote(num_cpus=0)
class Replica:
    def start(self, settings):
        self.engine = create_engine(ModelSettings.model_validate_json(settings))
        ThreadPoolExecutor().submit(asyncio.run, self.engine.start()).result()
        return self.engine.revision

ray.init(sys.argv[1], logging_level="ERROR")
group = ray.util.placement_group([{"GPU": 1}] * 2, strategy="STRICT_SPREAD")
replica = Replica.options(scheduling_strategy=PlacementGroupSchedulingStrategy(group, 0)).remote()
print("=", ray.get(replica.start.remote(sys.argv[2])), flush=True)
sys.stdin.read()
"""


def entry(accelerator, args=None, program=sys.executable):
    engine = {"type": "vllm", "command": program, "args": args or {}}
    return model(engine, weights="org/name", accelerator=accelerator)


@pytest.mark.parametrize(
    ("accelerator", "args", "tensors", "stages", "backend"),
    [
        ({"count": 4}, {}, 4, 1, "mp"),
        ({"count": 4}, {PP: 2, TP: None}, 2, 2, "mp"),
        ({"count": 4}, {DP: 4}, 1, 1, "uni"),
        ({"count": 16, "hosts": 2}, {}, 8, 2, "ray"),
        ({"count": 16, "hosts": 2}, {TP: 16}, 16, 1, "ray"),
        ({"count": 16, "hosts": 2}, {TP: 4}, 4, 4, "ray"),
        ({"count": 16, "hosts": 2}, {PP: 1}, 16, 1, "ray"),
        ({"type": "TPU-V6E", "count": 4}, {}, 4, 1, "uni"),
        (SLICE, {}, 16, 1, "ray"),
        (SLICE, {PP: 4}, 4, 4, "ray"),
        ({"type": "TPU-V7X", "topology": "2x2x2"}, {}, 16, 1, "ray"),
    ],
)
def test_the_accelerators_are_divided(accelerator, args, tensors, stages, backend):
    settings = entry(accelerator, args)
    words = command.command_line(settings, settings.engine, loading.WeightsSource("w", None), "/s")
    flags = {"--pipeline-parallel-size": "1"} | dict(w.split("=") for w in words if "=" in w)
    assert flags["--tensor-parallel-size"] == str(tensors)
    assert flags["--pipeline-parallel-size"] == str(stages)
    assert flags["--distributed-executor-backend"] == backend
    assert (launcher.__file__ in words) == (backend == "ray")


@pytest.mark.parametrize(
    ("accelerator", "args", "cause"),
    [
        ({"count": 4}, {TP: 2}, "would use 2 devices .* but accelerator.count is 4"),
        ({"count": 4}, {PP: 3}, "would use 3 devices"),
        ({"count": 1}, {TP: 2}, "would use 2 devices"),
        ({"count": 4}, {TP: 0}, "whole number above 0"),
        ({"count": 4}, {"distributed_executor_backend": "ray"}, "ray on several hosts"),
        ({"count": 4, "hosts": 2}, {"distributed_executor_backend": "mp"}, "ray on several hosts"),
        ({"count": 4, "hosts": 2}, {DP: 2}, "raise replicas"),
        (SLICE, {PP: 2}, "1 or its 4 hosts"),
    ],
)
def test_a_split_that_does_not_fit_is_refused_at_load(accelerator, args, cause):
    with pytest.raises(ValidationError, match=cause):
        entry(accelerator, args)


def test_only_a_slice_of_several_hosts_gets_the_multihost_backend(monkeypatch):
    def backend(accelerator):
        settings = entry(accelerator)
        return command.environment(settings, settings.engine).get("TPU_MULTIHOST_BACKEND")

    assert backend(SLICE) == "ray"
    monkeypatch.setenv("TPU_MULTIHOST_BACKEND", "ray")
    assert backend({"type": "TPU-V6E", "topology": "2x2"}) is None


def test_vllms_python_is_found_behind_a_wrapper_or_a_shell_script(tmp_path):
    assert command.launcher_command(["uv", "run", "vllm"])[:3] == ["uv", "run", "python"]
    for name in ("vllm", "python"):
        (tmp_path / name).write_text("#!/bin/sh\n")
        (tmp_path / name).chmod(0o755)
    assert command.launcher_command([str(tmp_path / "vllm")])[0] == str(tmp_path / "python")
    (tmp_path / "vllm").write_text("#!/opt/vllm/bin/python3.12\n")
    assert command.launcher_command([str(tmp_path / "vllm")])[0] == "/opt/vllm/bin/python3.12"
    with pytest.raises(EngineDeadError, match="must end in `vllm`"):
        command.launcher_command(["./start.sh"])


async def test_several_hosts_are_never_tried_without_a_group():
    with pytest.raises(EngineDeadError, match="placement group"):
        async with started(entry({"count": 2, "hosts": 2})):
            pass


@pytest.fixture
def environment(tmp_path):
    """Another Python environment, which alone has a `vllm`."""
    folder = tmp_path / "its own"
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    ours = site.getsitepackages()[0]
    (packages / "ours.pth").write_text(f"import site; site.addsitedir({ours!r})\n")
    (packages / "stand_in.py").symlink_to(ROOT / "tests/support/stand_in_ray_vllm.py")
    for module in ("vllm/engine/arg_utils.py", "vllm/entrypoints/cli/main.py"):
        (packages / module).parent.mkdir(parents=True)
        (packages / module).write_text("from stand_in import *\n")
    (folder / "bin/vllm").write_text(f"#!{folder}/bin/python\n")
    (folder / "bin/vllm").chmod(0o755)
    return folder


@pytest.mark.long
def test_vllm_fills_the_replicas_group_and_its_workers_die_with_it(
    tmp_path, environment, monkeypatch
):
    report = tmp_path / "report.json"
    settings = entry({"count": 2, "hosts": 2}, {"report": str(report)}, f"{environment}/bin/vllm")
    with open_hub(tmp_path / "home") as hub:
        commit = hub.publish("org/name", {"config.json": "{}", "model.safetensors": "weights"})
        for name, value in hub.env.items():
            monkeypatch.setenv(name, value)
        with open_cluster(tmp_path / "cluster") as cluster:
            cluster.add_gpus("a", "L4", 1)
            cluster.add_gpus("b", "L4", 1)
            cluster.wait()
            words = [sys.executable, "-c", REPLICA, cluster.address, settings.model_dump_json()]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            with subprocess.Popen(words, env=os.environ | cluster.env, **pipes) as driver:
                try:
                    assert f"= {commit}\n" in driver.stdout
                    check_workers(cluster, json.loads(report.read_text()), environment)
                finally:
                    driver.kill()
    assert hub.downloads("model.safetensors") == 1


def check_workers(cluster, facts, environment):
    workers = facts["workers"]
    assert len(cluster.groups()) == 1
    assert {cluster.node_of(worker["pid"]) for worker in workers} == {"a", "b"}
    seen = {(worker["prefix"], worker["offline"], worker["weights"]) for worker in workers}
    assert seen == {(str(environment), "1", "weights")}
    os.kill(facts["launcher"], signal.SIGKILL)
    eventually(lambda: not any(is_alive(worker["pid"]) for worker in workers))
    assert [group["state"] for group in cluster.groups()] == ["CREATED"]
