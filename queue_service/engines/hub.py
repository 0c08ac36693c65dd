"""Download weights from the Hugging Face Hub, once per node.

Only the child process of `downloads.py` may call `fetch`, because it replaces huggingface_hub's
HTTP client for the whole process.
"""

import errno
import json
import os
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import huggingface_hub
from filelock import FileLock
from huggingface_hub import constants, get_hf_file_metadata, hf_hub_download, hf_hub_url
from huggingface_hub.errors import HfHubHTTPError

from queue_service.base.backoff import backoff
from queue_service.engines import weights
from queue_service.engines.http.errors import retry_seconds
from queue_service.engines.weights import Weights, WeightsError, WeightsSpec

_SMALL_FILE_NAMES = (
    *("params.json", "generation_config.json", "tokenizer_config.json", "tokenizer.json"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template.jinja", "chat_template.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "tokenizer.model", "spiece.model", "tekken.json"),
    *("sentencepiece.bpe.model", "preprocessor_config.json", "processor_config.json"),
    *("video_preprocessor_config.json", "hf_quant_config.json", "quantize_config.json"),
    *("sentence_bert_config.json", "config_sentence_transformers.json"),
)


FIRST_PAUSE_SECONDS, MAX_BACKOFF_SECONDS, MAX_PAUSE_SECONDS = 1, 300, 3600
_MIN_TIMEOUT_SECONDS = 60
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS, errno.ENOTDIR)
# The hub's RateLimit header. `"api";r=0;t=55` means that no requests remain for 55 seconds.
_RESET = re.compile(r"\br=0\s*;\s*t=(\d{1,9})")
# Matches a mirror's user and password, a signed URL's query, and a token in a rejected header.
_CREDENTIALS = re.compile(r"(?<=://)[^\s/]+(?=@)|(?<=\w\?)\S+|(?<=Bearer )\S+")


class RateLimitedError(Exception):
    """The hub answered 429. Not an OSError, which huggingface_hub would treat as an outage."""


def fetch(spec: WeightsSpec) -> Weights | float:
    """Return the weights, or the seconds to wait if the hub is rate-limiting this node."""
    cache = Path(spec.cache or constants.HF_HUB_CACHE).expanduser()
    folder, repository = cache / ".locks/queue-service", spec.name.replace("/", "--")
    pause = RateLimitPause(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _install_rate_limit_hooks(pause)
        # The kernel releases this lock if its holder dies. The parent limits the wait.
        with FileLock(folder / f"{repository}.lock"):
            _delete_partial_downloads(cache, f"models--{repository}")
            found = weights.find(spec) or _download(spec)
        pause.clear_if_over()
        return found
    except WeightsError:
        raise
    except RateLimitedError:
        return pause.seconds_left
    except Exception as error:  # huggingface_hub doesn't wrap its HTTP library's errors.
        explained = _CREDENTIALS.sub("…", " ".join(_explain(error).split()))
        raise WeightsError(f"Can't download the weights {spec.name!r}. {explained}") from error


def _download(spec: WeightsSpec) -> Weights:
    try:
        # Small files first: they determine the commit, and an index lists the shards to expect.
        folder = weights.snapshot(spec, spec.revision, offline=False)
        for pattern in spec.formats:
            weights.snapshot(spec, folder.name, pattern, offline=False)
            if found := weights.find_complete(folder, pattern):
                return found
    except RateLimitedError:
        raise
    except Exception:
        return _download_by_name(spec)
    # If a mirror can't list files, huggingface_hub returns whatever is cached, without an error.
    if spec.formats and (folder / "config.json").exists():
        return _download_by_name(replace(spec, revision=folder.name))
    return Weights(str(folder), folder.name, is_from_hub=True)


def _download_by_name(spec: WeightsSpec) -> Weights:
    """Download a model's files by their conventional names, as `from_pretrained` does.

    Some mirrors serve files but can't list a repository. The weights are downloaded last, so that a
    cache that has them also has every other file.
    """
    files = _CommitFiles(spec)
    for name in _SMALL_FILE_NAMES:
        files.get(name)
    if modules := files.get("modules.json"):
        for module in json.loads(modules.read_bytes()):
            for name in ("config.json", "model.safetensors") if module["path"] else ():
                files.get(f"{module['path']}/{name}")
    for pattern in spec.formats:
        name = pattern.replace("*", "")
        if not files.get(name) and (index := files.get(f"{name}.index.json")):
            for shard in sorted(set(json.loads(index.read_bytes())["weight_map"].values())):
                files.require(shard)
        if found := weights.find_complete(files.folder, pattern):
            return found
    return Weights(str(files.folder), files.folder.name, is_from_hub=True)


class _CommitFiles:
    """Downloads single files, and checks that they all belong to one commit."""

    def __init__(self, spec: WeightsSpec) -> None:
        self._wanted = spec
        # A mirror may know the newest commit only as `main`.
        self._revision = "main" if _is_newest(spec) else spec.revision
        self.folder = self._download("config.json").parent

    def require(self, name: str) -> Path:
        path = self._download(name)
        if path != self.folder / name:
            raise WeightsError(f"{self._wanted.name!r} changed during its download. Try again.")
        return path

    def get(self, name: str) -> Path | None:
        """Return None if the hub says that the file doesn't exist. An outage still raises."""
        try:
            return self.require(name)
        except OSError as error:
            if (reply := _http_error(error)) and reply.response.status_code in (403, 404):
                return None
            raise

    def _download(self, name: str) -> Path:
        spec = self._wanted
        return Path(
            hf_hub_download(
                spec.name,
                name,
                revision=self._revision,
                cache_dir=spec.cache,
                token=spec.token,
            )
        )


def _is_newest(spec: WeightsSpec) -> bool:
    if not weights.COMMIT.fullmatch(spec.revision or ""):
        return False
    try:
        newest = get_hf_file_metadata(hf_hub_url(spec.name, "config.json"), token=spec.token)
    except HfHubHTTPError:
        return False
    return newest.commit_hash == spec.revision


class RateLimitPause:
    """A pause in this node's hub requests after a 429. It is a file, so all replicas share it."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "pause.json"

    @property
    def seconds_left(self) -> float:
        left = self._read()[0] - time.time()
        # A longer pause means that the clock was set back.
        return left if 0 < left <= MAX_PAUSE_SECONDS else 0

    def begin(self, headers: Mapping[str, str]) -> None:
        # Several files download at once, so 429s during one pause count as one.
        left, count = self.seconds_left, self._read()[1]
        count = count if left else count + 1
        reset = _RESET.search(headers.get("ratelimit", ""))
        seconds = max(
            retry_seconds(headers.get("retry-after"), MAX_PAUSE_SECONDS) or 0,
            min(int(reset[1]), MAX_PAUSE_SECONDS) if reset else 0,
            left or backoff(count, FIRST_PAUSE_SECONDS, MAX_BACKOFF_SECONDS),
        )
        temporary = self._path.with_name(f"pause.{os.urandom(8).hex()}")
        temporary.write_text(json.dumps([time.time() + seconds, count]))
        temporary.replace(self._path)

    def clear_if_over(self) -> None:
        if not self.seconds_left:
            self._path.unlink(missing_ok=True)

    def _read(self) -> tuple[float, int]:
        try:
            until, count = json.loads(self._path.read_bytes())
            return float(until), int(count)
        except (OSError, ValueError, TypeError):
            return 0, 0


def _explain(error: BaseException) -> str:
    """Describe the cause and the remedy."""
    if reply := _http_error(error):
        status = reply.response.status_code
        remedy = "Try again later, or set HF_ENDPOINT to another mirror."
        if status in (401, 403, 404):
            remedy = "Check the name and the revision. A gated or private model needs HF_TOKEN."
        return f"The hub answered {status} for {reply.response.url}. {remedy}"
    if error.__cause__:
        return _explain(error.__cause__)
    cause = f"{type(error).__name__}: {error}".rstrip(".: ")
    if constants.HF_HUB_OFFLINE:
        return "They are not in the cache, and HF_HUB_OFFLINE is set. Unset it for one start."
    if isinstance(error, OSError) and error.errno in _DISK_ERRORS:
        return f"{cause}. Free some space in the cache, or set HF_HOME to a writable folder."
    return f"{cause}. Check the network, and that {constants.ENDPOINT} can be reached."


def _http_error(error: BaseException | None) -> HfHubHTTPError | None:
    """Return the HTTP error that caused `error`, if any."""
    if error is None or isinstance(error, HfHubHTTPError):
        return error
    return _http_error(error.__cause__)


def _install_rate_limit_hooks(pause: RateLimitPause) -> None:
    """Raise on every 429. huggingface_hub would silently sleep on some and fail on others."""

    def before(_: Any) -> None:
        if pause.seconds_left:
            raise RateLimitedError

    def after(response: Any) -> None:
        if response.status_code == 429:
            pause.begin(response.headers)
            raise RateLimitedError

    default_client = huggingface_hub.get_session()
    hooks: dict[str, Any] = {"request": [*default_client.event_hooks["request"], before]}
    hooks["response"] = [after]
    # The default client has no timeout for API calls.
    seconds = max(_MIN_TIMEOUT_SECONDS, constants.HF_HUB_DOWNLOAD_TIMEOUT)
    huggingface_hub.set_client_factory(
        lambda: type(default_client)(event_hooks=hooks, follow_redirects=True, timeout=seconds)
    )


def _delete_partial_downloads(cache: Path, repository: str) -> None:
    """Delete what killed downloads left behind. It can't be resumed, and may take gigabytes.

    This relies on the undocumented names of huggingface_hub's partial files and locks.
    """
    for part in (cache / repository / "blobs").glob("*.*.incomplete"):
        # Skip a file that another program is still writing. That program holds this lock.
        lock = cache / ".locks" / repository / f"{part.name.partition('.')[0]}.lock"
        with suppress(OSError), FileLock(lock, timeout=0):
            part.unlink()
