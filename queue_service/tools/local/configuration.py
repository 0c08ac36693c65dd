"""A local stack's settings: the user's, pointed at the stack's own Kafka, Postgres and Ray."""

import json
import os
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

from queue_service.engines.vllm.command import find_vllm
from queue_service.settings import ModelSettings, Settings, load_settings
from queue_service.settings.service import revealed
from queue_service.tools.local.folder import DataFolder, write_private

DEFAULT_MODEL = {"name": "chat", "weights": "HuggingFaceTB/SmolLM2-135M-Instruct"}
# vLLM would take most of the GPU's memory, which a desktop may not have free.
ON_GPU = {
    "accelerator": {"count": 1},
    "engine": {"type": "vllm", "args": {"gpu_memory_utilization": 0.5}},
}


def load(config: Path | None, on_read: Callable[[Path], None] = lambda _: None) -> Settings:
    """Load the user's settings. By default there is one small model, and no API keys."""
    if config is None:
        settings = load_settings(None, {"QS_MODELS": json.dumps([_default_model()]), **os.environ})
    else:
        settings = load_settings(config, on_read=on_read)
    if "auth" not in settings.model_fields_set:
        settings = settings.model_copy(update={"auth": "none"})
    if "models" in settings.model_fields_set:
        return settings
    return settings.model_copy(update={"models": [ModelSettings.model_validate(_default_model())]})


def write(settings: Settings, folder: DataFolder, **addresses: dict[str, Any]) -> Path:
    """Write the settings to a file, so that a restarted component gets the same as the others."""
    document = json.loads(json.dumps(settings.model_dump(), default=revealed))
    # With their defaults spelled out, thousands of tenants would pass the limit on a file's size.
    tenants = {
        name: its.model_dump(exclude_defaults=True) for name, its in settings.tenants.items()
    }
    document["tenants"] = json.loads(json.dumps(tenants, default=revealed))
    for section, values in addresses.items():
        document[section] |= values
    for model in document["models"]:
        if (model["weights"] or "").startswith("~"):  # Ray's actors have another home.
            model["weights"] = os.path.expanduser(model["weights"])  # noqa: PTH111
    path = folder.subfolder("state") / "settings.yaml"
    write_private(path, json.dumps(document, separators=(",", ":")))
    return path


def _default_model() -> dict[str, Any]:
    if not _has_nvidia_gpu():
        return DEFAULT_MODEL
    return DEFAULT_MODEL | ON_GPU | ({} if find_vllm() else {"engine": "transformers"})


def _has_nvidia_gpu() -> bool:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    try:
        listed = subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, timeout=30)
    except (OSError, subprocess.TimeoutExpired):
        return False
    return listed.returncode == 0 and listed.stdout.startswith(b"GPU")
