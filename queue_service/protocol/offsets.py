"""Positions in Kafka topics. The ledger stores them, and intake reads on from them."""

from dataclasses import dataclass

Partition = tuple[str, int]


@dataclass(frozen=True, slots=True)
class Position:
    """A place in a partition. It means nothing in another generation of the topic."""

    generation: str
    offset: int
