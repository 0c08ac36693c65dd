"""What one replica holds, and which nodes may give it."""

import re
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from queue_service.base.validation import Document
from queue_service.settings import topologies

_WORD = r"[A-Za-z0-9]([A-Za-z0-9._-]{0,61}[A-Za-z0-9])?"
_LABEL_KEY = re.compile(rf"([a-z0-9][a-z0-9.-]{{0,251}}[a-z0-9]/)?{_WORD}")
_SELECTOR = re.compile(rf"!?({_WORD}|in\({_WORD}(,{_WORD})*\))")
_MOST_ON_A_HOST = 64
_RAYS_OWN = ("CPU", "GPU", "TPU", "memory", "object_store_memory", "bundle")


def _as_text(value: Any) -> Any:
    """YAML reads `spot: true` and `zone: 3` as other types."""
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, int) else value


def _check_labels(labels: dict[str, str]) -> dict[str, str]:
    tidy = {key: "".join(value.split()) if "(" in value else value for key, value in labels.items()}
    for key, value in tidy.items():
        if not _LABEL_KEY.fullmatch(key):
            raise ValueError(f"{key!r} is not a label's name, such as ray.io/market-type")
        if not _SELECTOR.fullmatch(value):
            raise ValueError(f"{key} must be a value, !value, in(a,b) or !in(a,b)")
    return tidy


Labels = Annotated[
    dict[str, Annotated[str, BeforeValidator(_as_text)]],
    Field(max_length=32),
    AfterValidator(_check_labels),
]
_Amount = Annotated[float, Field(ge=0.0001, le=10_000)]


class Accelerator(Document):
    type: str | None = Field(None, pattern=f"^{_WORD}$")
    """Ray's name for it, such as L4 or TPU-V6E. None is any GPU."""
    count: int = Field(1, ge=1, le=16_384)
    """GPUs or chips, over all of the replica's hosts."""
    hosts: int = Field(1, ge=1, le=4096)
    topology: str | None = None
    """That of a whole TPU slice. It decides `count` and `hosts`."""
    labels: Labels = Field(default_factory=dict)
    cpus: float = Field(0, ge=0, le=1024)
    """Reserved on each host, as `resources` are."""
    resources: dict[str, _Amount] = Field(default_factory=dict, max_length=32)

    @model_validator(mode="before")
    @classmethod
    def _fill_in(cls, data: Any) -> Any:
        if isinstance(data, str):
            data = {"type": data}
        if not isinstance(data, dict):
            return data
        kind = data.get("type")
        if is_tpu := isinstance(kind, str) and kind.upper().startswith("TPU"):
            data = data | {"type": topologies.tpu_type(kind)}
        if data.get("topology") is None:
            return data
        if not is_tpu:
            raise ValueError("topology is for a TPU, such as {type: TPU-V6E, topology: 4x4}")
        shape = topologies.shape(data["type"], str(data["topology"]))._asdict()
        for name in ("count", "hosts"):
            if str(data.get(name, shape[name])) != str(shape[name]):
                raise ValueError(f"this topology has {name} {shape[name]}: leave {name} out")
        return data | shape

    @model_validator(mode="after")
    def _check_shape(self) -> Self:
        if self.is_tpu and self.topology is None and (self.hosts > 1 or self.count > 8):
            raise ValueError("a TPU on several hosts needs a topology, such as 4x4")
        if self.is_tpu and self.per_host not in (1, 2, 4, 8):
            raise ValueError("a replica takes 1, 2, 4 or 8 of a TPU host's chips")
        if self.count % self.hosts:
            raise ValueError(f"count ({self.count}) can't be spread evenly on {self.hosts} hosts")
        if self.per_host > _MOST_ON_A_HOST:
            raise ValueError(f"count is above {_MOST_ON_A_HOST} for one host: set hosts")
        if taken := [name for name in self.resources if name in _RAYS_OWN]:
            raise ValueError(f"resources can't name Ray's own {taken[0]}: use count or cpus")
        return self

    @property
    def is_tpu(self) -> bool:
        return (self.type or "").startswith("TPU")

    @property
    def per_host(self) -> int:
        return self.count // self.hosts

    def __str__(self) -> str:
        kind = self.type or "GPU"
        what = f"{kind} {self.topology}" if self.topology else f"{self.count} x {kind}"
        hosts = f" on {self.hosts} hosts" if self.hosts > 1 else ""
        marks = [f"{key}={value}" for key, value in self.labels.items()] + [*self.resources]
        return what + hosts + (f" ({', '.join(marks)})" if marks else "")
