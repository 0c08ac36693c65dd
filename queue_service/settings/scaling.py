"""The autoscaling settings of a pool."""

from typing import Any, Self

from pydantic import Field, model_validator

from queue_service.base.validation import Document
from queue_service.settings.durations import Delay, Seconds

_ZERO = (0, "0")
"""An environment variable supplies the number as text."""


class Replicas(Document):
    """How many replicas a pool has, and how fast that changes. `replicas: 2` is a fixed size."""

    min: int = Field(1, ge=0, le=10_000)
    """The fewest replicas. With 0, an idle model holds no accelerator."""
    max: int = Field(1, ge=0, le=10_000)
    """The most replicas. If only `min` is set, this equals `min`, or 1 if `min` is 0."""
    initial: int | None = Field(None, ge=0, le=10_000)
    """The count when `workers` starts and finds no replica of the model. It holds until they are
    ready, and then for `down_delay`. If unset, `min`."""
    up_delay: Delay = 5
    """How long higher demand must last before the pool grows. The first replica doesn't wait."""
    down_delay: Delay | None = None
    """How long lower demand must last before the pool shrinks. If unset, the time that a replica
    takes to start, kept between 30 s and 15 minutes."""
    clear_within: Seconds | None = None
    """How soon a backlog should be cleared. The shortest among a model's pools applies. If unset,
    three times a replica's start time, and at least 10 s."""
    target_in_flight: float | None = Field(None, gt=0, allow_inf_nan=False)
    """Unfinished requests per replica, used only until a replica's speed has been measured. The
    first value among a model's pools applies."""

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, data: Any) -> Any:
        if isinstance(data, int | str):
            return {"min": data, "max": data}
        if isinstance(data, dict) and "min" in data and "max" not in data:
            return data | {"max": 1 if data["min"] in _ZERO else data["min"]}
        if isinstance(data, dict) and data.get("max") in _ZERO:
            return {"min": 0} | data
        return data

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.min > self.max:
            raise ValueError(f"min ({self.min}) is above max ({self.max})")
        if self.initial is not None and self.initial > self.max:
            raise ValueError(f"initial ({self.initial}) is above max ({self.max})")
        return self
