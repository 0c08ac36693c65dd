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

KILLS_TO_CONVICT = 2

_LOSSES_TO_SUSPECT = 3
_COMPANY = (16, 4, 1)
"""The size of a suspect's group, by its losses from `_LOSSES_TO_SUSPECT` on."""
LOSSES_TO_CONVICT = 10
"""This is high because these crashes were not observed: each may have been a lost node."""


class Suspects:
    """The state of one replica's search for a poison request."""

    def __init__(self) -> None:
        self._groups: deque[list[Claim]] = deque()
        self._accused: list[Claim] = []
        self._on_trial: list[Claim] = []
        self._has_company = False
        self._kills: Counter[int] = Counter()

    @property
    def at_large(self) -> bool:
        """Whether a search is on. If so, the replica starts only what `next_group` returns."""
        return bool(self._groups or self._accused or self._on_trial)

    @property
    def tries_one_alone(self) -> bool:
        return len(self._on_trial) == 1 and not self._has_company

    def is_alone(self, claim: Claim) -> bool:
        return self.tries_one_alone and claim in self._on_trial

    def accuse(self, claim: Claim) -> None:
        self._accused.append(claim)

    def narrow(self, accused: list[Claim], advanced: list[Claim]) -> list[Claim]:
        """Add the requests that a crash interrupted, and return those that are now cleared."""
        self._accused += accused
        if accused and self._on_trial:
            cleared = [claim for group in (advanced, *self._groups) for claim in group]
            self._groups.clear()
            return cleared
        if advanced:
            self._groups.appendleft(advanced)
        return []

    def convicts(self, claim: Claim) -> bool:
        """Count a crash against a request that ran alone, and return whether it is poison."""
        if self.is_alone(claim):
            self._kills[claim.token] += 1
        return self._kills[claim.token] >= KILLS_TO_CONVICT

    def screen(self, claims: list[Claim]) -> list[Claim] | None:
        """Start a search if any new claim is suspect, and return the claims that it excludes."""
        if struck := next((claim for claim in claims if claim.strikes), None):
            self._groups.append([struck])
            return [claim for claim in claims if claim is not struck]
        lost = [claim for claim in claims if claim.losses >= _LOSSES_TO_SUSPECT]
        if not lost:
            return None
        steps = max(claim.losses for claim in lost) - _LOSSES_TO_SUSPECT
        group = lost[: _COMPANY[min(steps, len(_COMPANY) - 1)]]
        self._groups.append(group)
        return [claim for claim in claims if claim not in group]

    def next_group(self) -> list[Claim] | None:
        """Return the requests to try next, or None once the search is over.

        They stay suspects until `try_group`, so none is lost if the engine fails its test prompt.
        """
        accused, self._accused, self._on_trial = self._accused, [], []
        half = len(accused) // 2
        self._groups.extend(group for group in (accused[:half], accused[half:]) if group)
        if self._groups:
            return self._groups[0]
        self._kills.clear()
        return None

    def try_group(self, *, has_company: bool) -> None:
        self._on_trial, self._has_company = self._groups.popleft(), has_company

    def release(self) -> list[Claim]:
        """Give up the search, and return the requests that it still held."""
        waiting = [claim for group in (*self._groups, self._accused) for claim in group]
        self._groups.clear()
        self._accused, self._on_trial = [], []
        self._kills.clear()
        return waiting
