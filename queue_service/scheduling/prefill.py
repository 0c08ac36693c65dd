"""Limit the uncached bytes of a tenant's long prompts that a replica has claimed and not yet read.

An engine reads prompts one after another. Those that wait for it are better left in the queue,
where a free replica can take them and their relatives can still join them. But some servers read
many at once, so the limit rises for as long as nothing waits.
"""

BYTES_PER_SECOND = 200_000
"""About how fast a GPU reads a prompt. Only short waits are derived from it."""
LEAST_BYTES = 96 << 10
_FOR_BACKLOG = 160 << 10


class PrefillLimit:
    """The current limit, adjusted by load readings."""

    def __init__(self) -> None:
        self.value: float = LEAST_BYTES
        self.is_reached = False

    def room(self, unread: list[float], *, has_backlog: bool = False) -> float:
        """Return the bytes that may be added. One more prompt always waits behind the first.

        Under a backlog a replica claims some more than it sends, so that its engine never waits.
        """
        room = max(self.value + has_backlog * _FOR_BACKLOG - sum(unread), len(unread) < 2)
        self.is_reached |= room <= 0
        return room

    def on_load(self, unread: list[float], *, sent: int, running: int, waiting: int) -> None:
        """`sent` of our requests are in the engine, whose gauges are `running` and `waiting`."""
        if waiting:
            self.value = LEAST_BYTES + sum(unread[: max(len(unread) - waiting, 0)])
        elif self.is_reached and sent - running <= len(unread) / 4:
            self.value = max(self.value, 2 * sum(unread))
        self.is_reached = False


def load_of(unread: list[float], held: int, limit: int) -> float:
    """Return how busy a replica is, from 0 to 1."""
    return min((sum(unread) / LEAST_BYTES + held / limit) / 2, 1)
