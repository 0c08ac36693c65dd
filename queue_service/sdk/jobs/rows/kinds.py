"""The types of the columns that a job writes."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

Scalar = Literal["string", "integer", "number", "float32", "boolean", "json"]
"""A `json` column holds any value, which a typed format stores as JSON text."""


@dataclass(frozen=True, slots=True)
class ListOf:
    """A list whose items have one kind."""

    item: "Kind"


@dataclass(frozen=True, slots=True)
class StructOf:
    """An object with known keys, each with its own kind."""

    fields: tuple[tuple[str, "Kind"], ...]


Kind: TypeAlias = Scalar | ListOf | StructOf

VECTOR = ListOf("float32")
