"""The settings of the service as a whole."""

import base64
import binascii
import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    Field,
    IPvAnyNetwork,
    SecretStr,
    field_validator,
    model_validator,
)

from queue_service import wording
from queue_service.envelope import Webhook
from queue_service.settings.files import FileSettings
from queue_service.settings.models import ModelSettings, Name
from queue_service.settings.sources import DEFAULT_TENANT as DEFAULT_TENANT
from queue_service.settings.sources import MAX_SOURCES, SourceSettings, check_sources
from queue_service.validation import Document

_HOST = r"(\[[^\]]+\]|[^@/?#:,\[\]]*)(:[0-9]{1,5})?"
_OPTION = r"\w+=[^&#]*"
_POSTGRES_URL = re.compile(
    rf"([^@/?#\[\]]*@)?{_HOST}(,{_HOST})*(/[^@?#]*)?(\?{_OPTION}(&{_OPTION})*)?"
)
_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://(\[[0-9a-f:]+\]|[a-z0-9._-]+)(:[0-9]{1,5})?")
_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86_400}


def revealed(value: object) -> str:
    """A setting that JSON has no type for, as text. A secret is shown, and not masked."""
    return value.get_secret_value() if isinstance(value, SecretStr) else str(value)


def _seconds(value: Any) -> Any:
    if isinstance(value, str) and (match := re.fullmatch(r"(\d+\.?\d*) ?(ms|[smhd])", value)):
        return float(match[1]) * _UNITS[match[2]]
    return value


def _check_webhook_secret(secret: SecretStr) -> SecretStr:
    # Only this form means the same key to OpenAI's verifier and to Standard Webhooks'.
    prefix, _, encoded = secret.get_secret_value().partition("_")
    try:
        if prefix == "whsec" and base64.b64decode(encoded, validate=True):
            return secret
    except binascii.Error:
        pass
    raise ValueError("must be whsec_ and padded base64, such as `openssl rand -base64 32` prints")


def _check_postgres_url(url: SecretStr) -> SecretStr:
    scheme, _, rest = url.get_secret_value().strip().partition("://")
    if scheme.partition("+")[0] not in ("postgres", "postgresql"):
        raise ValueError("must start with postgresql://")
    # Left to asyncpg, a stray character ends in an error that quotes the password.
    if not _POSTGRES_URL.fullmatch(rest):
        raise ValueError(
            "must be postgresql://USER:PASSWORD@HOST:PORT/DATABASE, with any of @/?#[] in the "
            "password percent-encoded"
        )
    return SecretStr(f"postgresql://{rest}")


def _check_origin(origin: str) -> str:
    """As a browser writes it, since the two are compared letter by letter."""
    origin = origin.lower().removesuffix("/")
    if origin != "*" and not _ORIGIN.fullmatch(origin):
        raise ValueError('must be "*", or a scheme and a host such as https://app.example.com')
    return origin.removesuffix({"http": ":80", "https": ":443"}.get(origin.partition(":")[0], ""))


Seconds = Annotated[float, BeforeValidator(_seconds), Field(gt=0, le=365 * 86_400)]
Retention = Annotated[float, BeforeValidator(_seconds), Field(gt=0, le=36_500 * 86_400)]
PostgresUrl = Annotated[SecretStr, AfterValidator(_check_postgres_url)]


class KafkaSettings(Document):
    bootstrap_servers: str = Field("127.0.0.1:9092", min_length=1)
    topic_prefix: str = Field("qs", pattern=r"^[A-Za-z0-9._-]{1,200}$")
    create_topics: bool = True
    partitions: int = Field(4, ge=1, le=1024)
    replication_factor: int | None = Field(None, ge=1)

    @field_validator("bootstrap_servers", mode="before")
    @classmethod
    def _join(cls, value: Any) -> Any:
        return ",".join(map(str, value)) if isinstance(value, list | tuple) else value

    @property
    def servers(self) -> list[str]:
        return [server.strip() for server in self.bootstrap_servers.split(",")]

    @property
    def requests_topic(self) -> str:
        return f"{self.topic_prefix}.requests"

    @property
    def accepted_topic(self) -> str:
        return f"{self.topic_prefix}.accepted"

    @property
    def overflow_topic(self) -> str:
        return f"{self.topic_prefix}.overflow"

    @property
    def api_topics(self) -> list[str]:
        """Those that the API alone writes, whose records name their tenant."""
        return [self.accepted_topic, self.overflow_topic]

    @property
    def results_topic(self) -> str:
        return f"{self.topic_prefix}.results"

    @property
    def dead_letters_topic(self) -> str:
        return f"{self.topic_prefix}.dead-letters"

    @property
    def intake_topics(self) -> list[str]:
        return [*self.api_topics, self.requests_topic]

    @property
    def topics(self) -> list[str]:
        return [*self.intake_topics, self.results_topic, self.dead_letters_topic]


class PostgresSettings(Document):
    url: PostgresUrl = SecretStr("postgresql://127.0.0.1:5432/queue_service")
    pool_size: int = Field(8, ge=2, le=200)


class RaySettings(Document):
    address: str = "auto"
    namespace: str = "queue-service"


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


class RetentionSettings(Document):
    results: Retention = 30 * 86_400
    ids: Retention = 30 * 86_400
    files: Retention = 30 * 86_400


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

    def max_priority(self, tenant: str) -> int:
        if (limit := self.tenant(tenant).max_priority) is not None:
            return limit
        return 10 if tenant == DEFAULT_TENANT else 0


_PLAIN_TENANT = TenantSettings()
