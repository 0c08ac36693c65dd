"""A rate limit."""

import re
from typing import NamedTuple, Self

BULK_SHARE = 0.5
"""The part of a period's requests that batches and sources may start at once. They leave the rest
to submits, which can't wait."""

_RATE = re.compile(r"([1-9][0-9]{0,9}) ?/ ?(s|sec|second|m|min|minute|h|hour|d|day)")
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}


class Rate(NamedTuple):
    """So many requests in so many seconds. They may all come at once."""

    requests: int
    seconds: int

    @classmethod
    def parse(cls, text: object) -> Self:
        if not (isinstance(text, str) and (match := _RATE.fullmatch(text))):
            raise ValueError("must be requests per s, min, hour or day, such as 600/min")
        return cls(int(match[1]), _SECONDS[match[2][0]])

    @property
    def per_second(self) -> float:
        return self.requests / self.seconds

    @property
    def bulk_burst(self) -> float:
        return max(BULK_SHARE * self.requests, 1)
