"""The jobs that actors can have. A name holds a hash of the settings that the job depends on."""

import hashlib
from collections import Counter
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any, Literal, get_args

import orjson

from queue_service.settings import ModelSettings, Settings
from queue_service.settings.service import revealed

Role = Literal["intake", "delivery", "upkeep", "batches", "replica"]

PREFIXES = tuple(f"{role}-" for role in get_args(Role))

_SINGLE_ROLES: tuple[Role, ...] = ("delivery", "upkeep", "batches")
_PACE = {"workers": {"patience", "turn"}}


@dataclass(frozen=True, slots=True)
class Pool:
    """One entry under `models`, as its replicas get it."""

    model: ModelSettings
    version: str


@dataclass(frozen=True, slots=True)
class Post:
    name: str
    role: Role
    index: int = 0
    pool: Pool | None = None
    is_on_trial: bool = False
    """It is to replace a replica that works, so it must answer a prompt before it is ready."""


def staff(settings: Settings) -> list[Post]:
    """All the actors but the replicas."""
    whole = _hash(settings.model_dump(exclude={"models": True, **_PACE}), settings.model_names)
    posts = [Post(f"intake-{whole}-{i}", "intake", i) for i in range(settings.workers.intakes)]
    return posts + [Post(f"{role}-{whole}", role) for role in _SINGLE_ROLES]


def pools(settings: Settings) -> list[Pool]:
    # Only what a replica reads, so that other changes reload no model. The logs' format may
    # depend on no more than whether `workers` was started in a terminal.
    rules = settings.model_dump(
        include={"postgres", "workers", "logs", "traces"},
        exclude={"workers": {"intakes", *_PACE["workers"]}, "logs": {"format"}},
    )
    found, twins = [], Counter[str]()
    for model in (_with_media_hosts(model, settings) for model in settings.models):
        labels = None if model.accelerator else settings.ray.labels
        same = _hash(model.model_dump(exclude={"replicas"}), rules, labels)
        found.append(Pool(model, _hash(same, twins[same])))
        twins[same] += 1
    return found


def replica_name(pool: Pool, index: int) -> str:
    return f"replica-{pool.model.name}-{pool.version}-{index}"


def model_and_version(name: str) -> tuple[str, str]:
    """Those in a replica's name. Another actor's has neither."""
    parts = name.removeprefix("replica-").rsplit("-", 2)
    return (parts[0], parts[1]) if name.startswith("replica-") and len(parts) == 3 else ("", "")


def _with_media_hosts(model: ModelSettings, settings: Settings) -> ModelSettings:
    """vLLM checks the hosts again, where it fetches."""
    if model.engine.type != "vllm" or not settings.media_hosts:
        return model
    args = {"allowed_media_domains": settings.media_hosts} | model.engine.args
    return model.model_copy(update={"engine": model.engine.model_copy(update={"args": args})})


def _hash(*parts: Any) -> str:
    options = orjson.OPT_SORT_KEYS | orjson.OPT_NON_STR_KEYS
    encoded = orjson.dumps([version("queue-service"), parts], default=revealed, option=options)
    return hashlib.sha256(encoded).hexdigest()[:8]
