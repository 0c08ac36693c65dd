"""Find the request that kills an engine, without blaming those that ran beside it.

Requests that went down together run again in halves, on an engine that has answered a test prompt.
When a half goes down again, the search narrows to it and the rest return to the queue. Only a
request that goes down alone is to blame. On an `openai` server, that means alone on the server:
see `server_lock`.

A half need not run to its end. A poison that resumes from its checkpoint kills at once, so a
request that has advanced is cleared, and the next half starts beside it. Clearing a poison by
mistake costs little: it has got further, and so can't be cleared for ever.

This search lives in the replica, so that the other replicas go on. A request can also take the
search with it, by killing the replica's process, or an engine that then stays away. So the ledger
counts each request's losses, and whoever claims one with several starts from a small group.
"""

from collections import Counter, deque

from queue_service.ledger.queue.claims import Claim

KILLS_TO_CONVICT = 2

_LOSSES_TO_SUSPECT = 3
_COMPANY = (16, 4, 1)
"""The size of a suspect's group, by its losses from `_LOSSES_TO_SUSPECT` on."""
LOSSES_TO_CONVICT = 10
"""High, because nobody saw these deaths: each may have been a lost node."""


class Suspects:
    def __init__(self) -> None:
        self._groups: deque[list[Claim]] = deque()
        self._accused: list[Claim] = []
        self._on_trial: list[Claim] = []
        self._has_company = False
        self._kills: Counter[int] = Counter()

    @property
    def at_large(self) -> bool:
        """Whether a search is on. While it is, the replica starts only what `next_group` gives."""
        return bool(self._groups or self._accused or self._on_trial)

    @property
    def tries_one_alone(self) -> bool:
        return len(self._on_trial) == 1 and not self._has_company

    def is_alone(self, claim: Claim) -> bool:
        return self.tries_one_alone and claim in self._on_trial

    def accuse(self, claim: Claim) -> None:
        self._accused.append(claim)

    def narrow(self, accused: list[Claim], advanced: list[Claim]) -> list[Claim]:
        """Note who was caught in a death, and return those that the search no longer needs."""
        self._accused += accused
        if accused and self._on_trial:
            cleared = [claim for group in (advanced, *self._groups) for claim in group]
            self._groups.clear()
            return cleared
        if advanced:
            self._groups.appendleft(advanced)
        return []

    def convicts(self, claim: Claim) -> bool:
        """Count a death against a request, if it was alone, and say whether that settles it."""
        if self.is_alone(claim):
            self._kills[claim.token] += 1
        return self._kills[claim.token] >= KILLS_TO_CONVICT

    def screen(self, claims: list[Claim]) -> list[Claim] | None:
        """Start a search if new claims call for one, and then return those that it leaves out."""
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
        """The requests to try next, or None once the search is over.

        They stay suspects until `try_group`, so an engine that fails its test loses none.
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
