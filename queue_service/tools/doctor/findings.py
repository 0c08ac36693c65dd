"""The result of a check, and running a check so that it can't block or hide the others."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Literal

_LISTED = 6


@dataclass(frozen=True, slots=True)
class Finding:
    """One line of `doctor`'s report. A warning or a failure comes with a remedy."""

    check: str
    status: Literal["ok", "warning", "failed", "skipped"]
    message: str
    remedy: str | None = None


Findings = AsyncIterator[Finding]


def ok(check: str, message: str) -> Finding:
    return Finding(check, "ok", message)


def warning(check: str, message: str, remedy: str) -> Finding:
    return Finding(check, "warning", message, remedy)


def failed(check: str, message: str, remedy: str) -> Finding:
    return Finding(check, "failed", message, remedy)


def skipped(check: str, message: str) -> Finding:
    return Finding(check, "skipped", message)


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _LISTED} more" if len(names) > _LISTED else ""
    return ", ".join(names[:_LISTED]) + more


async def collect(check: str, findings: Findings, seconds: float) -> list[Finding]:
    """Run a check. If it times out or crashes, keep its findings so far and add a failure."""
    found: list[Finding] = []
    try:
        async with asyncio.timeout(seconds):
            async for finding in findings:
                found.append(finding)
    except TimeoutError:
        remedy = "Check the address in the settings, any firewall, and the server's load."
        found.append(failed(check, f"No answer came within {seconds:g} s.", remedy))
    except Exception as error:
        found.append(crashed(check, error))
    return found


def crashed(check: str, error: Exception) -> Finding:
    cause = " ".join(str(error).split())[:400]
    message = f"The check stopped on an unexpected error: {type(error).__name__}: {cause}"
    remedy = (
        f"Check the settings and the server's log for {check.partition('.')[0]}, then run `doctor` "
        "again. If they are right, report this error as a bug."
    )
    return failed(check, message, remedy)
