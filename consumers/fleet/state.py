"""The observed state of each actor, and the start history of each pool."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from queue_service.base.backoff import backoff
from queue_service.consumers.fleet.nodes import Resources
from queue_service.consumers.specs import Pool

State = Literal["waiting", "starting", "ready", "failed", "draining"]

_STARTS_TO_GIVE_UP = 3
_DIES = "The replica's process keeps dying while its engine starts. The node may lack memory."
_RESTART_BACKOFF_SECONDS = (10, 300)
"""The first and the longest time before a replica that gave up is replaced."""
_KEEP_PRIORITY: dict[State, int] = {
    "draining": 0,
    "waiting": 1,
    "failed": 2,
    "starting": 3,
    "ready": 4,
}


@dataclass(slots=True, eq=False, kw_only=True)
class ActorInfo:
    """The last observed state of one actor."""

    name: str
    model: str
    version: str
    created_at: float
    pool: Pool | None = None
    """None until a replica that another `workers` started has reported it."""
    state: State = "waiting"
    holds: dict[str, Resources] = field(default_factory=dict)
    """What its placement group has on each node."""
    placed_at: float | None = None
    ready_at: float | None = None
    in_flight: int = 0
    error: str | None = None
    failed_starts: int = 0
    has_crashed: bool = False
    """Whether its actor can't be created, or keeps dying before it is ready."""
    _starting_pid: int | None = None
    _deaths: int = 0

    @property
    def is_placed(self) -> bool:
        return self.state not in ("waiting", "draining")

    @property
    def accelerators(self) -> int:
        return round(sum(on.get("GPU", 0) + on.get("TPU", 0) for on in self.holds.values()))

    @property
    def loading_seconds(self) -> float | None:
        """The time from placement until it was first ready."""
        if self.ready_at is None or self.placed_at is None:
            return None
        return self.ready_at - self.placed_at

    @property
    def keep_priority(self) -> tuple[int, int]:
        """A sort key. The replica with the lowest is retired first."""
        return _KEEP_PRIORITY[self.state], self.in_flight

    @property
    def gives_up(self) -> bool:
        """Whether to remove it, so that an engine that can't start doesn't hold accelerators."""
        return self.has_crashed or (bool(self.holds) and self.failed_starts >= _STARTS_TO_GIVE_UP)

    def crash(self, cause: str) -> None:
        self.state, self.error, self.has_crashed = "failed", cause, True

    def note_process(self, pid: int | None, *, is_starting: bool) -> None:
        """Count deaths during startup. Ray restarts forever, and a new process forgets them."""
        has_died = self._starting_pid not in (None, pid)
        self._deaths = self._deaths + has_died if is_starting else 0
        self._starting_pid = pid if is_starting else None
        if self._deaths >= _STARTS_TO_GIVE_UP:
            self.crash(_DIES)


def count(members: Sequence[ActorInfo], state: State) -> int:
    return sum(member.state == state for member in members)


@dataclass(slots=True)
class PoolHistory:
    """The recent start failures and node shortages of one version of a pool."""

    has_served: bool = False
    error: str | None = None
    """Why its latest start failed."""
    failures: int = 0
    retry_times: list[float] = field(default_factory=list)
    """For each replica that gave up, the time when it may be replaced."""
    short_since: float | None = None
    """Since when the pool has lacked a node for one of its desired replicas."""
    _failed_at: float = -math.inf

    def observe(self, members: Sequence[ActorInfo], desired: int, now: float) -> None:
        ready = [member for member in members if member.state == "ready"]
        self.has_served |= bool(ready)
        self.retry_times = [until for until in self.retry_times if until > now]
        if failed := next((member for member in members if member.state == "failed"), None):
            self.error, self._failed_at = failed.error, now
        elif 0 < desired <= len(ready) or any((m.ready_at or 0) > self._failed_at for m in ready):
            self.error, self.failures = None, 0
        for _ in (member for member in members if member.gives_up):
            self.failures += 1
            self.retry_times.append(now + backoff(self.failures, *_RESTART_BACKOFF_SECONDS))

    def observe_room(self, members: Sequence[ActorInfo], desired: int, now: float) -> None:
        if sum(member.is_placed for member in members) >= desired:
            self.short_since = None
        elif self.short_since is None and count(members, "waiting"):
            self.short_since = now

    def short_for(self, now: float) -> float:
        return -math.inf if self.short_since is None else now - self.short_since
