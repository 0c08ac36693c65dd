"""Download a model's files by their usual names, as `from_pretrained` does.

Some mirrors of the hub serve each file, but no list of a repository's files.
"""

import json
from pathlib import Path

from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url
from huggingface_hub.errors import HfHubHTTPError

from queue_service.engines import weights
from queue_service.engines.weights import Wanted, Weights, WeightsError

_SMALL_FILES = (
    *("params.json", "generation_config.json", "tokenizer_config.json", "tokenizer.json"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template.jinja", "chat_template.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "tokenizer.model", "spiece.model", "tekken.json"),
    *("sentencepiece.bpe.model", "preprocessor_config.json", "processor_config.json"),
    *("video_preprocessor_config.json", "hf_quant_config.json", "quantize_config.json"),
    *("sentence_bert_config.json", "config_sentence_transformers.json"),
)


def download_by_name(wanted: Wanted) -> Weights:
    """The weights come last, so that a cache which has them has all the rest."""
    files = _Files(wanted)
    for name in _SMALL_FILES:
        files.get(name)
    if modules := files.get("modules.json"):
        for module in json.loads(modules.read_bytes()):
            for name in ("config.json", "model.safetensors") if module["path"] else ():
                files.get(f"{module['path']}/{name}")
    for pattern in wanted.formats:
        name = pattern.replace("*", "")
        if not files.get(name) and (index := files.get(f"{name}.index.json")):
            for shard in sorted(set(json.loads(index.read_bytes())["weight_map"].values())):
                files.require(shard)
        if found := weights.whole(files.folder, pattern):
            return found
    return Weights(str(files.folder), files.folder.name, is_from_hub=True)


def http_error(error: BaseException | None) -> HfHubHTTPError | None:
    """The hub's reply behind an error of its client, if there was one."""
    if error is None or isinstance(error, HfHubHTTPError):
        return error
    return http_error(error.__cause__)


class _Files:
    """The files of one commit."""

    def __init__(self, wanted: Wanted) -> None:
        self._wanted = wanted
        # A mirror may know the newest commit only as `main`.
        self._revision = "main" if _is_newest(wanted) else wanted.revision
        self.folder = self._download("config.json").parent

    def require(self, name: str) -> Path:
        path = self._download(name)
        if path != self.folder / name:
            raise WeightsError(f"{self._wanted.name!r} changed during its download. Try again.")
        return path

    def get(self, name: str) -> Path | None:
        """None only where the hub says that it has no such file, and not on an outage."""
        try:
            return self.require(name)
        except OSError as error:
            if (reply := http_error(error)) and reply.response.status_code in (403, 404):
                return None
            raise

    def _download(self, name: str) -> Path:
        wanted = self._wanted
        return Path(
            hf_hub_download(
                wanted.name,
                name,
                revision=self._revision,
                cache_dir=wanted.cache,
                token=wanted.token,
            )
        )


def _is_newest(wanted: Wanted) -> bool:
    if not weights.COMMIT.fullmatch(wanted.revision or ""):
        return False
    try:
        newest = get_hf_file_metadata(hf_hub_url(wanted.name, "config.json"), token=wanted.token)
    except HfHubHTTPError:
        return False
    return newest.commit_hash == wanted.revision
