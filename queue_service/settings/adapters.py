"""Find and check the folders of LoRA adapters, which are in PEFT's format."""

import json
import os
from pathlib import Path
from typing import Any

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

_UNSUPPORTED = (
    *("use_dora", "modules_to_save", "lora_bias", "alora_invocation_tokens", "layer_replication"),
    *("trainable_token_indices", "target_parameters", "use_qalora", "use_bdlora", "arrow_config"),
    *("alpha_pattern", "rank_pattern"),
)
_PLAIN_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal")
"""Others, such as PiSSA, train against changed base weights, which an engine doesn't have."""


def read_config(folder: Path) -> dict[str, Any]:
    """Return an adapter's configuration. Raises `ValueError` unless it is a plain LoRA."""
    try:
        if not folder.is_dir():
            raise ValueError(f"{folder} is not a folder. Download a hub's adapter into one first")
        if missing := [name for name in (CONFIG, WEIGHTS) if not (folder / name).is_file()]:
            raise ValueError(f"{folder} has no {missing[0]}, which PEFT's save_pretrained writes")
        config = json.loads((folder / CONFIG).read_bytes())
    except OSError as error:
        raise ValueError(f"can't read {folder}: {error.strerror}") from None
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError):
        raise ValueError(f"{folder / CONFIG} is not JSON") from None
    if not isinstance(config, dict) or config.get("peft_type") != "LORA":
        raise ValueError(f"{folder} is not a LoRA adapter: its `peft_type` must be LORA")
    if not all(type(config.get(k)) in (int, float) and config[k] > 0 for k in ("r", "lora_alpha")):
        raise ValueError(f"{folder / CONFIG} needs `r` and `lora_alpha`, as numbers above 0")
    used = [name for name in _UNSUPPORTED if config.get(name)]
    if config.get("bias", "none") != "none":
        used.append("bias")
    if (initialisation := config.get("init_lora_weights", True)) not in _PLAIN_INITIALISATIONS:
        used.append(f"init_lora_weights: {initialisation!r:.40}")
    if used:
        raise ValueError(f"{folder} uses `{used[0]}`, so merge it into the weights instead")
    return config


def locate(given: str, beside: Path) -> str:
    """Return an adapter's absolute path, after checking the adapter if this host can.

    The folder above an absolute path may be mounted only where the replicas run.
    """
    path = Path(given).expanduser()
    # Unlike Path.exists, this does not raise for a folder that this user may not enter.
    if not path.is_absolute() or os.path.exists(path.parent):  # noqa: PTH110
        read_config(path := (beside / path).absolute())
    return str(path)
