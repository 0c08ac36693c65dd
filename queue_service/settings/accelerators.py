"""The accelerators of one replica, and the labels that select its nodes."""

import re
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from queue_service.base.validation import Document
from queue_service.settings import topologies

_WORD = r"[A-Za-z0-9]([A-Za-z0-9._-]{0,61}[A-Za-z0-9])?"
_LABEL_KEY = re.compile(rf"([a-z0-9][a-z0-9.-]{{0,251}}[a-z0-9]/)?{_WORD}")
_SELECTOR = re.compile(rf"!?({_WORD}|in\({_WORD}(,{_WORD})*\))")
_MAX_PER_HOST = 64
_BUILT_IN_RESOURCES = ("CPU", "GPU", "TPU", "memory", "object_store_memory", "bundle")


def _as_text(value: Any) -> Any:
    """Label values are strings, but YAML reads `true` and `3` as other types."""
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, int) else value


def _check_labels(labels: dict[str, str]) -> dict[str, str]:
    cleaned = {key: "".join(text.split()) if "(" in text else text for key, text in labels.items()}
    for key, value in cleaned.items():
        if not _LABEL_KEY.fullmatch(key):
            raise ValueError(f"{key!r} is not a valid label name, such as ray.io/market-type")
        if not _SELECTOR.fullmatch(value):
            raise ValueError(f"{key} must be a value, !value, in(a,b) or !in(a,b)")
    return cleaned


Labels = Annotated[
    dict[str, Annotated[str, BeforeValidator(_as_text)]],
    Field(max_length=32),
    AfterValidator(_check_labels),
]
_Amount = Annotated[float, Field(ge=0.0001, le=10_000)]


class Accelerator(Document):
    """The GPUs or TPU chips that one replica holds. `accelerator: L4` means `{type: L4}`."""

    type: str | None = Field(None, pattern=f"^{_WORD}$")
    """Ray's name for the device, such as `L4`, `H100` or `TPU-V6E`. If unset, any GPU."""
    count: int = Field(1, ge=1, le=16_384)
    """The number of GPUs or chips over all of the replica's hosts, at most 64 per host."""
    hosts: int = Field(1, ge=1, le=4096)
    """The number of nodes that the devices are spread over, evenly."""
    topology: str | None = None
    """The shape of a whole TPU slice, such as `4x4`. It determines `count` and `hosts`."""
    labels: Labels = Field(default_factory=dict)
    """Ray labels that each host must have. A value is `x`, `!x`, `in(x,y)` or `!in(x,y)`."""
    cpus: float = Field(0, ge=0, le=1024)
    """CPUs to reserve on each host."""
    resources: dict[str, _Amount] = Field(default_factory=dict, max_length=32)
    """Custom Ray resources to reserve on each host."""

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, data: Any) -> Any:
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
        if self.per_host > _MAX_PER_HOST:
            raise ValueError(f"count is above {_MAX_PER_HOST} for one host: set hosts")
        if taken := [name for name in self.resources if name in _BUILT_IN_RESOURCES]:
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
        constraints = [f"{key}={value}" for key, value in self.labels.items()] + [*self.resources]
        return what + hosts + (f" ({', '.join(constraints)})" if constraints else "")
