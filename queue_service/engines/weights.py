"""Find a model's weights: in a folder, in the hub's local cache, or else on the hub."""

import json
import re
from pathlib import Path

from queue_service.settings.models import ModelSettings

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja"]
# Repositories often hold the same weights several times. The first format that is there wins.
_FORMATS = ["model*.safetensors", "pytorch_model*.bin"]
# Subfolders hold exports such as ONNX, but for sentence-transformers' own, such as 1_Pooling.
_EXPORTS = ["[!0-9]*/*"]
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


class WeightsError(Exception):
    """The weights can't be had. The message says why, and what to do."""


def download(model: ModelSettings) -> Path:
    """The folder of the model's weights. It uses the network only if they are not all here."""
    if not model.weights:
        raise WeightsError(f"The model {model.name!r} has no `weights`.")
    folder = Path(model.weights).expanduser()
    if folder.is_dir():
        return folder
    if not _HUB_ID.fullmatch(model.weights):
        raise WeightsError(f"The weights {model.weights!r} are neither a folder nor a hub id.")
    try:
        return _cached(model.weights, model.revision) or _fetch(model.weights, model.revision)
    except ImportError:
        raise WeightsError("Downloads need `pip install huggingface-hub`.") from None


def revision_of(model: ModelSettings, folder: Path | None) -> str | None:
    """The hub's commit, which names a folder in its cache, or else what the settings say."""
    return folder.name if folder and folder.parent.name == "snapshots" else model.revision


def cached_revision(model: ModelSettings) -> str | None:
    """The revision of weights that another program has fetched into the hub's cache."""
    name = model.weights or ""
    on_hub = _HUB_ID.fullmatch(name) and not Path(name).is_dir()
    try:
        return revision_of(model, _cached(name, model.revision) if on_hub else None)
    except ImportError:
        return model.revision


def _cached(name: str, revision: str | None) -> Path | None:
    for pattern in _FORMATS:
        try:
            folder = _snapshot(name, revision, pattern, offline=True)
        except (OSError, ValueError):
            continue
        if _is_whole(folder, pattern):
            return folder
    return None


def _fetch(name: str, revision: str | None) -> Path:
    for pattern in _FORMATS:
        try:
            folder = _snapshot(name, revision, pattern, offline=False)
        except ImportError:
            raise
        except Exception as error:  # The hub's client lets its HTTP library's errors through.
            cause = " ".join(str(error).split())[:400] or type(error).__name__
            raise WeightsError(
                f"Can't download the weights {name!r}. Check the name, the revision and the "
                f"network, and set HF_TOKEN for a gated or private model. The cause: {cause}"
            ) from error
        if _is_whole(folder, pattern):
            return folder
    raise WeightsError(f"{name!r} has no config.json with weights as {' or '.join(_FORMATS)}.")


def _snapshot(name: str, revision: str | None, pattern: str, *, offline: bool) -> Path:
    from huggingface_hub import snapshot_download

    folder = snapshot_download(
        name,
        revision=revision,
        allow_patterns=[*_SMALL_FILES, pattern],
        ignore_patterns=_EXPORTS,
        local_files_only=offline,
    )
    return Path(folder)


def _is_whole(folder: Path, pattern: str) -> bool:
    """A download that was cut short leaves a folder too."""
    needed = {"config.json"}
    for index in folder.glob(f"{pattern}.index.json"):
        needed.update(json.loads(index.read_bytes())["weight_map"].values())
    return any(folder.glob(pattern)) and all((folder / name).exists() for name in needed)
