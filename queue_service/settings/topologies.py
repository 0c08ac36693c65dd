"""The valid TPU slice shapes. The API can't import Ray's list, so a test compares the two."""

import itertools
import math
from typing import NamedTuple

from queue_service.base import wording

_CHIPS_PER_HOST = 4
_SHAPES_2D = ("4x4", "4x8", "8x8", "8x16", "16x16")
_SINGLE_HOST = ("1x1", "2x2", "2x4")
_ALIASES = {"TPU-V5E": "TPU-V5LITEPOD"}


def _shapes_3d(*longest: int) -> tuple[str, ...]:
    sides = itertools.product(*(range(4, most + 1, 4) for most in longest))
    return ("2x2x1", "2x2x2", "2x2x4", "2x4x4", *("x".join(map(str, each)) for each in sides))


TOPOLOGIES = {
    "TPU-V2": _SHAPES_2D,
    "TPU-V3": ("2x2", *_SHAPES_2D, "16x32", "32x32"),
    "TPU-V4": _shapes_3d(12, 12, 16),
    "TPU-V5P": _shapes_3d(16, 16, 24),
    "TPU-V5LITEPOD": _SINGLE_HOST + _SHAPES_2D,
    "TPU-V6E": _SINGLE_HOST + _SHAPES_2D,
    "TPU-V7X": _shapes_3d(16, 24, 24),
}


class Shape(NamedTuple):
    """The chips and hosts of a TPU slice."""

    topology: str
    count: int  # type: ignore[assignment]
    hosts: int


def tpu_type(name: str) -> str:
    """Return Ray's name for a TPU type."""
    name = _ALIASES.get(name.upper(), name.upper())
    if name not in TOPOLOGIES:
        raise ValueError(wording.unknown("TPU type", name, list(TOPOLOGIES)))
    return name


def shape(kind: str, topology: str) -> Shape:
    topology = "".join(topology.lower().replace("\N{MULTIPLICATION SIGN}", "x").split())
    if topology not in (known := TOPOLOGIES[kind]):
        some = ", ".join(known[:8]) + (" and larger ones" if len(known) > 8 else "")
        raise ValueError(f"a {kind} has no topology {wording.quoted(topology)}. It has {some}")
    chips = math.prod(map(int, topology.split("x")))
    return Shape(topology, chips, 1 if topology in _SINGLE_HOST else chips // _CHIPS_PER_HOST)
