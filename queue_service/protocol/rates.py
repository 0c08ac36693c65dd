"""A rate limit."""

from typing import NamedTuple


class Rate(NamedTuple):
    """So many requests in so many seconds. They may all come at once."""

    requests: int
    seconds: int

    @property
    def per_second(self) -> float:
        return self.requests / self.seconds
