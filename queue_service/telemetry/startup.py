"""Start a process's logs and traces."""

import atexit
import sys
from collections.abc import Mapping
from typing import Any

import structlog
from pydantic import ValidationError

from queue_service.base.validation import describe
from queue_service.settings import Settings, SettingsError
from queue_service.settings.telemetry import TraceSettings
from queue_service.telemetry import tracing
from queue_service.telemetry.logs import configure_logging, log_crashes
from queue_service.telemetry.tracing import stop

__all__ = ["resolve", "start", "stop"]


def start(settings: Settings, role: str, actor: str | None = None) -> None:
    """Set up logging and tracing. Call `stop` before exiting by `os._exit` or a signal."""
    configure_logging(settings.logs, role=role, **({"actor": actor} if actor else {}))
    if settings.logs.format == "json":
        log_crashes()
    tracing.start(settings.traces, role)
    atexit.register(stop)


def resolve(settings: Settings, environ: Mapping[str, str], *, is_local: bool) -> Settings:
    """Resolve settings that depend on this process's stderr and environment, which actors lack."""
    logs = settings.logs
    if logs.format == "auto":
        is_read_by_a_person = is_local or sys.stderr.isatty()
        logs = logs.model_copy(update={"format": "text" if is_read_by_a_person else "json"})
    return settings.model_copy(update={"logs": logs, "traces": _traces(settings.traces, environ)})


def _traces(traces: TraceSettings, environ: Mapping[str, str]) -> TraceSettings:
    def variable(name: str) -> str:
        prefix = "OTEL_EXPORTER_OTLP_"
        return environ.get(f"{prefix}TRACES_{name}") or environ.get(prefix + name, "")

    if environ.get("OTEL_SDK_DISABLED", "").lower() == "true":
        return traces.model_copy(update={"endpoint": None})
    is_wanted = "otlp" in (environ.get("OTEL_TRACES_EXPORTER") or "otlp")
    if traces.endpoint or not is_wanted or not (endpoint := variable("ENDPOINT")):
        return traces
    if variable("PROTOCOL") == "grpc":
        # A platform may set these for every pod, which must not keep the service from starting.
        structlog.get_logger().warning(
            "no traces are sent: gRPC is unsupported; set traces.endpoint"
        )
        return traces
    if not environ.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"):
        endpoint = f"{endpoint.removesuffix('/')}/v1/traces"
    from opentelemetry.util.re import parse_env_headers

    headers = {**parse_env_headers(variable("HEADERS"), liberal=True), **traces.headers}
    given: dict[str, Any] = {"endpoint": endpoint, "headers": headers, "sample": traces.sample}
    try:
        return TraceSettings.model_validate(given)
    except ValidationError as error:
        problem = describe(error.errors()[0], given)
        raise SettingsError(
            f"Bad settings in the OTEL_EXPORTER_OTLP variables: {problem}"
        ) from None
