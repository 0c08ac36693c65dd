"""The settings of one entry under `models`: a pool of replicas that drains a model's queue."""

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
    name: Name
    weights: str | None = None
    revision: str | None = None
    engine: EngineSettings
    accelerator: Accelerator | None = None
    replicas: Replicas = Replicas()
    max_in_flight: int = Field(2048, ge=1, le=10_000)
    """Only a cap: a replica finds its own level. vLLM runs 1,024 at once on a large GPU."""
    prompt_format: PromptFormat | None = None
    stop: list[Stop | Annotated[TokenId, Field(strict=True)]] = Field([], max_length=MAX_STOPS)
    """Texts and token ids that end every answer, beside a request's own."""
    allow_token_ids: bool = False
    """Whether an embedding's input may be token ids. They must be of this model's tokenizer."""

    @field_validator("stop", mode="before")
    @classmethod
    def _take_one_stop(cls, stop: Any) -> Any:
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
