"""How vLLM splits a model over a replica's accelerators."""

import math
from typing import Any

from queue_service.settings.accelerators import Accelerator

TENSOR, PIPELINE, DATA = "tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"
BACKEND = "distributed_executor_backend"
_SIZES = (TENSOR, PIPELINE, DATA, "prefill_context_parallel_size")
# To JAX, each chip of these is two devices.
_DUAL_TPUS = ("TPU-V7X",)


def parallel_args(accelerator: Accelerator | None, args: dict[str, Any]) -> dict[str, Any]:
    """Return vLLM flags that use every device. Raises ValueError if `args` make that impossible."""
    sizes = {name: _size(name, args[name]) for name in _SIZES if args.get(name) is not None}
    if accelerator is None:
        return {TENSOR: 1} | sizes | {BACKEND: "uni" if _workers(sizes) == 1 else "mp"}
    # A custom tpu-inference sharding strategy has more axes, and sets its own sizes.
    if not (accelerator.is_tpu and "sharding" in _additional_config(args)):
        sizes = _complete_sizes(accelerator, sizes)
    _check_hosts(accelerator, sizes, args)
    if accelerator.hosts > 1:
        return sizes | {BACKEND: "ray"}
    # On a TPU host one process drives all the chips of a stage.
    workers = sizes.get(PIPELINE, 1) if accelerator.is_tpu else _workers(sizes)
    return sizes | {BACKEND: "uni" if workers == 1 else "mp"}


def _size(name: str, size: Any) -> int:
    if not str(size).isdecimal() or int(size) < 1:
        raise ValueError(f"the engine's {name} must be a whole number above 0")
    return int(size)


def _workers(sizes: dict[str, int]) -> int:
    return math.prod(sizes.values()) // sizes.get(DATA, 1)


def _additional_config(args: dict[str, Any]) -> str:
    """Return it as text, because it may be a mapping, JSON, or flags with dots."""
    return str([item for item in args.items() if item[0].startswith("additional_config")])


def _complete_sizes(accelerator: Accelerator, given: dict[str, int]) -> dict[str, int]:
    """Tensor parallelism needs a fast link, so it spans one GPU host or a whole TPU slice."""
    devices = accelerator.count * (2 if accelerator.type in _DUAL_TPUS else 1)
    sizes = dict(given)
    if accelerator.hosts > 1 and not accelerator.is_tpu and PIPELINE not in sizes:
        rest = max(1, devices // math.prod(sizes.values()))
        sizes[PIPELINE] = rest if TENSOR in sizes else accelerator.hosts
    sizes.setdefault(TENSOR, max(1, devices // math.prod(sizes.values())))
    if (product := math.prod(sizes.values())) != devices:
        factors = " x ".join(f"{name} {size}" for name, size in sizes.items())
        dual = f", which is {devices} devices" if devices != accelerator.count else ""
        raise ValueError(
            f"the engine would use {product} devices ({factors}), but accelerator.count is "
            f"{accelerator.count}{dual}"
        )
    return sizes


def _check_hosts(accelerator: Accelerator, sizes: dict[str, int], args: dict[str, Any]) -> None:
    hosts = accelerator.hosts
    if args.get("nnodes") not in (None, 1) or args.get("data_parallel_backend") == "ray":
        raise ValueError(
            "with nnodes or data_parallel_backend: ray, vLLM would look for hosts itself: "
            "use accelerator.hosts"
        )
    if BACKEND in args and (args[BACKEND] == "ray") != (hosts > 1):
        raise ValueError(f"the engine's {BACKEND} is ray on several hosts, and only there")
    if hosts > 1 and accelerator.is_tpu and sizes.get(PIPELINE, 1) not in (1, hosts):
        raise ValueError(f"on this TPU slice, {PIPELINE} must be 1 or its {hosts} hosts")
    if hosts > 1 and not accelerator.is_tpu and sizes.get(DATA, 1) > 1:
        raise ValueError(f"the engine's {DATA} can't span hosts of GPUs: raise replicas instead")
