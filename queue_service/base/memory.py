"""Limit the bodies and answers that an API process holds in memory at once.

A call reserves bytes before it reads a body from its client or an answer from the ledger, and keeps
them until its reply is sent. If there is no room it waits, which slows its client through TCP.

- Up to `SMALL_BYTES` needs no reservation, so a small call never waits.
- Medium and large reservations have separate budgets, so large ones never delay medium ones.
- One tenant gets only its share of a budget. Half of each budget is kept for tenants that hold none
  of it, so a few tenants with slow clients can't shut the others out.
- A tenant's first reservation may have any size, so nothing is too large to be served.
- A call may reserve again while it holds memory. To rule out a deadlock, the tenant's oldest holder
  counts as its first, and a call that holds part of the large budget uses only that budget.
- The answers that a tenant's event streams share (its feeds) get a second share. A stream may need
  its own copy too, so the oldest holders of a tenant's two shares never wait for each other.
"""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal, NamedTuple

SMALL_BYTES = 64 << 10
MEDIUM_BYTES = 1 << 20
MEDIUM_BUDGET_BYTES = 32 << 20
LARGE_BUDGET_BYTES = 128 << 20
WAIT_SECONDS = 60
MAX_WAITING = 1000
"""The most calls of one tenant that may wait for one budget."""

_SHARES = 4
"""A tenant's share is a budget divided by this."""

Purpose = Literal["body", "envelope", "answer", "reply"]


class MemoryBudgetError(Exception):
    """A reservation timed out, or too many calls are already waiting."""

    def __init__(self) -> None:
        super().__init__(
            "Too many large requests or answers are being sent to or from this API process."
        )


class _Share(NamedTuple):
    tenant: str
    is_for_feeds: bool


class _Waiter(NamedTuple):
    holder: "Reservations"
    size: int
    granted: "asyncio.Future[None]"


class Budget:
    """A number of bytes that tenants share. Each tenant's calls are served in order of arrival."""

    def __init__(self, limit: int) -> None:
        self.used = 0
        self._limit = limit
        self._held: dict[_Share, Counter[Reservations]] = {}
        self._waiting: dict[_Share, list[_Waiter]] = {}

    def take_now(self, holder: "Reservations", size: int) -> bool:
        """Take the bytes if that needs no wait, and return whether it did."""
        is_next = holder.share not in self._waiting or holder is self._oldest(holder.share)
        if has_room := is_next and self._fits(holder, size):
            self._add(holder, size)
        return has_room

    async def take(self, holder: "Reservations", size: int) -> None:
        if self.take_now(holder, size):
            return
        queue = self._waiting.setdefault(holder.share, [])
        if len(queue) >= MAX_WAITING:
            raise MemoryBudgetError
        queue.append(waiter := _Waiter(holder, size, asyncio.get_running_loop().create_future()))
        try:
            await asyncio.wait([waiter.granted], timeout=WAIT_SECONDS)
            if not waiter.granted.done():
                raise MemoryBudgetError
        except BaseException:
            if waiter.granted.done():
                self.release(holder, size)
            else:
                queue.remove(waiter)
                self._grant()
            raise

    def release(self, holder: "Reservations", size: int) -> None:
        self._add(holder, -size)
        self._grant()

    def _add(self, holder: "Reservations", size: int) -> None:
        self.used += size
        held = self._held.setdefault(holder.share, Counter())
        held[holder] += size
        if not held[holder]:
            del held[holder]
        if not held:
            del self._held[holder.share]

    def _oldest(self, share: _Share) -> "Reservations | None":
        return next(iter(self._held.get(share, ())), None)

    def _fits(self, holder: "Reservations", size: int) -> bool:
        held = self._held.get(holder.share, Counter())
        if self._oldest(holder.share) in (None, holder):
            other = self._held.get(_Share(holder.share.tenant, not holder.share.is_for_feeds))
            its_oldest_bytes = next(iter(other.values())) if other else 0
            return self.used - held[holder] - its_oldest_bytes < self._limit
        is_within_share = held.total() + size <= self._limit // _SHARES
        return is_within_share and self.used + size <= self._limit // 2

    def _grant(self) -> None:
        for share, queue in list(self._waiting.items()):
            while queue:
                oldest = self._oldest(share)
                waiter = next((w for w in queue if w.holder is oldest), queue[0])
                if not self._fits(waiter.holder, waiter.size):
                    break
                queue.remove(waiter)
                self._add(waiter.holder, waiter.size)
                waiter.granted.set_result(None)
                # Move the share to the back, so that tenants take turns.
                self._waiting[share] = self._waiting.pop(share)
            if not queue:
                del self._waiting[share]


class MemoryBudgets:
    """The two budgets of one process."""

    def __init__(self) -> None:
        self.medium = Budget(MEDIUM_BUDGET_BYTES)
        self.large = Budget(LARGE_BUDGET_BYTES)


class Reservations:
    """The memory that one call holds: at most one reservation for each purpose."""

    def __init__(self, memory: MemoryBudgets, tenant: str, *, is_for_feed: bool = False) -> None:
        self.share = _Share(tenant, is_for_feed)
        self._memory = memory
        self._held: dict[Purpose, tuple[Budget, int]] = {}

    @property
    def is_empty(self) -> bool:
        return not self._held

    async def reserve(self, purpose: Purpose, size: int) -> None:
        """Return once the call holds `size` for the purpose, or raise `MemoryBudgetError`."""
        old_budget, old_size = self._held.get(purpose, (None, 0))
        if size <= max(old_size, SMALL_BYTES):
            return
        budget = self._budget_for(size)
        await budget.take(self, size - old_size if budget is old_budget else size)
        if budget is not old_budget:
            self.release(purpose)
        self._held[purpose] = budget, size

    def reserve_now(self, purpose: Purpose, size: int) -> bool:
        """Make a new reservation if that needs no wait, and return whether it did."""
        if is_taken := (budget := self._budget_for(size)).take_now(self, size):
            self._held[purpose] = budget, size
        return is_taken

    def release(self, purpose: Purpose, *, keep: int = 0) -> None:
        budget, size = self._held.get(purpose, (None, 0))
        if budget is None or size <= keep:
            return
        if keep > SMALL_BYTES:
            self._held[purpose] = budget, keep
            budget.release(self, size - keep)
        else:
            del self._held[purpose]
            budget.release(self, size)

    def release_all(self) -> None:
        for purpose in list(self._held):
            self.release(purpose)

    def _budget_for(self, size: int) -> Budget:
        large = self._memory.large
        holds_large = any(budget is large for budget, _ in self._held.values())
        return large if holds_large or size > MEDIUM_BYTES else self._memory.medium


_current: ContextVar[Reservations | None] = ContextVar("reservations", default=None)


@contextmanager
def charging(reservations: Reservations) -> Iterator[None]:
    """Make `reserve` and `release` act on `reservations`, in this task and those that it starts."""
    token = _current.set(reservations)
    try:
        yield
    finally:
        _current.reset(token)


async def reserve(purpose: Purpose, size: int) -> None:
    """Reserve memory for the current API call. Outside such a call, this does nothing."""
    if size > SMALL_BYTES and (reservations := _current.get()):
        await reservations.reserve(purpose, size)


def release(purpose: Purpose, *, keep: int = 0) -> None:
    """Release all but `keep` bytes of the current API call's reservation."""
    if reservations := _current.get():
        reservations.release(purpose, keep=keep)
