"""Find a model's weights on this node: in a folder, or in the hub's cache."""

import hashlib
import json
import re
from dataclasses import dataclass, field
from pathlib import Path

from queue_service.settings.models import ModelSettings

SMALL_FILES = ("*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja")
FORMATS = ("model*.safetensors", "pytorch_model*.bin")
# Subfolders hold exports such as ONNX, but for sentence-transformers' own, such as 1_Pooling.
_EXPORTS = ["[!0-9]*/*"]
HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
COMMIT = re.compile(r"[0-9a-f]{40}")
_TOKENIZERS = ("tokenizer*", "vocab*", "*.model", "tekken.json")
_SAMPLES, _SAMPLE_BYTES, _MOST_FILES = 16, 4096, 4096
_WHOLE_BYTES = 1 << 20


class WeightsError(Exception):
    """The weights can't be had. The message says why, and what to do."""


@dataclass(frozen=True, slots=True)
class Wanted:
    """What an engine needs on a node."""

    name: str
    revision: str | None = None
    formats: tuple[str, ...] = FORMATS
    """Repositories often hold the same weights several times. The first that is there wins."""
    files: tuple[str, ...] = SMALL_FILES
    cache: str | None = None
    token: str | None = field(default=None, repr=False)

    @property
    def path(self) -> Path:
        return Path(self.name).expanduser()

    @property
    def is_on_hub(self) -> bool:
        return bool(HUB_ID.fullmatch(self.name)) and not self.path.exists()


@dataclass(frozen=True, slots=True)
class Weights:
    folder: str
    version: str
    """The hub's commit, or a fingerprint of the files."""
    is_from_hub: bool = False
    format: str | None = None
    """Which of those wanted. None where the repository has none, or it is no repository."""

    def revision(self, model: ModelSettings) -> str:
        return self.version if self.is_from_hub else model.revision or self.version


def wanted_by(model: ModelSettings) -> Wanted:
    return Wanted(model.weights or "", model.revision)


def require_format(model: ModelSettings, found: Weights) -> None:
    if wanted_by(model).is_on_hub and not found.format:
        formats = " or ".join(FORMATS)
        raise WeightsError(f"{model.weights!r} has no config.json with weights as {formats}.")


def find(wanted: Wanted) -> Weights | None:
    """None if they must first be downloaded. It uses no network."""
    try:
        if wanted.is_on_hub:
            return _cached(wanted)
        if not wanted.name or not wanted.path.exists():
            raise WeightsError(f"The weights {wanted.name!r} are neither a folder nor a hub id.")
        path = wanted.path
        if path.parent.name == "snapshots" and path.parent.parent.name.startswith("models--"):
            return Weights(str(path), path.name, is_from_hub=True)
        return Weights(str(path), _fingerprint(path))
    except ImportError:
        raise WeightsError("Downloads need `pip install huggingface-hub`.") from None
    except (OSError, RuntimeError) as error:
        raise WeightsError(f"Can't read the weights {wanted.name!r}: {error}") from None


def snapshot(wanted: Wanted, revision: str | None, *patterns: str, offline: bool) -> Path:
    """The folder in the hub's cache with the small files, and those that match `patterns`."""
    from huggingface_hub import snapshot_download

    folder = snapshot_download(
        wanted.name,
        revision=revision,
        allow_patterns=[*wanted.files, *patterns],
        ignore_patterns=_EXPORTS,
        local_files_only=offline,
        cache_dir=wanted.cache,
        token=wanted.token,
    )
    return Path(folder)


def whole(folder: Path, pattern: str) -> Weights | None:
    """The weights in this format, if all are there. A download that was cut leaves a folder too."""
    needed: set[str] = set()
    for index in folder.glob(f"{pattern}.index.json"):
        needed.update(json.loads(index.read_bytes()).get("weight_map", {}).values())
    has_config = (folder / "config.json").exists() or (folder / "params.json").exists()
    if has_config and any(folder.glob(pattern)) and all((folder / n).exists() for n in needed):
        return Weights(str(folder), folder.name, is_from_hub=True, format=pattern)
    return None


def _cached(wanted: Wanted) -> Weights | None:
    for pattern in wanted.formats:
        try:
            folder = snapshot(wanted, wanted.revision, pattern, offline=True)
            # Another program may have fetched the model, and not its tokenizer.
            has_tokenizer = any(any(folder.glob(name)) for name in _TOKENIZERS)
            if has_tokenizer and (found := whole(folder, pattern)):
                return found
        except (OSError, ValueError):
            continue
    return None


def _fingerprint(path: Path) -> str:
    """From names, sizes and samples, and not from times, so that copies on two nodes agree."""
    digest = hashlib.sha256()
    members = [*path.glob("[!.]*"), *path.glob("[0-9]*/*")] if path.is_dir() else [path]
    for member in sorted(filter(Path.is_file, members))[:_MOST_FILES]:
        size = member.stat().st_size
        digest.update(ascii((str(member.relative_to(path)), size)).encode())
        with member.open("rb", buffering=0) as file:
            if size <= _WHOLE_BYTES:
                digest.update(file.read(size))
                continue
            for sample in range(_SAMPLES):
                file.seek((size - _SAMPLE_BYTES) * sample // (_SAMPLES - 1))
                digest.update(file.read(_SAMPLE_BYTES))
    return f"files-{digest.hexdigest()[:16]}"
