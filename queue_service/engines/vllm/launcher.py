"""Run vLLM's command line in a placement group that exists. Usage: launcher.py serve …

vLLM takes over a group only where it builds its config inside an actor. Anywhere else it makes a
group of its own, for devices that the replica already holds, and on TPUs for every node of the
cluster. So the group is put into the config here. The engine core, a spawned child, is sent that
config, and starts one Ray actor a bundle. It owns them, so Ray ends them however it dies.

vLLM's Python runs this, and may be another environment: it imports nothing of ours.
"""

import os
import shlex
import signal
import sys
from importlib import import_module
from typing import Any

GROUP, NODE = "QUEUE_SERVICE_PLACEMENT_GROUP", "QUEUE_SERVICE_NODE_ADDRESS"
# vLLM copies its environment to the workers only after they have imported what reads these.
_EARLY = ("HF_HUB_OFFLINE", "TPU_MULTIHOST_BACKEND", "VLLM_NO_USAGE_STATS")


def _join_ray() -> None:
    import ray

    variables = {name: os.environ[name] for name in _EARLY if name in os.environ}
    ray.init(
        address=os.environ["RAY_ADDRESS"],
        # Ray would start the workers with its own Python, which may have no vLLM.
        runtime_env={"py_executable": shlex.quote(sys.executable), "env_vars": variables},
        _node_ip_address=os.environ[NODE],
    )
    # Ray's handler would abort the process in the middle of vLLM's shutdown.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _hand_over_group() -> None:
    from ray import PlacementGroupID
    from ray.util.placement_group import PlacementGroup

    group = PlacementGroup(PlacementGroupID(bytes.fromhex(os.environ[GROUP])))
    arguments = import_module("vllm.engine.arg_utils").EngineArgs
    create = arguments.create_engine_config

    def create_in_group(*positional: Any, **named: Any) -> Any:
        config = create(*positional, **named)
        config.parallel_config.placement_group = group
        return config

    arguments.create_engine_config = create_in_group


if __name__ == "__main__":
    # A forked child could not use this process's connection to Ray.
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"
    _join_ray()
    _hand_over_group()
    sys.exit(import_module("vllm.entrypoints.cli.main").main())
elif __name__ == "__mp_main__":
    # In the spawned engine core. Given a group, the TPU executors take Ray to be joined already.
    _join_ray()
