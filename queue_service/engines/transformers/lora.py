"""Apply each request's LoRA adapter to its own tokens, within one batch."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from queue_service.engines.protocol import EngineDeadError
from queue_service.settings import adapters

_PREFIX, _DOWN, _UP = "base_model.model.", ".lora_A.weight", ".lora_B.weight"

_Pair = tuple[torch.Tensor, torch.Tensor]


class Adapters:
    """Hooks on the model's linear layers, which add each adapter's low-rank product."""

    def __init__(self, model: Any, folders: Mapping[str, str]) -> None:
        self._device = model.device
        self._tokens: dict[str, torch.Tensor] = {}
        layers: dict[torch.nn.Module, dict[str, _Pair]] = defaultdict(dict)
        for name, folder in folders.items():
            try:
                for layer, pair in _load(model, Path(folder)).items():
                    layers[layer][name] = pair
            except (ValueError, OSError, SafetensorError) as error:
                raise EngineDeadError(f"Can't load the adapter {name!r}: {error}.") from None
        for layer, pairs in layers.items():
            layer.register_forward_hook(partial(self._add, pairs))

    def set_batch(self, sequences: Iterable[tuple[str, int]]) -> None:
        """Take each sequence's adapter and number of tokens, in the order of the next step."""
        places, start = defaultdict[str, list[int]](list), 0
        for adapter, length in sequences:
            places[adapter] += range(start, start := start + length)
        self._tokens = {a: torch.tensor(its, device=self._device) for a, its in places.items() if a}

    def _add(self, pairs: dict[str, _Pair], _: Any, inputs: Any, output: torch.Tensor) -> None:
        for name, tokens in self._tokens.items():
            if name in pairs:
                down, up = pairs[name]
                output.index_add_(-2, tokens, inputs[0].index_select(-2, tokens) @ down @ up)


def _load(model: Any, folder: Path) -> dict[torch.nn.Module, _Pair]:
    config, tensors = adapters.read_config(folder), load_file(folder / adapters.WEIGHTS)
    rank = config["r"]
    scale = config["lora_alpha"] / (math.sqrt(rank) if config.get("use_rslora") else rank)
    # The output layer sees only each sequence's last token.
    layers = {
        f"{_PREFIX}{name}": layer
        for name, layer in model.named_modules()
        if isinstance(layer, torch.nn.Linear) and layer is not model.get_output_embeddings()
    }
    pairs: dict[torch.nn.Module, _Pair] = {}
    for name, layer in layers.items():
        if name + _DOWN in tensors and name + _UP in tensors:
            down, up = tensors.pop(name + _DOWN).T, tensors.pop(name + _UP).T
            if down.shape != (layer.in_features, rank) or up.shape != (rank, layer.out_features):
                raise ValueError(f"{name} has the wrong shape, so it is for another model")
            pairs[layer] = down.to(layer.weight), (up.float() * scale).to(layer.weight)
            # A batch shares one attention call, so a NaN would reach every request in it.
            if not all(matrix.isfinite().all() for matrix in pairs[layer]):
                raise ValueError(f"{name} has infinite or NaN weights, as if its training diverged")
    if tensors or not pairs:
        unused = next(iter(tensors), "it")
        raise ValueError(f"{unused} fits none of the linear layers within this model's blocks")
    return pairs
