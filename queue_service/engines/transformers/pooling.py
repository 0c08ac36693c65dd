"""Pool token vectors into one embedding, as a sentence-transformers model specifies."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from queue_service.engines.protocol import EngineDeadError

_MODES: dict[str, Callable[[Tensor], Tensor]] = {
    "cls": lambda tokens: tokens[0],
    "max": lambda tokens: tokens.amax(0),
    "mean": lambda tokens: tokens.mean(0),
    "mean_sqrt_len_tokens": lambda tokens: tokens.sum(0) / len(tokens) ** 0.5,
    "lasttoken": lambda tokens: tokens[-1],
}
_SHORT_NAMES = {"cls_token": "cls", "max_tokens": "max", "mean_tokens": "mean"}


class Pooling:
    """The pooling and normalization that a model's `modules.json` describes."""

    def __init__(self, folder: Path) -> None:
        modules = json.loads((folder / "modules.json").read_bytes())
        paths = {module["type"].rpartition(".")[2]: folder / module["path"] for module in modules}
        if paths.keys() - {"Normalize"} != {"Transformer", "Pooling"}:
            raise EngineDeadError(
                f"The embedding model has the modules {', '.join(paths)}. The transformers engine "
                "supports only Transformer, Pooling and an optional Normalize."
            )
        self.model_folder: Path = paths["Transformer"]
        self.modes = _modes(json.loads((paths["Pooling"] / "config.json").read_bytes()))
        self._normalise = "Normalize" in paths
        options_file = self.model_folder / "sentence_bert_config.json"
        options = json.loads(options_file.read_bytes()) if options_file.exists() else {}
        self.max_tokens: int | None = options.get("max_seq_length")
        self.lower_case = bool(options.get("do_lower_case"))

    def pool(self, tokens: Tensor) -> list[float]:
        vector = torch.cat([_MODES[mode](tokens.float()) for mode in self.modes])
        if self._normalise:
            vector = torch.nn.functional.normalize(vector, dim=0)
        return vector.tolist()


def _modes(config: dict[str, Any]) -> list[str]:
    """Return the pooling modes. Newer configs list them, and older ones have a flag for each."""
    prefix = "pooling_mode_"
    on = [key.removeprefix(prefix) for key in config if key.startswith(prefix) and config[key]]
    on = [_SHORT_NAMES.get(mode, mode) for mode in on]
    named = config.get("pooling_mode")
    modes = [named] if isinstance(named, str) else named or on
    if not modes or not set(modes) <= _MODES.keys():
        raise EngineDeadError(f"The transformers engine does not support the pooling {modes}.")
    return list(modes) if named else [mode for mode in _MODES if mode in modes]
