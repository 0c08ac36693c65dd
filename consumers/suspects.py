"""Find the request that kills an engine, without blaming those that ran beside it."""

from collections import Counter, deque

from queue_service.ledger.claims import Claim

KILLS_TO_CONVICT = 2


class Suspects:
    """Requests caught in an engine's death run again in halves, until one is caught alone."""

    def __init__(self) -> None:
        self._groups: deque[list[Claim]] = deque()
        self._kills: Counter[int] = Counter()
        self.at_large = False
        """Whether a search is on. While it is, the replica runs only what `next_group` gives."""

    def caught(self, claims: list[Claim]) -> Claim | None:
        """Note a death. Return the request that has now proved to be its cause, if any."""
        if len(claims) == 1:
            self._kills[claims[0].token] += 1
            if self._kills[claims[0].token] >= KILLS_TO_CONVICT:
                return claims[0]
        self.at_large = True
        half = len(claims) // 2
        self._groups.extend(group for group in (claims[:half], claims[half:]) if group)
        return None

    def next_group(self) -> list[Claim]:
        """Requests to run with nothing beside them. Empty once the search is over."""
        if self._groups:
            return self._groups.popleft()
        self._kills.clear()
        self.at_large = False
        return []

    def release(self) -> list[Claim]:
        """Give up the search, and return the requests that it still held."""
        waiting = [claim for group in self._groups for claim in group]
        self._groups.clear()
        return waiting
