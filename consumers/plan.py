"""Which actors should exist: a pure function of the settings."""

import hashlib
from collections import Counter
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any, Literal

import orjson

from queue_service.settings import ModelSettings, Settings
from queue_service.settings.service import revealed

Role = Literal["intake", "delivery", "upkeep", "batches", "replica"]

_SINGLE_ROLES: tuple[Role, ...] = ("delivery", "upkeep", "batches")


@dataclass(frozen=True, slots=True)
class Post:
    """One actor's job. Its name holds a hash of all the settings that the job depends on."""

    name: str
    role: Role
    index: int = 0
    model: ModelSettings | None = None

    @property
    def resources(self) -> dict[str, Any]:
        """Ray's options that place the actor. These wait on I/O, and so reserve no CPU."""
        accelerator = self.model.accelerator if self.model else None
        if accelerator is None:
            return {"num_cpus": 0}
        count = accelerator.count
        devices = {"resources": {"TPU": count}} if accelerator.is_tpu else {"num_gpus": count}
        return {"num_cpus": 0, "accelerator_type": accelerator.type} | devices


def plan(settings: Settings) -> list[Post]:
    whole = _hash(settings.model_dump(exclude={"models"}), settings.model_names)
    posts = [Post(f"intake-{whole}-{i}", "intake", i) for i in range(settings.workers.intakes)]
    posts += [Post(f"{role}-{whole}", role) for role in _SINGLE_ROLES]
    # Only what a replica reads, so that other changes reload no model.
    rules = settings.model_dump(include={"postgres", "workers"}, exclude={"workers": {"intakes"}})
    taken: Counter[str] = Counter()
    for model in (_with_media_hosts(model, settings) for model in settings.models):
        pool = f"replica-{model.name}-{_hash(model.model_dump(exclude={'replicas'}), rules)}"
        for _ in range(model.replicas.desired):
            posts.append(Post(f"{pool}-{taken[pool]}", "replica", model=model))
            taken[pool] += 1
    return posts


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
