"""Specify the actors that should exist. An actor's name has a hash of its code and settings."""

import hashlib
from collections import Counter
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal, get_args

import orjson

import queue_service
from queue_service import consumers
from queue_service.settings import ModelSettings, Settings
from queue_service.settings.service import revealed

Role = Literal["intake", "delivery", "upkeep", "batches", "replica"]

PREFIXES = tuple(f"{role}-" for role in get_args(Role))

ACCEPTANCE_SETTINGS = {"aliases", "allow_token_ids"}
"""The settings of a model that only decide what is accepted, and don't concern its replicas."""

_SINGLE_ROLES: tuple[Role, ...] = ("delivery", "upkeep", "batches")
_TIMING_SETTINGS = {"workers": {"patience", "turn"}}


@dataclass(frozen=True, slots=True)
class Pool:
    """One entry under `models`, as its replicas get it."""

    model: ModelSettings
    version: str


@dataclass(frozen=True, slots=True)
class ActorSpec:
    """An actor that should exist: its name, its role and, for a replica, its pool."""

    name: str
    role: Role
    index: int = 0
    pool: Pool | None = None
    is_on_trial: bool = False
    """Whether it replaces a working replica, and so must answer a test prompt first."""


def service_specs(settings: Settings) -> list[ActorSpec]:
    """Return the specs of all actors other than replicas."""
    # What a request is accepted as depends on most of its model's settings.
    whole = _hash(
        settings.model_dump(exclude={"models": {"__all__": {"replicas"}}, **_TIMING_SETTINGS})
    )
    found = [ActorSpec(f"intake-{whole}-{i}", "intake", i) for i in range(settings.workers.intakes)]
    return found + [ActorSpec(f"{role}-{whole}", role) for role in _SINGLE_ROLES]


def pools(settings: Settings) -> list[Pool]:
    # Hash only what a replica reads, so that other changes reload no model. The log format is left
    # out because it may depend on whether `workers` was started in a terminal.
    rules = settings.model_dump(
        include={"postgres", "workers", "logs", "traces"},
        exclude={"workers": {"intakes", *_TIMING_SETTINGS["workers"]}, "logs": {"format"}},
    )
    found, twins = [], Counter[str]()
    for model in (_with_media_hosts(model, settings) for model in settings.models):
        labels = None if model.accelerator else settings.ray.labels
        same = _hash(model.model_dump(exclude={"replicas", *ACCEPTANCE_SETTINGS}), rules, labels)
        found.append(Pool(model, _hash(same, twins[same])))
        twins[same] += 1
    return found


def replica_name(pool: Pool, index: int) -> str:
    return f"replica-{pool.model.name}-{pool.version}-{index}"


def model_and_version(name: str) -> tuple[str, str]:
    """Parse the model and version from a replica's name. Both are '' for other actors."""
    parts = name.removeprefix("replica-").rsplit("-", 2)
    return (parts[0], parts[1]) if name.startswith("replica-") and len(parts) == 3 else ("", "")


def _with_media_hosts(model: ModelSettings, settings: Settings) -> ModelSettings:
    """Pass the allowed media hosts to vLLM, which checks them again when it fetches."""
    if model.engine.type != "vllm" or not settings.media_hosts:
        return model
    args = {"allowed_media_domains": settings.media_hosts} | model.engine.args
    return model.model_copy(update={"engine": model.engine.model_copy(update={"args": args})})


@cache
def _code_hash() -> str:
    """Hash the source code. The package version would not change from one commit to the next."""
    digest = hashlib.sha256()
    for folder in map(Path, (*queue_service.__path__, *consumers.__path__)):
        for path in sorted(folder.rglob("[!.]*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def _hash(*parts: Any) -> str:
    options = orjson.OPT_SORT_KEYS | orjson.OPT_NON_STR_KEYS
    encoded = orjson.dumps([_code_hash(), parts], default=revealed, option=options)
    return hashlib.sha256(encoded).hexdigest()[:8]
