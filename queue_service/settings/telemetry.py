"""How the service logs, and where its traces go."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, SecretStr

from queue_service.base.validation import Document


def check_endpoint(url: str) -> str:
    """The whole URL. The exporter's errors may quote it, so it holds no password."""
    host = r"(\[[0-9A-Fa-f:.]+\]|[A-Za-z0-9._-]+)(:[0-9]{1,5})?"
    if not (match := re.fullmatch(rf"https?://{host}(?P<path>/[!-~]*)?", url)):
        raise ValueError(
            "must be the URL of an OTLP/HTTP collector, such as http://collector:4318. "
            "Credentials go in traces.headers"
        )
    return url if (match["path"] or "/") != "/" else f"{url.removesuffix('/')}/v1/traces"


def _check_header(value: SecretStr) -> SecretStr:
    if not re.fullmatch(r"[!-~]([ -~]*[!-~])?", value.get_secret_value()):
        raise ValueError("must be printable ASCII, with no space or line break around it")
    return value


class LogSettings(Document):
    """What the service logs, and in which format."""

    format: Literal["auto", "json", "text"] = "auto"
    """`auto` is text on a terminal and under `dev`, and otherwise JSON. Actors follow `workers`."""
    level: Literal["debug", "info", "warning", "error"] = "info"
    """`debug` adds a line for each answer, engine refusal and delivered webhook. Libraries' debug
    lines stay off, because they may quote a request."""


class TraceSettings(Document):
    """Where OpenTelemetry traces are sent."""

    endpoint: Annotated[str, AfterValidator(check_endpoint)] | None = None
    """The URL of an OTLP/HTTP collector. `/v1/traces` is added if it has no path. If unset,
    `OTEL_EXPORTER_OTLP_ENDPOINT` applies, and without that no spans are recorded."""
    headers: dict[
        Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]+$")],
        Annotated[SecretStr, AfterValidator(_check_header)],
    ] = Field(default_factory=dict)
    """HTTP headers for the collector, such as `authorization`."""
    sample: float = Field(1, ge=0, le=1)
    """The fraction of new traces to keep. A caller's own sampling decision is always followed."""
