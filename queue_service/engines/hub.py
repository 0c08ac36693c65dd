"""Download weights from the hub, once a node. Only a process of its own may use this."""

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
from queue_service.engines.weights import Wanted, Weights, WeightsError

_SMALL_FILES = (
    *("params.json", "generation_config.json", "tokenizer_config.json", "tokenizer.json"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template.jinja", "chat_template.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "tokenizer.model", "spiece.model", "tekken.json"),
    *("sentencepiece.bpe.model", "preprocessor_config.json", "processor_config.json"),
    *("video_preprocessor_config.json", "hf_quant_config.json", "quantize_config.json"),
    *("sentence_bert_config.json", "config_sentence_transformers.json"),
)


FIRST_PAUSE_SECONDS, LONGEST_BACKOFF_SECONDS, LONGEST_PAUSE_SECONDS = 1, 300, 3600
_SILENT_SECONDS = 60
_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS, errno.ENOTDIR)
# The hub's own header, as in `"api";r=0;t=55`: none remain, for 55 seconds.
_RESET = re.compile(r"\br=0\s*;\s*t=(\d{1,9})")
# A mirror's user and password, a signed URL's query, and a token in a header that was refused.
_CREDENTIALS = re.compile(r"(?<=://)[^\s/]+(?=@)|(?<=\w\?)\S+|(?<=Bearer )\S+")


class LimitedError(Exception):
    """The hub has answered 429. Not an OSError, which its client would take for an outage."""


def fetch(wanted: Wanted) -> Weights | float:
    """The weights, or the seconds for which the hub wants to be left alone."""
    cache = Path(wanted.cache or constants.HF_HUB_CACHE).expanduser()
    folder, repository = cache / ".locks/queue-service", wanted.name.replace("/", "--")
    pause = Pause(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _obey(pause)
        # The kernel frees this lock when its holder dies. The parent bounds the wait.
        with FileLock(folder / f"{repository}.lock"):
            _sweep(cache, f"models--{repository}")
            found = weights.find(wanted) or _download(wanted)
        pause.forget()
        return found
    except WeightsError:
        raise
    except LimitedError:
        return pause.seconds_left
    except Exception as error:  # The hub's client lets its HTTP library's errors through.
        explained = _CREDENTIALS.sub("…", " ".join(_explain(error).split()))
        raise WeightsError(f"Can't download the weights {wanted.name!r}. {explained}") from error


def _download(wanted: Wanted) -> Weights:
    try:
        # The small files first: they fix the commit, and an index tells if all shards have come.
        folder = weights.snapshot(wanted, wanted.revision, offline=False)
        for pattern in wanted.formats:
            weights.snapshot(wanted, folder.name, pattern, offline=False)
            if found := weights.whole(folder, pattern):
                return found
    except LimitedError:
        raise
    except Exception:
        return download_by_name(wanted)
    # With no list of files, the hub's client gives whatever the cache has, and no error.
    if wanted.formats and (folder / "config.json").exists():
        return download_by_name(replace(wanted, revision=folder.name))
    return Weights(str(folder), folder.name, is_from_hub=True)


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


class Pause:
    """Until when this node leaves the hub alone. It is a file, so every replica obeys it."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "pause.json"

    @property
    def seconds_left(self) -> float:
        left = self._read()[0] - time.time()
        # Any more means that the clock has been set back.
        return left if 0 < left <= LONGEST_PAUSE_SECONDS else 0

    def begin(self, headers: Mapping[str, str]) -> None:
        # Several files are fetched at once, and their refusals count as one.
        left, refusals = self.seconds_left, self._read()[1]
        refusals = refusals if left else refusals + 1
        reset = _RESET.search(headers.get("ratelimit", ""))
        seconds = max(
            retry_seconds(headers.get("retry-after"), LONGEST_PAUSE_SECONDS) or 0,
            min(int(reset[1]), LONGEST_PAUSE_SECONDS) if reset else 0,
            left or backoff(refusals, FIRST_PAUSE_SECONDS, LONGEST_BACKOFF_SECONDS),
        )
        draft = self._path.with_name(f"pause.{os.urandom(8).hex()}")
        draft.write_text(json.dumps([time.time() + seconds, refusals]))
        draft.replace(self._path)

    def forget(self) -> None:
        if not self.seconds_left:
            self._path.unlink(missing_ok=True)

    def _read(self) -> tuple[float, int]:
        try:
            until, refusals = json.loads(self._path.read_bytes())
            return float(until), int(refusals)
        except (OSError, ValueError, TypeError):
            return 0, 0


def _explain(error: BaseException) -> str:
    """The cause, and what to do about it."""
    if reply := http_error(error):
        status = reply.response.status_code
        cure = "Try again later, or set HF_ENDPOINT to another mirror."
        if status in (401, 403, 404):
            cure = "Check the name and the revision. A gated or private model needs HF_TOKEN."
        return f"The hub answered {status} for {reply.response.url}. {cure}"
    if error.__cause__:
        return _explain(error.__cause__)
    cause = f"{type(error).__name__}: {error}".rstrip(".: ")
    if constants.HF_HUB_OFFLINE:
        return "They are not in the cache, and HF_HUB_OFFLINE is set. Unset it for one start."
    if isinstance(error, OSError) and error.errno in _DISK_FAULTS:
        return f"{cause}. Make room in the cache, or set HF_HOME to a folder that you can write to."
    return f"{cause}. Check the network, and that {constants.ENDPOINT} can be reached."


def http_error(error: BaseException | None) -> HfHubHTTPError | None:
    """The hub's reply behind an error of its client, if there was one."""
    if error is None or isinstance(error, HfHubHTTPError):
        return error
    return http_error(error.__cause__)


def _obey(pause: Pause) -> None:
    """The hub's client would sleep through some refusals unseen, and give up on others."""

    def before(_: Any) -> None:
        if pause.seconds_left:
            raise LimitedError

    def after(response: Any) -> None:
        if response.status_code == 429:
            pause.begin(response.headers)
            raise LimitedError

    usual = huggingface_hub.get_session()
    hooks: dict[str, Any] = {"request": [*usual.event_hooks["request"], before]}
    hooks["response"] = [after]
    # Its own client has no deadline for the hub's API.
    seconds = max(_SILENT_SECONDS, constants.HF_HUB_DOWNLOAD_TIMEOUT)
    huggingface_hub.set_client_factory(
        lambda: type(usual)(event_hooks=hooks, follow_redirects=True, timeout=seconds)
    )


def _sweep(cache: Path, repository: str) -> None:
    """Killed downloads leave gigabytes that can't be resumed, and the next may need the room."""
    for part in (cache / repository / "blobs").glob("*.*.incomplete"):
        # Another program that is writing the file holds the hub client's lock on it.
        lock = cache / ".locks" / repository / f"{part.name.partition('.')[0]}.lock"
        with suppress(OSError), FileLock(lock, timeout=0):
            part.unlink()
