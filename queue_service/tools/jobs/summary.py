"""How a job's rows ended, in few enough words for a terminal."""

from dataclasses import dataclass, field
from typing import Any

from queue_service.base import wording
from queue_service.tools.jobs.outcomes import Outcome

MAX_CAUSES = 20
MAX_EXAMPLES = 3
_MAX_MESSAGE = 400


@dataclass(slots=True)
class _Cause:
    count: int = 0
    examples: list[tuple[int, str]] = field(default_factory=list)


@dataclass(slots=True)
class Summary:
    place: str = "line"
    """What the rows' numbers count."""
    succeeded: int = 0
    failed: int = 0
    open_batches: list[str] = field(default_factory=list)
    """Those that go on with rows beyond --limit."""
    _cut: int = 0
    _first_cut: int = 0
    _causes: dict[str, _Cause] = field(default_factory=dict)

    def add(self, line: int, outcome: Outcome) -> None:
        if (fault := outcome.fault) is None:
            self.succeeded += 1
            if outcome.is_cut:
                self._cut, self._first_cut = self._cut + 1, self._first_cut or line
            return
        self.failed += 1
        is_listed = fault.code in self._causes or len(self._causes) < MAX_CAUSES
        cause = self._causes.setdefault(fault.code if is_listed else "other causes", _Cause())
        cause.count += 1
        if len(cause.examples) < MAX_EXAMPLES:
            cause.examples.append((line, wording.one_line(_encoded(fault.message), _MAX_MESSAGE)))

    def document(self) -> dict[str, Any]:
        causes = {code: cause.count for code, cause in self._causes.items()}
        return {"succeeded": self.succeeded, "failed": self.failed, "causes": causes}

    def cut_short(self) -> str | None:
        """Such rows succeed, with the finish reason `length`."""
        if not self._cut:
            return None
        return (
            f"Answers cut short by max_tokens or the context: {self._cut:,}, "
            f"the first in {self.place} {self._first_cut}."
        )

    def causes(self) -> list[str]:
        """The most frequent first."""
        lines = []
        for code, cause in sorted(self._causes.items(), key=lambda pair: -pair[1].count):
            lines.append(f"  {cause.count:,} {code}")
            lines += [f"    {self.place} {line}: {message}" for line, message in cause.examples]
        return lines


def _encoded(message: str) -> bytes:
    return message.encode(errors="backslashreplace")
