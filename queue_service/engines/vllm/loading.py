"""Decide which weights to download for vLLM, and whether it can then run offline."""

import os
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from queue_service.engines.weights import SMALL_FILES, Weights, WeightsSpec
from queue_service.settings.engines import VllmSettings
from queue_service.settings.models import ModelSettings

_MISTRAL = ("consolidated*.safetensors",)
_SAFETENSORS = ("model*.safetensors", "*.safetensors")
_HF = (*_SAFETENSORS, "pytorch_model*.bin")
# By `load_format`, in the order in which vLLM looks.
_FORMATS = {
    "auto": _MISTRAL + _HF,
    "hf": _HF,
    "mistral": _MISTRAL,
    **dict.fromkeys(("safetensors", "fastsafetensors", "instanttensor"), _SAFETENSORS),
    "runai_streamer": _SAFETENSORS,
}
_FILES = (*SMALL_FILES, "tokenizer.model.*", "*.spm", "[0-9]*/*.safetensors")
# With any of these, vLLM may need another repository, another revision or other files.
ONLINE_ARGS = (
    *("tokenizer", "tokenizer_revision", "code_revision", "hf_config_path", "hf_overrides"),
    *("speculative_config", "spec_model", "lora_modules", "default_mm_loras", "config"),
)


@dataclass(frozen=True, slots=True)
class WeightsSource:
    """The model argument, revision and environment variables that point vLLM at its weights."""

    name: str
    revision: str | None
    environment: dict[str, str] = field(default_factory=dict)


def spec_for(model: ModelSettings, settings: VllmSettings) -> WeightsSpec | None:
    """Return what to download, or None if only vLLM can, as for a bucket or a GGUF variant."""
    args, name = settings.args, model.weights or ""
    token, cache = args.get("hf_token"), args.get("download_dir")
    spec = WeightsSpec(
        name,
        _revision(model, settings),
        _FORMATS.get(str(args.get("load_format") or "auto"), ()),
        (*_FILES, "*.py") if args.get("trust_remote_code") else _FILES,
        str(cache) if cache else None,
        token if isinstance(token, str) else None,
    )
    if name.startswith(("/", ".", "~")) or os.path.exists(name):  # noqa: PTH110
        return spec
    uses_modelscope = os.environ.get("VLLM_USE_MODELSCOPE", "").lower() in ("1", "true")
    can_fetch = spec.formats and not uses_modelscope and find_spec("huggingface_hub")
    return spec if can_fetch and spec.is_on_hub and "ignore_patterns" not in args else None


def source(model: ModelSettings, settings: VllmSettings, found: Weights | None) -> WeightsSource:
    name, revision = model.weights or "", _revision(model, settings)
    if found is None:
        return WeightsSource(name, revision)
    if not WeightsSpec(name).is_on_hub:
        return WeightsSource(found.folder, revision)
    if found.format and _can_run_offline(Path(found.folder), settings.args):
        return WeightsSource(found.folder, None, {"HF_HUB_OFFLINE": "1"})
    # vLLM finds the weights in the cache, and downloads only the rest.
    return WeightsSource(name, found.version)


def _revision(model: ModelSettings, settings: VllmSettings) -> str | None:
    return str(settings.args.get("revision") or model.revision or "") or None


def _can_run_offline(folder: Path, args: dict[str, Any]) -> bool:
    if os.environ.get("HF_HUB_OFFLINE", "").lower() in ("0", "false", "no", "off"):
        return False
    if any(value and name.partition(".")[0] in ONLINE_ARGS for name, value in args.items()):
        return False
    if args.get("generation_config") not in (None, "auto", "vllm"):
        return False
    return not (
        args.get("trust_remote_code") and any(map(_has_custom_code, folder.glob("*config.json")))
    )


def _has_custom_code(config: Path) -> bool:
    """A model's custom code may download anything, so it can't run offline."""
    with suppress(OSError):
        return b'"auto_map"' in config.read_bytes()
    return True
