"""A stand-in for the vLLM modules that the launcher imports. It uses Ray as vLLM does.

It builds a config, and sends it to a spawned core. That starts an actor in each bundle of the
config's group, writes what they see to the file that `--report` names, and waits.
"""

import argparse
import json
import multiprocessing
import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy


class EngineArgs:
    def create_engine_config(self, usage_context=None):
        return SimpleNamespace(parallel_config=SimpleNamespace(placement_group=None))


class AsyncEngineArgs(EngineArgs):
    pass


class Worker:
    def describe(self, weights):
        return {
            "pid": os.getpid(),
            "prefix": sys.prefix,
            "offline": os.environ.get("HF_HUB_OFFLINE"),
            "weights": Path(weights, "model.safetensors").read_text(),
        }


def core(config, options):
    assert ray.is_initialized(), "The TPU executors don't join Ray when they are given a group."
    group, workers = config.parallel_config.placement_group, []
    for bundle in range(group.bundle_count):
        strategy = PlacementGroupSchedulingStrategy(group, bundle)
        worker = ray.remote(Worker).options(num_cpus=0, num_gpus=1, scheduling_strategy=strategy)
        workers.append(worker.remote())
    seen = ray.get([worker.describe.remote(options.weights) for worker in workers])
    temporary = Path(f"{options.report}.draft")
    temporary.write_text(json.dumps({"launcher": os.getppid(), "workers": seen}))
    temporary.rename(options.report)
    time.sleep(120)


def main():
    from queue_service.engines.simulated import server

    parser = argparse.ArgumentParser(allow_abbrev=False)
    for word in ("verb", "weights", "--report", "--uds", "--served-model-name"):
        parser.add_argument(word)
    options, _ = parser.parse_known_args()
    config = AsyncEngineArgs().create_engine_config(usage_context="server")
    context = multiprocessing.get_context(os.environ["VLLM_WORKER_MULTIPROC_METHOD"])
    child = context.Process(target=core, args=(config, options))
    child.start()
    while not Path(options.report).exists():
        child.join(0.05)
        assert child.is_alive(), "Engine core initialization failed. See root cause above."
    server.main(["--uds", options.uds, "--model", options.served_model_name])
