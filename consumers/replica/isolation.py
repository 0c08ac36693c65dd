"""Poison isolation: find the request that kills an engine, without failing those beside it.

Requests that crashed together run again in halves, on an engine that has answered a test prompt.
When a half crashes again, the search narrows to it and the rest return to the queue. Only a request
that crashes alone is failed. On an `openai` server, that means alone on the server: see
`server_lock`.

A half need not run to its end. A poison request that resumes from its checkpoint crashes at once,
so a request that has made progress is cleared, and the next half starts beside it. Clearing a
poison request by mistake costs little: it has to make progress each time, so that can't repeat
forever.

The search is local to the replica, so other replicas continue. A request can also destroy the
search, by killing the replica's process or an engine that then stays down. So the ledger counts
each request's lost replicas, and a replica that claims one with several starts from a small group.
"""

from collections import Counter, deque

from queue_service.ledger.queue.claims import Claim

CRASHES_TO_FAIL = 2

_LOSSES_TO_SUSPECT = 3
_GROUP_SIZES = (16, 4, 1)
"""The size of a suspect's group, by its losses from `_LOSSES_TO_SUSPECT` on."""
LOSSES_TO_FAIL = 10
"""This is high because these crashes were not observed: each may have been a lost node."""


class PoisonIsolation:
    """The state of one replica's search for a poison request."""

    def __init__(self) -> None:
        self._groups: deque[list[Claim]] = deque()
        self._suspects: list[Claim] = []
        self._testing: list[Claim] = []
        self._has_others = False
        self._crashes: Counter[int] = Counter()

    @property
    def is_searching(self) -> bool:
        """Whether a search is on. If so, the replica starts only what `next_group` returns."""
        return bool(self._groups or self._suspects or self._testing)

    @property
    def tries_one_alone(self) -> bool:
        return len(self._testing) == 1 and not self._has_others

    def is_alone(self, claim: Claim) -> bool:
        return self.tries_one_alone and claim in self._testing

    def add_suspect(self, claim: Claim) -> None:
        self._suspects.append(claim)

    def narrow(self, suspects: list[Claim], advanced: list[Claim]) -> list[Claim]:
        """Add the requests that a crash interrupted, and return those that are now cleared."""
        self._suspects += suspects
        if suspects and self._testing:
            cleared = [claim for group in (advanced, *self._groups) for claim in group]
            self._groups.clear()
            return cleared
        if advanced:
            self._groups.appendleft(advanced)
        return []

    def confirms_poison(self, claim: Claim) -> bool:
        """Count a crash against a request that ran alone, and return whether it is poison."""
        if self.is_alone(claim):
            self._crashes[claim.token] += 1
        return self._crashes[claim.token] >= CRASHES_TO_FAIL

    def screen(self, claims: list[Claim]) -> list[Claim] | None:
        """Start a search if any new claim is suspect, and return the claims that it excludes."""
        if struck := next((claim for claim in claims if claim.strikes), None):
            self._groups.append([struck])
            return [claim for claim in claims if claim is not struck]
        lost = [claim for claim in claims if claim.losses >= _LOSSES_TO_SUSPECT]
        if not lost:
            return None
        steps = max(claim.losses for claim in lost) - _LOSSES_TO_SUSPECT
        group = lost[: _GROUP_SIZES[min(steps, len(_GROUP_SIZES) - 1)]]
        self._groups.append(group)
        return [claim for claim in claims if claim not in group]

    def next_group(self) -> list[Claim] | None:
        """Return the requests to try next, or None once the search is over.

        They stay suspects until `try_group`, so none is lost if the engine fails its test prompt.
        """
        suspects, self._suspects, self._testing = self._suspects, [], []
        half = len(suspects) // 2
        self._groups.extend(group for group in (suspects[:half], suspects[half:]) if group)
        if self._groups:
            return self._groups[0]
        self._crashes.clear()
        return None

    def try_group(self, *, has_others: bool) -> None:
        self._testing, self._has_others = self._groups.popleft(), has_others

    def release(self) -> list[Claim]:
        """Give up the search, and return the requests that it still held."""
        waiting = [claim for group in (*self._groups, self._suspects) for claim in group]
        self._groups.clear()
        self._suspects, self._testing = [], []
        self._crashes.clear()
        return waiting
