"""The W3C `traceparent` header, which is the only trace context that travels with a request."""

import re
import sys
from collections.abc import Iterable

HEADER = "traceparent"

MAX_IN_ONE_TRACE = 100
"""How many requests of one call or batch join its trace. The others start their own."""

_FORM = re.compile(
    r"(?!ff)([0-9a-f]{2})-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-([0-9a-f]{2})(-.*)?"
)


def parse(header: str | None) -> str | None:
    """Normalize the header to version 00, or return None if it is invalid."""
    match = _FORM.fullmatch(header.strip(" \t")) if header else None
    if match is None or (match[1] == "00" and match[5]):
        return None
    return build(int(match[2], 16), int(match[3], 16), int(match[4], 16))


def build(trace: int, span: int, flags: int) -> str:
    return f"00-{trace:032x}-{span:016x}-{flags & 3:02x}"


def trace_id(parent: str) -> str:
    return parent[3:35]


def is_sampled(parent: str) -> bool:
    return parent[-1] in "13"


def of_record(headers: Iterable[tuple[str, bytes | None]]) -> str | None:
    """Read it from a Kafka record's headers. The last one wins, as in Kafka's own clients."""
    found = [value for name, value in headers if value and name.lower() == HEADER]
    return parse(found[-1].decode("latin-1")) if found else None


def for_record(parent: str | None) -> list[tuple[str, bytes | None]]:
    return [(HEADER, parent.encode())] if parent else []


def of_application() -> str | None:
    """The application's current span, or None if the application doesn't use OpenTelemetry."""
    current_span = getattr(sys.modules.get("opentelemetry.trace"), "get_current_span", None)
    if current_span is None or not (context := current_span().get_span_context()).is_valid:
        return None
    return build(context.trace_id, context.span_id, context.trace_flags)
