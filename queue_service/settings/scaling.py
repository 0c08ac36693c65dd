"""The bounds and the pace of a pool's size."""

from typing import Any, Self

from pydantic import Field, model_validator

from queue_service.base.validation import Document
from queue_service.settings.durations import Delay, Seconds

_NONE = (0, "0")
"""The environment gives text."""


class Replicas(Document):
    min: int = Field(1, ge=0, le=10_000)
    max: int = Field(1, ge=0, le=10_000)
    initial: int | None = Field(None, ge=0, le=10_000)
    """The count when `workers` starts and finds none of the model's replicas."""
    up_delay: Delay = 5
    down_delay: Delay | None = None
    """Unset, it follows the time that a replica takes to start."""
    clear_within: Seconds | None = None
    """How soon a backlog should be gone. Unset, it follows that time too."""
    target_in_flight: float | None = Field(None, gt=0, allow_inf_nan=False)
    """Requests a replica, until a speed has been measured."""

    @model_validator(mode="before")
    @classmethod
    def _fill_in(cls, data: Any) -> Any:
        if isinstance(data, int | str):
            return {"min": data, "max": data}
        if isinstance(data, dict) and "min" in data and "max" not in data:
            return data | {"max": 1 if data["min"] in _NONE else data["min"]}
        if isinstance(data, dict) and data.get("max") in _NONE:
            return {"min": 0} | data
        return data

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.min > self.max:
            raise ValueError(f"min ({self.min}) is above max ({self.max})")
        if self.initial is not None and self.initial > self.max:
            raise ValueError(f"initial ({self.initial}) is above max ({self.max})")
        return self
