"""Load a model onto the CPU or the replica's GPU, and free the GPU afterwards."""

import gc
import math
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch
from transformers.utils import logging

from queue_service.engines.protocol import EngineStuckError
from queue_service.settings.engines import TransformersArgs

# A small model's steps are too short to be split any further.
_MAX_THREADS = 8


def load_model(kind: Any, folder: Path, args: TransformersArgs, *, has_gpu: bool) -> Any:
    # Ray sets OMP_NUM_THREADS=1 in its actors, so torch's own choice would be one thread.
    torch.set_num_threads(args.threads or _default_threads())
    logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    # Ray leaves every GPU visible to an actor that was given none, though others may hold them.
    gpu = has_gpu and torch.cuda.is_available()
    # On a CPU, 16-bit floats make a greedy answer depend on what shares its batch.
    dtype = "auto" if gpu else torch.float32
    model = kind.from_pretrained(
        folder, dtype=dtype, local_files_only=True, trust_remote_code=False
    )
    return model.to("cuda" if gpu else "cpu").eval()


def free_gpu() -> None:
    """Return a stopped model's memory to the driver, and check that the GPU still works."""
    if not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        return
    gc.collect()  # The model is in reference cycles.
    try:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    except RuntimeError as error:
        # After an error in a kernel, every CUDA call in this process fails.
        cause = str(error).partition("\n")[0]
        raise EngineStuckError(f"The GPU can't be used again by this process: {cause}") from None


def _default_threads() -> int:
    """One core is left for the rest of the service: torch's threads all wait for the slowest."""
    cores = psutil.cpu_count(logical=False) or psutil.cpu_count() or 1
    with suppress(AttributeError):  # macOS has no affinity.
        cores = min(cores, len(psutil.Process().cpu_affinity()))
    with suppress(OSError, ValueError):  # A container's quota, which is "max" where it has none.
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return max(1, min(cores - 1, _MAX_THREADS))
