"""The summary that `run` prints when a job ends."""

from dataclasses import dataclass, field
from typing import Any

from queue_service.base import wording
from queue_service.sdk.jobs.outcomes import RowOutcome

MAX_CAUSES = 20
MAX_EXAMPLES = 3
_MAX_MESSAGE = 400


@dataclass(slots=True)
class _Cause:
    count: int = 0
    examples: list[tuple[int, str]] = field(default_factory=list)


@dataclass(slots=True)
class JobSummary:
    """Counts of a job's successes and failures, with a few examples of each cause."""

    unit: str = "line"
    """What the rows' numbers count: "line" or "row"."""
    succeeded: int = 0
    failed: int = 0
    open_batches: list[str] = field(default_factory=list)
    """Batches that are still running rows beyond --limit."""
    _truncated: int = 0
    _first_truncated: int = 0
    _causes: dict[str, _Cause] = field(default_factory=dict)

    def add(self, line: int, outcome: RowOutcome) -> None:
        if (failure := outcome.failure) is None:
            self.succeeded += 1
            if outcome.is_truncated:
                self._truncated, self._first_truncated = (
                    self._truncated + 1,
                    self._first_truncated or line,
                )
            return
        self.failed += 1
        is_listed = failure.code in self._causes or len(self._causes) < MAX_CAUSES
        cause = self._causes.setdefault(failure.code if is_listed else "other causes", _Cause())
        cause.count += 1
        if len(cause.examples) < MAX_EXAMPLES:
            cause.examples.append((line, wording.one_line(_encoded(failure.message), _MAX_MESSAGE)))

    def document(self) -> dict[str, Any]:
        causes = {code: cause.count for code, cause in self._causes.items()}
        return {"succeeded": self.succeeded, "failed": self.failed, "causes": causes}

    def cut_short(self) -> str | None:
        """A note on truncated answers, which succeed with the finish reason `length`."""
        if not self._truncated:
            return None
        return (
            f"Answers cut short by max_tokens or the context: {self._truncated:,}, "
            f"the first in {self.unit} {self._first_truncated}."
        )

    def causes(self) -> list[str]:
        """Lines that describe the failures, with the most frequent cause first."""
        lines = []
        for code, cause in sorted(self._causes.items(), key=lambda pair: -pair[1].count):
            lines.append(f"  {cause.count:,} {code}")
            lines += [f"    {self.unit} {line}: {message}" for line, message in cause.examples]
        return lines


def _encoded(message: str) -> bytes:
    return message.encode(errors="backslashreplace")
