"""Group a replica's requests by LoRA adapter.

An engine runs only a few adapters in one batch. Requests for others would wait inside it, and take
the place of work that could run. So each replica gives turns to that many adapters, and claims only
their requests and the base model's. When others are waiting, an adapter whose turn is over gets no
more requests, and its slot passes on once its last one has ended.
"""

from collections import Counter
from collections.abc import Collection, Mapping

TURN_SECONDS = 5


class AdapterTurns:
    """Decides which adapters one replica may claim requests for."""

    def __init__(self, served: Collection[str], slots: int) -> None:
        self.allowed: set[str] = {""}
        """'' stands for the base model."""
        self._served = served
        self._slots = slots
        self._running: dict[int, str] = {}
        self._turns: dict[str, float] = {}
        """When each adapter that has a slot got it, oldest first."""
        self._waiting: dict[str, None] = {}

    def start(self, token: int, adapter: str) -> None:
        if adapter:
            self._running[token] = adapter

    def end(self, token: int) -> None:
        self._running.pop(token, None)

    def update(self, wanted: Mapping[str, int], now: float) -> None:
        """`wanted` has the highest priority of each adapter that has requests to claim."""
        wanted = {name: priority for name, priority in wanted.items() if name in self._served}
        running = Counter(self._running.values())
        for name in list(self._turns):
            if not (running[name] or (name in wanted and name in self.allowed)):
                del self._turns[name]
        in_line = (n for n in self._waiting | dict.fromkeys(wanted) if n in wanted)
        line = sorted((n for n in in_line if n not in self._turns), key=lambda n: -wanted[n])
        while line and len(self._turns) < self._slots:
            self._turns[line.pop(0)] = now
        self._waiting = dict.fromkeys(line)
        self.allowed = {"", *self._turns} - self._ending(wanted, line, now)

    def _ending(self, wanted: Mapping[str, int], line: list[str], now: float) -> set[str]:
        """One adapter for each that waits: first those with no more work, then the least urgent."""
        holders = sorted(self._turns, key=lambda name: (name in wanted, wanted.get(name, 0)))
        return {
            holder
            for holder, waiter in zip(holders, line, strict=False)
            if holder not in wanted
            or wanted[holder] < wanted[waiter]
            or (wanted[holder] == wanted[waiter] and now - self._turns[holder] >= TURN_SECONDS)
        }
