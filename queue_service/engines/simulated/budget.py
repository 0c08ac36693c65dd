"""Limit the search for an answer that fits a schema, since it runs on the event loop."""

from random import Random

MAX_STEPS = 30_000


class NoMatchError(Exception):
    """No value was found for a schema or a pattern."""


class BudgetedRandom(Random):
    """The random numbers of one search, and the steps that it has left."""

    _steps = MAX_STEPS

    def spend(self, steps: float) -> None:
        self._steps -= int(steps)
        if self._steps < 0:
            raise NoMatchError
