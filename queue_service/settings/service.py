"""The settings of the service as a whole."""

import base64
import re
from collections.abc import Mapping
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    ByteSize,
    Field,
    IPvAnyNetwork,
    SecretStr,
    model_validator,
)

from queue_service.base import wording
from queue_service.base.validation import Document
from queue_service.protocol.envelope import Webhook
from queue_service.settings.accelerators import Labels
from queue_service.settings.durations import Retention, Seconds
from queue_service.settings.files import FileSettings
from queue_service.settings.kafka import KafkaSettings
from queue_service.settings.models import ModelSettings, Name
from queue_service.settings.postgres import PostgresSettings
from queue_service.settings.prices import Price
from queue_service.settings.sources import DEFAULT_TENANT as DEFAULT_TENANT
from queue_service.settings.sources import MAX_SOURCES, SourceSettings, check_sources
from queue_service.settings.telemetry import LogSettings, TraceSettings

_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://(\[[0-9a-f:]+\]|[a-z0-9._-]+)(:[0-9]{1,5})?")


def revealed(value: object) -> str:
    """A setting that JSON has no type for, as text. A secret is shown, and not masked."""
    return value.get_secret_value() if isinstance(value, SecretStr) else str(value)


def _check_webhook_secret(secret: SecretStr) -> SecretStr:
    # Only this form means the same key to OpenAI's verifier and to Standard Webhooks'.
    prefix, _, encoded = secret.get_secret_value().partition("_")
    try:
        if prefix == "whsec" and base64.b64decode(encoded, validate=True):
            return secret
    except ValueError:
        pass
    raise ValueError("must be whsec_ and padded base64, such as `openssl rand -base64 32` prints")


def _check_origin(origin: str) -> str:
    """As a browser writes it, since the two are compared letter by letter."""
    origin = origin.lower().removesuffix("/")
    if origin != "*" and not _ORIGIN.fullmatch(origin):
        raise ValueError('must be "*", or a scheme and a host such as https://app.example.com')
    return origin.removesuffix({"http": ":80", "https": ":443"}.get(origin.partition(":")[0], ""))


class RaySettings(Document):
    address: str = "auto"
    namespace: str = "queue-service"
    labels: Labels = Field(default_factory=dict)
    """The labels that a node needs to run the actors that hold no accelerator."""


class WebhookSettings(Document):
    allow_private: list[IPvAnyNetwork] = Field(default_factory=list)
    per_destination: int = Field(16, ge=1, le=256)
    timeout: Seconds = 15
    first_retry: Seconds = 1
    give_up_after: Seconds = 72 * 3600


class CorsSettings(Document):
    allow_origins: list[Annotated[str, AfterValidator(_check_origin)]] = Field(default_factory=list)


class TenantSettings(Document):
    weight: float = Field(1, ge=0.001, le=1000)
    max_priority: int | None = Field(None, ge=-10, le=10)
    max_queued: int = Field(10_000_000, ge=1)
    max_stored_bytes: ByteSize = Field(ByteSize(100 << 30), ge=0)
    webhook: Webhook | None = None
    webhook_secrets: list[Annotated[SecretStr, AfterValidator(_check_webhook_secret)]] = Field(
        default_factory=list, max_length=8
    )


class WorkerSettings(Document):
    intakes: int = Field(1, ge=1, le=64)
    lease: Annotated[Seconds, Field(ge=1)] = 10
    drain: Seconds = 20
    max_faults: int = Field(5, ge=1, le=100)
    first_retry: Seconds = 1
    checkpoint: Seconds = 2
    stall: Seconds = 60
    max_bytes: ByteSize = Field(ByteSize(64 << 20), ge=1 << 20, le=1 << 40)
    """The bodies and expected answers of the large requests that one replica holds at once."""
    patience: Seconds = 300
    """The longest that a replica waits for a new node before another gives up its accelerators."""
    turn: Seconds | None = None
    """How long a model keeps its last replica while another model has none."""


class RetentionSettings(Document):
    results: Retention = 30 * 86_400
    ids: Retention = 30 * 86_400
    files: Retention = 30 * 86_400
    usage: Retention = 400 * 86_400


class Settings(Document):
    kafka: KafkaSettings = KafkaSettings()
    postgres: PostgresSettings = PostgresSettings()
    ray: RaySettings = RaySettings()
    auth: Literal["keys", "none"] = "keys"
    cors: CorsSettings = CorsSettings()
    webhooks: WebhookSettings = WebhookSettings()
    workers: WorkerSettings = WorkerSettings()
    retention: RetentionSettings = RetentionSettings()
    files: FileSettings = FileSettings()
    logs: LogSettings = LogSettings()
    traces: TraceSettings = TraceSettings()
    prices: dict[Name, Price] = Field(default_factory=dict)
    tenants: dict[Name, TenantSettings] = Field(default_factory=dict)
    sources: list[SourceSettings] = Field(default_factory=list, max_length=MAX_SOURCES)
    media_hosts: list[Annotated[str, AfterValidator(str.lower)]] = Field(default_factory=list)
    default_model: str | None = None
    models: list[ModelSettings] = Field(default_factory=list)

    @model_validator(mode="after")
    def _check_default_model(self) -> Self:
        if self.default_model is not None and self.default_model not in self.model_names:
            raise ValueError(wording.unknown("default_model", self.default_model, self.model_names))
        return self

    @model_validator(mode="after")
    def _check_sources(self) -> Self:
        check_sources(self.sources, self.kafka.topics, self.model_names)
        return self

    @model_validator(mode="after")
    def _check_prices(self) -> Self:
        for name in sorted(self.prices.keys() - set(self.model_names)):
            raise ValueError("prices: " + wording.unknown("model", name, self.model_names))
        return self

    @property
    def read_topics(self) -> list[str]:
        """All that intake reads: the service's own, and the sources."""
        return [*self.kafka.intake_topics, *(source.topic for source in self.sources)]

    @property
    def results_topics(self) -> list[str]:
        """Those that sources name."""
        return list(dict.fromkeys(s.results_topic for s in self.sources if s.results_topic))

    def source(self, topic: str) -> SourceSettings | None:
        return next((source for source in self.sources if source.topic == topic), None)

    @property
    def model_names(self) -> list[str]:
        return list(dict.fromkeys(model.name for model in self.models))

    def tenant(self, name: str) -> TenantSettings:
        return self.tenants.get(name) or _PLAIN_TENANT

    def full_tenant(self, topic: str, unfinished: Mapping[str, int]) -> str | None:
        """The topic's tenant, if it is at `max_queued`. Intake then leaves the topic unread."""
        if topic in self.kafka.api_topics:  # The API has checked the limit, and promised these.
            return None
        tenant = source.tenant if (source := self.source(topic)) else DEFAULT_TENANT
        return tenant if unfinished.get(tenant, 0) >= self.tenant(tenant).max_queued else None

    def max_priority(self, tenant: str) -> int:
        if (limit := self.tenant(tenant).max_priority) is not None:
            return limit
        return 10 if tenant == DEFAULT_TENANT else 0


_PLAIN_TENANT = TenantSettings()
