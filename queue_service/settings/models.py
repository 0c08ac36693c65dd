"""The settings of one entry under `models`: a pool of replicas that drains a model's queue."""

import re
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, model_validator

from queue_service.settings.engines import EngineSettings
from queue_service.validation import Document


def _check_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._:/@+-]{0,199}", name):
        raise ValueError("must be 1 to 200 ASCII letters and digits, with any of ._:/@+- between")
    return name


Name = Annotated[str, AfterValidator(_check_name)]


class Accelerator(Document):
    """What one replica holds. `type` is Ray's name for it, such as L4 or TPU-V6E."""

    type: str | None = None
    count: int = Field(1, ge=1, le=64)

    @property
    def is_tpu(self) -> bool:
        return (self.type or "").upper().startswith("TPU")


class Replicas(Document):
    min: int = Field(1, ge=0, le=10_000)
    max: int = Field(1, ge=0, le=10_000)

    @model_validator(mode="before")
    @classmethod
    def _fill_in(cls, data: Any) -> Any:
        if isinstance(data, int | str):
            return {"min": data, "max": data}
        if isinstance(data, dict) and data.keys() == {"min"}:
            return data | {"max": data["min"] or 1}
        if data == {"max": 0}:
            return {"min": 0, "max": 0}
        return data

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.min > self.max:
            raise ValueError(f"min ({self.min}) is above max ({self.max})")
        return self

    @property
    def desired(self) -> int:
        """The fixed size of the pool. A `min` of 0 still gets one, or its queue would not move."""
        return min(max(self.min, 1), self.max)


class ModelSettings(Document):
    name: Name
    weights: str | None = None
    revision: str | None = None
    engine: EngineSettings
    accelerator: Accelerator | None = None
    replicas: Replicas = Replicas()
    max_in_flight: int = Field(2048, ge=1, le=10_000)
    """Only a cap: a replica finds its own level. vLLM runs 1,024 at once on a large GPU."""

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
