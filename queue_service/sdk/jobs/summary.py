"""What a job reports: the summary of a run, and the estimate of one."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from queue_service.base import wording

if TYPE_CHECKING:
    from queue_service.sdk.jobs.outcomes import RowOutcome

MAX_CAUSES = 20
MAX_EXAMPLES = 3
_MAX_MESSAGE = 400


class Spending(NamedTuple):
    """Tokens, and their cost at the service's prices."""

    input_tokens: int = 0
    output_tokens: int = 0
    cost: float | None = None
    """None if no model had a price."""
    unpriced_tokens: int = 0

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    @classmethod
    def total(cls, parts: "list[Spending]") -> "Spending":
        costs = [part.cost for part in parts if part.cost is not None]
        return cls(
            sum(part.input_tokens for part in parts),
            sum(part.output_tokens for part in parts),
            math.fsum(costs) if costs else None,
            sum(part.unpriced_tokens for part in parts),
        )


@dataclass(slots=True)
class _Cause:
    count: int = 0
    examples: list[str] = field(default_factory=list)


@dataclass(slots=True, repr=False)
class JobSummary:
    """The state of a job's rows after a run, and what that run has spent."""

    succeeded: int = 0
    failed: int = 0
    unfinished: int = 0
    """Rows that have no result yet. Only partial answers and an estimate leave any."""
    duplicates: int = 0
    """Rows that share the result of an identical, earlier row."""
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float | None = None
    """None if the service has no price for the model, or nothing was spent."""
    unpriced_tokens: int = 0
    """Tokens that `cost` leaves out."""
    seconds: float = 0
    open_batches: list[str] = field(default_factory=list)
    """Batches of the job that are still running."""
    _truncated: int = 0
    _first_truncated: str = ""
    _causes: dict[str, _Cause] = field(default_factory=dict)

    @property
    def causes(self) -> dict[str, int]:
        """How many rows have failed with each error code."""
        return {code: cause.count for code, cause in self._causes.items()}

    def add(self, line: int, outcome: "RowOutcome", place: Callable[[int], str]) -> None:
        """Count a row. `place` names a line in the input."""
        if (failure := outcome.failure) is None:
            self.succeeded += 1
            if outcome.is_truncated:
                self._truncated += 1
                self._first_truncated = self._first_truncated or place(line)
            return
        self.failed += 1
        is_listed = failure.code in self._causes or len(self._causes) < MAX_CAUSES
        cause = self._causes.setdefault(failure.code if is_listed else "other causes", _Cause())
        cause.count += 1
        if len(cause.examples) < MAX_EXAMPLES:
            cause.examples.append(f"{place(line)}: {shortened(failure.message)}")

    def document(self) -> dict[str, Any]:
        names = ("succeeded", "failed", "causes", "unfinished", "duplicates", *Spending._fields)
        return {name: getattr(self, name) for name in names} | {"seconds": round(self.seconds, 3)}

    def counts(self) -> str:
        unfinished = f", {self.unfinished:,} unfinished" if self.unfinished else ""
        return f"{self.succeeded:,} succeeded, {self.failed:,} failed{unfinished}."

    def spent(self, subject: str = "This run") -> str:
        used = Spending(self.input_tokens, self.output_tokens, self.cost, self.unpriced_tokens)
        return f"{subject} took {_duration(self.seconds)} and {_amounts(used)}."

    def problems(self) -> list[str]:
        """Lines on truncated answers, and on failures, with the most frequent cause first."""
        lines = []
        if self._truncated:
            lines.append(
                f"Answers cut short by max_tokens or the context: {self._truncated:,}, "
                f"the first in {self._first_truncated}."
            )
        for code, cause in sorted(self._causes.items(), key=lambda pair: -pair[1].count):
            lines += [f"  {cause.count:,} {code}", *(f"    {each}" for each in cause.examples)]
        return lines

    def __repr__(self) -> str:
        return "\n".join([self.counts(), *self.problems(), self.spent()])


@dataclass(frozen=True, slots=True, repr=False)
class Estimate:
    """What the rest of a job will take. The figures are None if no sampled row succeeded."""

    rows: int
    """The rows that a run would send now."""
    requests: int
    """Their requests, which are fewer if rows are duplicates."""
    input_tokens: int | None
    output_tokens: int | None
    cost: float | None
    """Also None if the service has no price for the model."""
    seconds: float | None
    may_be_faster: bool
    """Whether the sample was too small to fill the engines, so that `seconds` is an upper bound."""
    sample: JobSummary
    """The state of all rows after the sample, and what the sample has spent."""

    def document(self) -> dict[str, Any]:
        names = ("rows", "requests", "input_tokens", "output_tokens", "cost", "seconds")
        figures = {name: getattr(self, name) for name in (*names, "may_be_faster")}
        return figures | {"sample": self.sample.document()}

    def __repr__(self) -> str:
        sample = self.sample
        total = sample.succeeded + sample.failed + sample.unfinished
        lines = [f"Checked {total:,} rows: {sample.counts()}", *sample.problems()]
        if sample.input_tokens:
            lines.append(f"{sample.spent('The sample')} Its answers count in the run.")
        if sample.open_batches:
            batches = ", ".join(sample.open_batches)
            lines.append(f"The rows that are running as {batches} are not in the estimate.")
        return "\n".join([*lines, self._forecast()])

    def _forecast(self) -> str:
        if not self.rows:
            return "Nothing is left to send."
        shared = f" as {self.requests:,} requests" if self.requests < self.rows else ""
        left = f"Left to run: {self.rows:,} rows{shared}"
        if self.seconds is None:
            return f"{left}. There is no estimate, since no row of the sample got an answer."
        used = Spending(self.input_tokens or 0, self.output_tokens or 0, self.cost)
        bound = "up to" if self.may_be_faster else "about"
        return f"{left}, in {bound} {_duration(self.seconds)}, with about {_amounts(used)}."


def shortened(message: str) -> str:
    return wording.one_line(message.encode(errors="backslashreplace"), _MAX_MESSAGE)


def _amounts(used: Spending) -> str:
    if not used.tokens:
        return "no tokens"
    tokens = f"{used.tokens:,} tokens ({used.input_tokens:,} in, {used.output_tokens:,} out)"
    if used.cost is None:
        return f"{tokens}, which have no price in the service's settings"
    # Prices are in any currency, and a small job costs a fraction of a cent.
    decimals = max(2, 2 - math.floor(math.log10(used.cost))) if used.cost else 2
    unpriced = f" without the {used.unpriced_tokens:,} that have no price"
    return f"{tokens}, costing {used.cost:,.{decimals}f}{unpriced if used.unpriced_tokens else ''}"


def _duration(seconds: float) -> str:
    """In two units, since "2 min" alone can be a fifth off."""
    if seconds < 100:
        return f"{seconds:.{1 if seconds < 10 else 0}f} s"
    if seconds < 3600:
        return "{} min {} s".format(*divmod(round(seconds), 60))
    return "{:,} h {} min".format(*divmod(round(seconds / 60), 60))
