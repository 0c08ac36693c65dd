"""The `vllm` on PATH, which these tests run, and the processes of one that is running."""

import subprocess
from functools import cache

import psutil
import pytest

from queue_service.engines.vllm import command
from tests.support.attempts import CHAT_WEIGHTS, CONTEXT, NAME, SLOTS, model
from tests.support.cluster import eventually

# Room for one request of the full context, and not for two.
CACHE_BLOCKS = 140
_PLATFORM = """
from vllm import __version__
from vllm.platforms import current_platform as platform
has_one = not (platform.is_unspecified() or platform.is_cpu())
print(f"\\nvLLM {__version__} on {platform.device_name}" if has_one else "\\n")
"""

on_one_loop = pytest.mark.asyncio(loop_scope="session")


def program():
    return command.find_vllm() or pytest.exit("No `vllm` is on PATH. Use scripts/test-vllm.", 2)


def python():
    return command.launcher_command([program()])[0]


@cache
def platform():
    """Return vLLM's version and accelerator type, or "" if it would run on the CPU."""
    return subprocess.check_output([python(), "-c", _PLATFORM], text=True).splitlines()[-1]


def needs_no_device():
    if not platform().endswith("no device"):
        pytest.skip("This test declares accelerators that a machine need not have.")


def entry(weights=CHAT_WEIGHTS, args=None, **settings):
    if not platform():
        pytest.exit("This vLLM would start its CPU worker. Use scripts/test-vllm.", 2)
    small = {
        "max_num_seqs": SLOTS,
        "max_model_len": CONTEXT if weights == CHAT_WEIGHTS else None,
        "num_gpu_blocks_override": CACHE_BLOCKS if weights == CHAT_WEIGHTS else None,
        "block_size": 16,
        "gpu_memory_utilization": 0.5,
        "enforce_eager": True,
        # With fewer bits, an answer depends on its batch, and so can't be compared with another.
        "dtype": "float32",
    }
    engine = {"type": "vllm", "command": program(), "args": small | (args or {})}
    return model(engine, weights=weights, **settings)


def process_tree(parent=None):
    """Return the supervisor that `parent` started, and all its descendants."""
    children = psutil.Process(parent).children()
    (supervisor,) = (c for c in children if any(w.endswith("supervisor.py") for w in c.cmdline()))
    return [supervisor, *supervisor.children(recursive=True)]


def named(title, parent=None):
    return [process for process in process_tree(parent) if title in " ".join(process.cmdline())]


def socket(parent=None):
    return next(word for word in process_tree(parent)[0].cmdline() if word.startswith("--uds="))[6:]


def ready_replica(service):
    def probe():
        replicas = service.model(NAME)["replicas"]
        assert "failed" not in [replica["state"] for replica in replicas], replicas
        return next((replica for replica in replicas if replica["state"] == "ready"), None)

    return eventually(probe, 400)


if __name__ == "__main__":
    if not platform():
        raise SystemExit(f"{program()} finds no GPU or TPU. scripts/test-vllm runs without one.")
    print(f"{platform()}: {program()}")
