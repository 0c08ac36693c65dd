"""Run vLLM's command line in an existing placement group. Usage: launcher.py serve …

This is the only module that uses vLLM's Python internals, and Ray's `_node_ip_address` option.
`tests/engines/vllm/test_hosts.py` tests it on a stand-in, and `tests/real_vllm/test_hosts.py` on
vLLM itself.

vLLM reuses a placement group only if it builds its config inside an actor. Otherwise it creates
another group, for devices that the replica already holds, and on TPUs for every node in the
cluster. So this script patches `create_engine_config` to insert the group. The engine core, a
spawned child, receives that config and starts one Ray actor per bundle. It owns those actors, so
Ray ends them however it dies.

The script runs on vLLM's Python, which may be in another environment, so it imports nothing from
this project.
"""

import os
import shlex
import signal
import sys
from importlib import import_module
from typing import Any

GROUP, NODE = "QUEUE_SERVICE_PLACEMENT_GROUP", "QUEUE_SERVICE_NODE_ADDRESS"
# vLLM copies its environment to the workers only after they have imported what reads these.
_IMPORT_TIME_VARIABLES = ("HF_HUB_OFFLINE", "TPU_MULTIHOST_BACKEND", "VLLM_NO_USAGE_STATS")


def _join_ray() -> None:
    import ray

    variables = {name: os.environ[name] for name in _IMPORT_TIME_VARIABLES if name in os.environ}
    ray.init(
        address=os.environ["RAY_ADDRESS"],
        # Ray would start the workers with its own Python, which may have no vLLM.
        runtime_env={"py_executable": shlex.quote(sys.executable), "env_vars": variables},
        _node_ip_address=os.environ[NODE],
    )
    # Ray's handler would abort the process in the middle of vLLM's shutdown.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _patch_placement_group() -> None:
    from ray import PlacementGroupID
    from ray.util.placement_group import PlacementGroup

    group = PlacementGroup(PlacementGroupID(bytes.fromhex(os.environ[GROUP])))
    arguments = import_module("vllm.engine.arg_utils").EngineArgs
    create = arguments.create_engine_config

    def create_in_group(*args: Any, **kwargs: Any) -> Any:
        config = create(*args, **kwargs)
        config.parallel_config.placement_group = group
        return config

    arguments.create_engine_config = create_in_group


if __name__ == "__main__":
    # A forked child could not use this process's connection to Ray.
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"
    _join_ray()
    _patch_placement_group()
    sys.exit(import_module("vllm.entrypoints.cli.main").main())
elif __name__ == "__mp_main__":
    # This is the spawned engine core. TPU executors that get a group assume Ray is initialized.
    _join_ray()
