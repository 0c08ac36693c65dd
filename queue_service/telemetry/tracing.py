"""Trace spans for the steps of a request.

A request outlives every process that handles it, so no span stays open for it and there is no
current span. Each step is its own span, under the `traceparent` that the request carries. With no
collector, a step records nothing and passes that `traceparent` on unchanged.

Spans hold ids, names from the settings, counts and codes. They never hold a user's text.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Any, Literal, Self

from queue_service.protocol import traceparent
from queue_service.settings.telemetry import TraceSettings

if TYPE_CHECKING:
    from queue_service.telemetry.trace_export import Exporter

Kind = Literal["INTERNAL", "CLIENT", "PRODUCER", "CONSUMER"]
Attributes = Mapping[str, Any]

_CODE = re.compile(r"[A-Za-z0-9_]{1,64}")

_exporter: "Exporter | None" = None


def start(settings: TraceSettings, role: str) -> None:
    global _exporter
    stop()
    if settings.endpoint:
        from queue_service.telemetry.trace_export import Exporter

        _exporter = Exporter(settings, role)


def stop() -> None:
    """Send the remaining spans, waiting at most two seconds for the collector."""
    global _exporter
    exporter, _exporter = _exporter, None
    if exporter:
        exporter.close()


def is_on() -> bool:
    return _exporter is not None


class Span:
    """One traced step. With no `parent` it starts a trace. It is sent only once it is ended."""

    __slots__ = ("_exporter", "_span", "traceparent")

    def __init__(self, parent: str | None) -> None:
        self.traceparent = parent
        """The parent for the steps that follow this one."""
        self._exporter: Exporter | None = None
        self._span: Any = None

    @classmethod
    def begin(
        cls,
        name: str,
        parent: str | None,
        attributes: Attributes,
        *,
        kind: Kind = "INTERNAL",
        at: datetime | None = None,
        link: str | None = None,
    ) -> Self:
        span = cls(parent)
        if (exporter := _exporter) and (parent is None or traceparent.is_sampled(parent)):
            began = None if at is None else round(at.timestamp() * 1e6) * 1000
            span._span, own = exporter.begin(name, kind, parent, link, _given(attributes), began)
            span._exporter, span.traceparent = exporter, own or parent
        return span

    @classmethod
    def follow(cls, name: str, parent: str | None, attributes: Attributes, *, kind: Kind) -> Self:
        """Begin a span only if the request already has a trace."""
        return cls.begin(name, parent, attributes, kind=kind) if parent else cls(None)

    def end(
        self,
        attributes: Attributes | None = None,
        *,
        error: str | None = None,
        at: int | None = None,
    ) -> None:
        """`error` is a code or a type's name, and `at` is in nanoseconds."""
        if self._exporter is None:
            return
        self._span.set_attributes(_given(attributes or {}))
        if error is not None:
            self._span.set_attribute("error.type", as_code(error))
            self._exporter.mark_failed(self._span)
        self._span.end(at)


@dataclass(slots=True)
class RequestTrace:
    """What a replica needs for the spans of a request that has a trace."""

    parent: str
    model: str
    accepted_at: datetime
    attempt: int
    """The number of the next attempt."""


@dataclass(slots=True)
class TraceGroup:
    """The requests of one call. Only the first few join the caller's trace, to limit its size."""

    parent: str | None = None
    size: int = 0

    def begin(self, name: str, attributes: Attributes, *, kind: Kind, at: datetime) -> Span:
        self.size += 1
        if self.size <= traceparent.MAX_IN_ONE_TRACE:
            return Span.begin(name, self.parent, attributes, kind=kind, at=at)
        return Span.begin(name, None, attributes, kind=kind, at=at, link=self.parent)


def base_attributes(subject_id: str, tenant: str, model: str | None = None) -> dict[str, Any]:
    """The attributes that every span of a request or a batch has."""
    subject = "batch" if subject_id.startswith("batch_") else "request"
    return {
        f"queue_service.{subject}.id": subject_id,
        "queue_service.tenant": tenant,
        "queue_service.model": model,
    }


def kafka_attributes(topic: str | None) -> dict[str, Any]:
    return {"messaging.system": "kafka", "messaging.destination.name": topic} if topic else {}


def log_fields(subject_id: str, parent: str | None) -> dict[str, str]:
    """The log fields for a line about a request or a batch."""
    name = "batch" if subject_id.startswith("batch_") else "request_id"
    return {name: subject_id} | ({"trace_id": traceparent.trace_id(parent)} if parent else {})


def as_code(word: object) -> str:
    """Return `word` if it looks like an error code. Anything else could quote a request."""
    return word if isinstance(word, str) and _CODE.fullmatch(word) else "_OTHER"


def _given(attributes: Attributes) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if value is not None}
