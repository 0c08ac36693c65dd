"""The bounds and the pace of a pool's size."""

from typing import Any, Self

from pydantic import Field, model_validator

from queue_service.validation import Document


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
