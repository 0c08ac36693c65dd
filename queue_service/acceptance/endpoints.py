"""The endpoints that a model can serve, as far as its settings and this host's files show.

A submit never waits for a replica or for the hub. If nothing here tells the kind of a model, the
request is accepted, and the engine refuses it if it must.
"""

import json
import os
import time
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Literal

from queue_service.base.threads import start_daemon
from queue_service.protocol.bodies import CHAT, COMPLETIONS, EMBEDDINGS, RESPONSES, SCORING
from queue_service.settings import ModelSettings

UNSUPPORTED_ENDPOINT = "unsupported_endpoint"

Kind = Literal["generator", "embedder", "cross-encoder"]

_URLS: dict[Kind, tuple[str, ...]] = {
    "generator": (CHAT, COMPLETIONS, RESPONSES),
    "embedder": (EMBEDDINGS, *SCORING),
    "cross-encoder": SCORING,
}
_LIMITS: dict[Kind, str] = {
    "generator": "only generates text. It computes no embeddings or scores",
    "embedder": "generates no text",
    "cross-encoder": "only scores documents against a query",
}
_REREAD_SECONDS = 10
_FIRST_READ_SECONDS = 0.5

_readings: dict[tuple[str, str | None], tuple[float, Kind | None, Future[Kind | None]]] = {}
"""By weights and revision: when the latest reading began, the result before it, and the reading."""


def refusal(kind: Kind | None, url: str, model: str) -> str | None:
    """Why a model of this kind can't serve the endpoint, if it can't."""
    if kind is None or url in _URLS[kind]:
        return None
    return f"The model {model!r} {_LIMITS[kind]}. Use another model for {url}."


def kind_of(model: ModelSettings) -> Kind | None:
    if model.engine.type == "transformers":
        return _kind_on_disk(model.weights or "", model.revision)
    if model.engine.type != "vllm":
        return None
    runner, convert = (model.engine.args.get(name, "auto") for name in ("runner", "convert"))
    if runner == "pooling" or (runner == "auto" and convert in ("embed", "classify")):
        return "embedder"  # Or a cross-encoder, which serves fewer endpoints.
    return "generator" if runner == "generate" else None


def kind_in(folder: Path) -> Kind:
    """How the transformers engine runs the weights in a folder."""
    modules = folder / "modules.json"
    with suppress(OSError, ValueError, AttributeError):  # Loading the model gives a better error.
        architectures = json.loads((folder / "config.json").read_bytes()).get("architectures")
        if any(name.endswith("ForSequenceClassification") for name in architectures or ()):
            is_pooled = modules.exists() and b"Pooling" in modules.read_bytes()
            return "embedder" if is_pooled else "cross-encoder"
    return "embedder" if modules.exists() else "generator"


def _kind_on_disk(weights: str, revision: str | None) -> Kind | None:
    """Files are read in a thread, so that a network drive that hangs can't stop the submits."""
    key, now = (weights, revision), time.monotonic()
    if key not in _readings:
        _readings[key] = now, None, start_daemon(partial(_read_kind, *key))
        wait([_readings[key][2]], _FIRST_READ_SECONDS)
    began, before, reading = _readings[key]
    if not reading.done():
        return before
    if now > began + _REREAD_SECONDS:
        _readings[key] = now, reading.result(), start_daemon(partial(_read_kind, *key))
    return reading.result()


def _read_kind(weights: str, revision: str | None) -> Kind | None:
    with suppress(Exception):  # Broken weights are the replica's to report.
        folder = Path(weights).expanduser()
        folder = folder if folder.exists() else _in_hub_cache(weights, revision or "main")
        # A download fetches the small files first, so they are complete once the weights are here.
        if any(folder.glob("*.safetensors")) or any(folder.glob("*.bin")):
            return kind_in(folder)
    return None


def _in_hub_cache(name: str, revision: str) -> Path:
    """Follows the cache's documented layout, since the hub's client is slow to import."""
    home = (
        os.environ.get("HF_HOME") or f"{os.environ.get('XDG_CACHE_HOME', '~/.cache')}/huggingface"
    )
    cache = Path(os.environ.get("HF_HUB_CACHE") or f"{home}/hub").expanduser()
    repository = cache / f"models--{name.replace('/', '--')}"
    reference = repository / "refs" / revision
    commit = reference.read_text().strip() if reference.exists() else revision
    return repository / "snapshots" / commit
