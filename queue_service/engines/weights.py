"""Find a model's weights on this node: in a folder, or in the hub's cache."""

import hashlib
import json
import re
from dataclasses import dataclass, field
from pathlib import Path

from queue_service.settings.models import ModelSettings

SMALL_FILES = ("*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja")
FORMATS = ("model*.safetensors", "pytorch_model*.bin")
# Subfolders hold exports such as ONNX, except sentence-transformers' modules such as 1_Pooling.
_EXPORTS = ["[!0-9]*/*"]
HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
COMMIT = re.compile(r"[0-9a-f]{40}")
_TOKENIZERS = ("tokenizer*", "vocab*", "*.model", "tekken.json")
_SAMPLES, _SAMPLE_BYTES, _MAX_FILES = 16, 4096, 4096
_MAX_UNSAMPLED_BYTES = 1 << 20


class WeightsError(Exception):
    """The weights are unavailable. The message gives the cause and the remedy."""


@dataclass(frozen=True, slots=True)
class WeightsSpec:
    """Which weights an engine needs: a folder or hub id, a revision, and file patterns."""

    name: str
    revision: str | None = None
    formats: tuple[str, ...] = FORMATS
    """In order of preference. Repositories often hold the same weights in several formats."""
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
    """Weights that are on this node's disk."""

    folder: str
    version: str
    """The hub's commit, or a fingerprint of the files."""
    is_from_hub: bool = False
    format: str | None = None
    """The format that was found. None if the repository has none of them, or for a local path."""

    def revision(self, model: ModelSettings) -> str:
        return self.version if self.is_from_hub else model.revision or self.version


def spec_for(model: ModelSettings) -> WeightsSpec:
    return WeightsSpec(model.weights or "", model.revision)


def require_format(model: ModelSettings, found: Weights) -> None:
    if spec_for(model).is_on_hub and not found.format:
        formats = " or ".join(FORMATS)
        raise WeightsError(f"{model.weights!r} has no config.json with weights as {formats}.")


def find(spec: WeightsSpec) -> Weights | None:
    """Return the weights if they are on this node, or else None. It uses no network."""
    try:
        if spec.is_on_hub:
            return _cached(spec)
        if not spec.name or not spec.path.exists():
            raise WeightsError(f"The weights {spec.name!r} are neither a folder nor a hub id.")
        path = spec.path
        if path.parent.name == "snapshots" and path.parent.parent.name.startswith("models--"):
            return Weights(str(path), path.name, is_from_hub=True)
        return Weights(str(path), _fingerprint(path))
    except ImportError:
        raise WeightsError("Downloads need `pip install huggingface-hub`.") from None
    except (OSError, RuntimeError) as error:
        raise WeightsError(f"Can't read the weights {spec.name!r}: {error}") from None


def snapshot(spec: WeightsSpec, revision: str | None, *patterns: str, offline: bool) -> Path:
    """Return the hub cache's folder that has the small files and those matching `patterns`."""
    from huggingface_hub import snapshot_download

    folder = snapshot_download(
        spec.name,
        revision=revision,
        allow_patterns=[*spec.files, *patterns],
        ignore_patterns=_EXPORTS,
        local_files_only=offline,
        cache_dir=spec.cache,
        token=spec.token,
    )
    return Path(folder)


def find_complete(folder: Path, pattern: str) -> Weights | None:
    """Return the weights in this format, unless an interrupted download left files missing."""
    needed: set[str] = set()
    for index in folder.glob(f"{pattern}.index.json"):
        needed.update(json.loads(index.read_bytes()).get("weight_map", {}).values())
    has_config = (folder / "config.json").exists() or (folder / "params.json").exists()
    if has_config and any(folder.glob(pattern)) and all((folder / n).exists() for n in needed):
        return Weights(str(folder), folder.name, is_from_hub=True, format=pattern)
    return None


def _cached(spec: WeightsSpec) -> Weights | None:
    for pattern in spec.formats:
        try:
            folder = snapshot(spec, spec.revision, pattern, offline=True)
            # Another program may have downloaded the model without its tokenizer.
            has_tokenizer = any(any(folder.glob(name)) for name in _TOKENIZERS)
            if has_tokenizer and (found := find_complete(folder, pattern)):
                return found
        except (OSError, ValueError):
            continue
    return None


def _fingerprint(path: Path) -> str:
    """Hash file names, sizes and content samples, but not times, so that copies match."""
    digest = hashlib.sha256()
    members = [*path.glob("[!.]*"), *path.glob("[0-9]*/*")] if path.is_dir() else [path]
    for member in sorted(filter(Path.is_file, members))[:_MAX_FILES]:
        size = member.stat().st_size
        digest.update(ascii((str(member.relative_to(path)), size)).encode())
        with member.open("rb", buffering=0) as file:
            if size <= _MAX_UNSAMPLED_BYTES:
                digest.update(file.read(size))
                continue
            for sample in range(_SAMPLES):
                file.seek((size - _SAMPLE_BYTES) * sample // (_SAMPLES - 1))
                digest.update(file.read(_SAMPLE_BYTES))
    return f"files-{digest.hexdigest()[:16]}"
