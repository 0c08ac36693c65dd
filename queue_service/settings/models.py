"""The settings of a model."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, Any, NamedTuple, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from queue_service.base.validation import Document
from queue_service.protocol.body_fields import Stop, TokenId
from queue_service.settings.accelerators import Accelerator
from queue_service.settings.engines import EngineSettings, Text
from queue_service.settings.parallelism import parallel_args
from queue_service.settings.prompt_format import PromptFormat
from queue_service.settings.scaling import Replicas


def _check_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._:/@+-]{0,199}", name):
        raise ValueError("must be 1 to 200 ASCII letters and digits, with any of ._:/@+- between")
    return name


Name = Annotated[str, AfterValidator(_check_name)]
MAX_STOPS = 16


class Target(NamedTuple):
    """What a name in a request stands for."""

    name: str
    """The model or the adapter, under which the request is listed and its usage is counted."""
    model: str
    """The model whose replicas run it."""

    @property
    def is_adapter(self) -> bool:
        return self.name != self.model


class ModelSettings(Document):
    """One entry of `models`: a pool of identical replicas that serve a model's queue."""

    name: Name
    """The name that requests use. Entries with the same name are pools that share one queue."""
    weights: str | None = None
    """A Hugging Face id or a local path. For the `openai` engine, the model's name on the
    server."""
    revision: str | None = None
    """A commit, branch or tag of the weights. Change it to roll out new weights."""
    aliases: list[Name] = Field(default_factory=list, max_length=100)
    """Other names that requests may use for the model."""
    adapters: dict[Name, Text] = Field(default_factory=dict, max_length=1000)
    """LoRA adapters that the model's replicas also serve: the name that requests use, and a folder
    in PEFT's format. A relative path starts at the settings file. For the `openai` engine, give the
    adapter's name on the server."""
    max_adapters: int = Field(8, ge=1, le=256)
    """The most adapters that one replica runs at once, as vLLM's `max_loras`. Others take turns."""
    engine: EngineSettings
    """What runs the model. If unset, `vllm` with an accelerator and `transformers` without.
    `engine: vllm` means `{type: vllm}`."""
    accelerator: Accelerator | None = None
    """The devices of each replica. If unset, none."""
    replicas: Replicas = Replicas()
    """The size of the pool."""
    max_in_flight: int = Field(2048, ge=1, le=10_000)
    """The most requests that one replica claims at once. A replica finds its own concurrency limit
    below this. The default covers the 1,024 that vLLM runs on a large GPU."""
    prompt_format: PromptFormat | None = None
    """Replaces the model's chat template."""
    stop: list[Stop | Annotated[TokenId, Field(strict=True)]] = Field([], max_length=MAX_STOPS)
    """Strings and token ids that end every answer, in addition to the request's own. Special tokens
    don't appear in the text, so list their ids."""
    allow_token_ids: bool = False
    """Accept token ids as an embedding's `input`. They must come from this model's tokenizer."""

    @cached_property
    def targets(self) -> dict[str, Target]:
        own = dict.fromkeys([self.name, *self.aliases], Target(self.name, self.name))
        return own | {name: Target(name, self.name) for name in self.adapters}

    @property
    def reads_weights(self) -> bool:
        return self.engine.type in ("vllm", "transformers")

    @property
    def adapter_slots(self) -> int:
        given = self.engine.args.get("max_loras") if self.engine.type == "vllm" else None
        return given if isinstance(given, int) else min(self.max_adapters, len(self.adapters))

    @field_validator("stop", mode="before")
    @classmethod
    def _wrap_in_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str | int) else stop or []

    @model_validator(mode="before")
    @classmethod
    def _default_engine(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        engine = data.get("engine") or {}
        if isinstance(engine, str):
            engine = {"type": engine}
        if isinstance(engine, dict):
            default = "transformers" if data.get("accelerator") is None else "vllm"
            engine = {"type": default} | engine
        return data | {"engine": engine}

    @model_validator(mode="after")
    def _check_weights(self) -> Self:
        if not self.weights and self.reads_weights:
            raise ValueError(f"the {self.engine.type} engine needs `weights`: a hub id or a folder")
        return self

    @model_validator(mode="after")
    def _check_devices(self) -> Self:
        if self.engine.type == "vllm":
            parallel_args(self.accelerator, self.engine.args)
        if self.engine.type == "transformers" and self.accelerator and self.accelerator.hosts > 1:
            raise ValueError("the transformers engine runs on one host: use vllm")
        return self

    @model_validator(mode="after")
    def _check_prompt_format(self) -> Self:
        if self.prompt_format and self.engine.type == "openai":
            raise ValueError("prompt_format can't apply, since the server builds the prompts")
        if (
            self.prompt_format
            and self.engine.type == "vllm"
            and "chat_template" in self.engine.args
        ):
            raise ValueError("give prompt_format or the engine's chat_template, and not both")
        return self


def check_names(models: Sequence[ModelSettings]) -> None:
    """Raise `ValueError` if one name would stand for two things."""
    meanings = {model.name: Target(model.name, model.name) for model in models}
    for index, model in enumerate(models):
        names = [("aliases", n, model.name) for n in model.aliases]
        for key, name, meant in names + [("adapters", n, n) for n in model.adapters]:
            target = Target(meant, model.name)
            if name == model.name or meanings.setdefault(name, target) != target:
                raise ValueError(f"models[{index}].{key}: the name {name!r} is already in use")


def check_adapters(models: Sequence[ModelSettings]) -> None:
    """Raise `ValueError` if a model's pools differ in their adapters, as any may run alone."""
    for index, pool in enumerate(models):
        listed = {name for other in models if other.name == pool.name for name in other.adapters}
        if missing := sorted(listed - pool.adapters.keys()):
            raise ValueError(
                f"models[{index}].adapters: needs {missing[0]!r}, "
                f"which another pool of {pool.name!r} has"
            )
