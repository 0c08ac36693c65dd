"""Export spans with OpenTelemetry's SDK. It is imported only if a collector is configured."""

import logging
import math
import os
import socket
import threading
import time
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.sampling import ParentBasedTraceIdRatio

from queue_service.protocol import traceparent
from queue_service.settings.telemetry import TraceSettings

MAX_UNSENT_SPANS = 8192
FLUSH_SECONDS = 2
_SEND_SECONDS = 1
_LOG_INTERVAL_SECONDS = 60


class Exporter:
    """Sends spans from a background thread, and drops the oldest if it falls behind."""

    def __init__(self, settings: TraceSettings, role: str) -> None:
        headers = {name: value.get_secret_value() for name, value in settings.headers.items()}
        sender = OTLPSpanExporter(settings.endpoint, headers=headers)
        logging.getLogger(OTLPSpanExporter.__module__).filters = [_RateLimit()]
        # Not the global provider: FastAPI would use that to record URLs and error messages.
        self._provider = TracerProvider(
            ParentBasedTraceIdRatio(settings.sample), _resource(role), shutdown_on_exit=False
        )
        self._provider.add_span_processor(
            BatchSpanProcessor(sender, MAX_UNSENT_SPANS, schedule_delay_millis=1000 * _SEND_SECONDS)
        )
        self._tracer = self._provider.get_tracer("queue_service", version("queue-service"))

    def begin(
        self,
        name: str,
        kind: str,
        parent: str | None,
        link: str | None,
        attributes: Mapping[str, Any],
        at: int | None,
    ) -> tuple[trace.Span, str | None]:
        """Start a span. Return it and its `traceparent`, which is None under OTEL_SDK_DISABLED."""
        context = Context()
        if parent:
            context = trace.set_span_in_context(trace.NonRecordingSpan(_read(parent)), context)
        links = [trace.Link(_read(link))] if link else []
        span = self._tracer.start_span(name, context, trace.SpanKind[kind], attributes, links, at)
        own = span.get_span_context()
        built = traceparent.build(own.trace_id, own.span_id, own.trace_flags)
        return span, built if own.is_valid else None

    @staticmethod
    def mark_failed(span: trace.Span) -> None:
        span.set_status(trace.StatusCode.ERROR)

    def close(self) -> None:
        """Flush briefly. The SDK alone would wait half a minute for a collector that is down."""
        flushing = threading.Thread(target=self._provider.shutdown, daemon=True)
        flushing.start()
        flushing.join(FLUSH_SECONDS)


class _RateLimit(logging.Filter):
    """Lets one record a minute through, since the exporter logs every failed attempt."""

    _last = -math.inf

    def filter(self, record: logging.LogRecord) -> bool:
        if is_due := time.monotonic() - self._last > _LOG_INTERVAL_SECONDS:
            self._last = time.monotonic()
        return is_due


def _resource(role: str) -> Resource:
    ours: dict[str, str | int] = {
        "service.version": version("queue-service"),
        "host.name": socket.gethostname(),
        "process.pid": os.getpid(),
        "queue_service.role": role,
    }
    found = Resource.create(ours)
    is_named = not str(found.attributes["service.name"]).startswith("unknown_service")
    return found if is_named else found.merge(Resource({"service.name": "queue-service"}))


def _read(parent: str) -> trace.SpanContext:
    _, trace_id, span_id, flags = (int(part, 16) for part in parent.split("-"))
    return trace.SpanContext(trace_id, span_id, True, trace.TraceFlags(flags))
