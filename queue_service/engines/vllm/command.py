"""Build the command line and the environment for `vllm serve`."""

import json
import os
import re
import shutil
import sys
from pathlib import Path
from typing import Any

from queue_service.engines.chat_template import chat_template
from queue_service.engines.protocol import EngineDeadError
from queue_service.engines.vllm import launcher
from queue_service.engines.vllm.loading import WeightsSource
from queue_service.settings import adapters
from queue_service.settings.engines import VllmSettings
from queue_service.settings.models import MAX_STOPS, ModelSettings
from queue_service.settings.parallelism import BACKEND, PIPELINE, TENSOR, parallel_args

_PYTHON = re.compile(r"python[\d.]*t?")
_MAX_LINE = 4096
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
"""What vLLM allows as `max_lora_rank`."""


# vLLM treats an empty list as allowing every host. No host can have this name.
_NO_MEDIA_HOSTS = ["none.invalid"]
# Variables that vLLM doesn't inherit. Our settings contain passwords, the private socket needs no
# key, and the last one logs every answer.
_WITHHELD = ("QS_", "VLLM_API_KEY", "VLLM_DEBUG_LOG_API_SERVER_RESPONSE")
# Unlike vLLM's other switches, these have no --no-… form.
_PLAIN_SWITCHES = ("disable_log_stats", "aggregate_engine_logging")


def command_line(
    model: ModelSettings, settings: VllmSettings, source: WeightsSource, socket: str
) -> list[str]:
    program = settings.command or [_require_vllm()]
    argv = [*(launcher_command(program) if spans_hosts(model) else program), "serve", source.name]
    for name, value in (_args(model, settings, source) | {"uds": socket}).items():
        argv += _flag(name, value)
    return argv


def environment(model: ModelSettings, settings: VllmSettings) -> dict[str, str]:
    defaults = {
        "VLLM_NO_USAGE_STATS": "1",
        # Otherwise an allowed host could redirect vLLM to any other.
        "VLLM_MEDIA_URL_ALLOW_REDIRECTS": "0",
        # Enough for a request's stop strings plus the model's. vLLM's default is 4.
        "VLLM_MAX_STOP_STRINGS": str(2 * MAX_STOPS),
        "PYTHONUNBUFFERED": "1",
    }
    if (parallel_args(model.accelerator, settings.args) | settings.args)[BACKEND] in ("uni", "mp"):
        # Otherwise vLLM finds its address from the route to the internet, and listens there.
        defaults["VLLM_HOST_IP"] = "127.0.0.1"
    inherited = {key: value for key, value in os.environ.items() if not key.startswith(_WITHHELD)}
    # With this set, a single-host replica would claim every TPU in the cluster.
    inherited.pop("TPU_MULTIHOST_BACKEND", None)
    if model.accelerator and model.accelerator.is_tpu and spans_hosts(model):
        defaults["TPU_MULTIHOST_BACKEND"] = "ray"
    # The token goes in the environment, because other users can read a command line.
    token = settings.args.get("hf_token")
    return defaults | inherited | ({"HF_TOKEN": token} if isinstance(token, str) else {})


def spans_hosts(model: ModelSettings) -> bool:
    return model.accelerator is not None and model.accelerator.hosts > 1


def _args(model: ModelSettings, settings: VllmSettings, source: WeightsSource) -> dict[str, Any]:
    defaults = {
        "served_model_name": model.name,
        "revision": source.revision,
        "tokenizer_revision": None if "tokenizer" in settings.args else source.revision,
        "generation_config": "vllm",
        "enable_prompt_tokens_details": True,
        "disable_uvicorn_access_log": True,
        "enable_log_requests": False,
        **parallel_args(model.accelerator, settings.args),
        **_prompt_args(model),
        **_adapter_args(model),
    }
    user_args = {name: value for name, value in settings.args.items() if not _is_unset(name, value)}
    args = defaults | user_args | {"hf_token": None, "revision": source.revision}
    return args | {"allowed_media_domains": args.get("allowed_media_domains") or _NO_MEDIA_HOSTS}


def _is_unset(name: str, value: Any) -> bool:
    """Null normally removes a flag, but without these two vLLM would leave devices idle."""
    return value is None and name in (TENSOR, PIPELINE)


def _adapter_args(model: ModelSettings) -> dict[str, Any]:
    if not model.adapters:
        return {}
    rank = max(adapters.read_config(Path(folder))["r"] for folder in model.adapters.values())
    return {
        "enable_lora": True,
        "lora_modules": [{"name": name, "path": path} for name, path in model.adapters.items()],
        "max_loras": model.adapter_slots,
        "max_cpu_loras": max(len(model.adapters), model.adapter_slots),
        "max_lora_rank": next((size for size in _LORA_RANKS if size >= rank), rank),
    }


def _prompt_args(model: ModelSettings) -> dict[str, Any]:
    if model.prompt_format is None:
        return {}
    return {
        "chat_template": chat_template(model.prompt_format),
        "chat_template_content_format": "string",
        # Other tokenizer modes, such as Mistral's, ignore the template.
        "tokenizer_mode": "hf",
    }


def _flag(name: str, value: Any) -> list[str]:
    head, dot, key = name.partition(".")
    flag = head.replace("_", "-") + dot + key
    if value is None or value == [] or (value is False and name in _PLAIN_SWITCHES):
        return []
    if isinstance(value, bool) and not dot:
        return [f"--{flag}" if value else f"--no-{flag}"]
    if isinstance(value, list) and not dot:
        return [f"--{flag}", *map(_format_value, value)]
    return [f"--{flag}={_format_value(value)}"]


def _format_value(value: Any) -> str:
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


def launcher_command(argv: list[str]) -> list[str]:
    """Return the command that runs `launcher.py` on the Python that `argv` would run vLLM on."""
    # -P stops the script's sibling modules from shadowing others of the same name.
    script = ["-P", launcher.__file__]
    for index, arg in enumerate(argv):
        if _PYTHON.fullmatch(Path(arg).name):
            return [*argv[: index + 1], *script]
        if Path(arg).name == "vllm" and index == len(argv) - 1:
            # A wrapper such as `uv run` resolves a bare name on its own PATH.
            return [
                *argv[:index],
                "python" if index and arg == "vllm" else _python_of(arg),
                *script,
            ]
    raise EngineDeadError(
        "On several hosts, the engine's `command` must end in `vllm`, or name vLLM's Python."
    )


def _python_of(script: str) -> str:
    if not (found := shutil.which(script)):
        raise EngineDeadError(f"Can't start vLLM: there is no program {script}.")
    with Path(found).open("rb") as file:
        shebang = file.readline(_MAX_LINE).decode(errors="replace").removeprefix("#!").split()
    if shebang and _PYTHON.fullmatch(Path(shebang[0]).name):
        return shebang[0]
    # Installers write a shell script instead of a shebang if the path is long or has a space.
    if beside := shutil.which("python", path=Path(found).resolve().parent):
        return beside
    raise EngineDeadError(f"Can't tell which Python runs {found}: set `command` to that Python.")
