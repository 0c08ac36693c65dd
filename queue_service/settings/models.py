"""The settings of a model."""

import re
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from queue_service.base.validation import Document
from queue_service.protocol.body_fields import Stop, TokenId
from queue_service.settings.accelerators import Accelerator
from queue_service.settings.engines import EngineSettings
from queue_service.settings.parallelism import parallel_args
from queue_service.settings.prompt_format import PromptFormat
from queue_service.settings.scaling import Replicas


def _check_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._:/@+-]{0,199}", name):
        raise ValueError("must be 1 to 200 ASCII letters and digits, with any of ._:/@+- between")
    return name


Name = Annotated[str, AfterValidator(_check_name)]
MAX_STOPS = 16


class ModelSettings(Document):
    """One entry of `models`: a pool of identical replicas that serve a model's queue."""

    name: Name
    """The name that requests use. Entries with the same name are pools that share one queue."""
    weights: str | None = None
    """A Hugging Face id or a local path. For the `openai` engine, the model's name on the
    server."""
    revision: str | None = None
    """A commit, branch or tag of the weights. Change it to roll out new weights."""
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
        if not self.weights and self.engine.type in ("vllm", "transformers"):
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
