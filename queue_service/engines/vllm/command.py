"""The command line and the environment of `vllm serve`."""

import json
import os
import shutil
import sys
from pathlib import Path
from typing import Any

from queue_service.engines.protocol import EngineDeadError
from queue_service.settings.engines import VllmSettings
from queue_service.settings.models import ModelSettings

# To vLLM an empty list means every host. No host can have this name.
_NO_MEDIA_HOSTS = ["none.invalid"]
# Our settings hold passwords, the private socket needs no key, and the last logs every answer.
_WITHHELD = ("QS_", "VLLM_API_KEY", "VLLM_DEBUG_LOG_API_SERVER_RESPONSE")
# Unlike vLLM's other switches, these have no --no-… form.
_PLAIN_SWITCHES = ("disable_log_stats", "aggregate_engine_logging")


def command_line(model: ModelSettings, settings: VllmSettings, socket: str) -> list[str]:
    weights = model.weights or ""
    if weights.startswith("~"):
        weights = str(Path(weights).expanduser())
    words = [*(settings.command or [_require_vllm()]), "serve", weights]
    for name, value in (_args(model, settings) | {"uds": socket}).items():
        words += _flag(name, value)
    return words


def environment(model: ModelSettings, settings: VllmSettings) -> dict[str, str]:
    defaults = {
        "VLLM_NO_USAGE_STATS": "1",
        # A listed host could otherwise send vLLM on to any other.
        "VLLM_MEDIA_URL_ALLOW_REDIRECTS": "0",
        "PYTHONUNBUFFERED": "1",
    }
    if _args(model, settings)["distributed_executor_backend"] in ("uni", "mp"):
        # Or it looks for a route to the internet to learn its address, and listens there.
        defaults["VLLM_HOST_IP"] = "127.0.0.1"
    inherited = {key: value for key, value in os.environ.items() if not key.startswith(_WITHHELD)}
    # Any user of the machine can read a command line.
    token = settings.args.get("hf_token")
    return defaults | inherited | ({"HF_TOKEN": token} if isinstance(token, str) else {})


def _args(model: ModelSettings, settings: VllmSettings) -> dict[str, Any]:
    defaults = {
        "served_model_name": model.name,
        "revision": model.revision,
        "tokenizer_revision": None if "tokenizer" in settings.args else model.revision,
        "generation_config": "vllm",
        "enable_prompt_tokens_details": True,
        "disable_uvicorn_access_log": True,
        "enable_log_requests": False,
        **_parallelism(model, settings.args),
    }
    args = defaults | settings.args | {"hf_token": None}
    return args | {"allowed_media_domains": args.get("allowed_media_domains") or _NO_MEDIA_HOSTS}


def _parallelism(model: ModelSettings, args: dict[str, Any]) -> dict[str, Any]:
    """Left to itself, vLLM turns to Ray as soon as it finds itself in a placement group."""
    accelerator = model.accelerator
    stages, copies = _size(args, "pipeline_parallel_size"), _size(args, "data_parallel_size")
    share = max(1, (accelerator.count if accelerator else 1) // (stages * copies))
    tensors = _size(args, "tensor_parallel_size", share)
    # On a TPU host one process drives all the chips.
    alone = stages * (1 if accelerator and accelerator.is_tpu else tensors) == 1
    return {
        "tensor_parallel_size": tensors,
        "distributed_executor_backend": "uni" if alone else "mp",
    }


def _size(args: dict[str, Any], name: str, default: int = 1) -> int:
    size = args.get(name) or default
    if not str(size).isdecimal() or int(size) < 1:
        raise EngineDeadError(f"The engine's argument {name} must be a whole number above 0.")
    return int(size)


def _flag(name: str, value: Any) -> list[str]:
    head, dot, key = name.partition(".")
    flag = head.replace("_", "-") + dot + key
    if value is None or value == [] or (value is False and name in _PLAIN_SWITCHES):
        return []
    if isinstance(value, bool) and not dot:
        return [f"--{flag}" if value else f"--no-{flag}"]
    if isinstance(value, list) and not dot:
        return [f"--{flag}", *map(_word, value)]
    return [f"--{flag}={_word(value)}"]


def _word(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)


def find_vllm() -> str | None:
    return shutil.which("vllm", path=Path(sys.executable).parent) or shutil.which("vllm")


def _require_vllm() -> str:
    if found := find_vllm():
        return found
    raise EngineDeadError(
        "vLLM is not installed. Run `pip install 'queue-service[vllm]'`, or set the engine's "
        "`command` to the `vllm` of another environment."
    )
