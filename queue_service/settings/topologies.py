"""The TPU slices that exist, which the API must know without Ray. A test compares the two."""

import itertools
import math
from typing import NamedTuple

from queue_service.base import wording

_CHIPS_A_HOST = 4
_FLAT = ("4x4", "4x8", "8x8", "8x16", "16x16")
_SMALL = ("1x1", "2x2", "2x4")
_OTHER_NAMES = {"TPU-V5E": "TPU-V5LITEPOD"}


def _solid(*longest: int) -> tuple[str, ...]:
    sides = itertools.product(*(range(4, most + 1, 4) for most in longest))
    return ("2x2x1", "2x2x2", "2x2x4", "2x4x4", *("x".join(map(str, each)) for each in sides))


TOPOLOGIES = {
    "TPU-V2": _FLAT,
    "TPU-V3": ("2x2", *_FLAT, "16x32", "32x32"),
    "TPU-V4": _solid(12, 12, 16),
    "TPU-V5P": _solid(16, 16, 24),
    "TPU-V5LITEPOD": _SMALL + _FLAT,
    "TPU-V6E": _SMALL + _FLAT,
    "TPU-V7X": _solid(16, 24, 24),
}


class Shape(NamedTuple):
    topology: str
    count: int  # type: ignore[assignment]
    hosts: int


def tpu_type(name: str) -> str:
    """As Ray spells it."""
    name = _OTHER_NAMES.get(name.upper(), name.upper())
    if name not in TOPOLOGIES:
        raise ValueError(wording.unknown("TPU type", name, list(TOPOLOGIES)))
    return name


def shape(kind: str, topology: str) -> Shape:
    topology = "".join(topology.lower().replace("\N{MULTIPLICATION SIGN}", "x").split())
    if topology not in (known := TOPOLOGIES[kind]):
        some = ", ".join(known[:8]) + (" and larger ones" if len(known) > 8 else "")
        raise ValueError(f"a {kind} has no topology {wording.quoted(topology)}. It has {some}")
    chips = math.prod(map(int, topology.split("x")))
    return Shape(topology, chips, 1 if topology in _SMALL else chips // _CHIPS_A_HOST)
