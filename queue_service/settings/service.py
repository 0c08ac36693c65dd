"""The settings of the service as a whole."""

import re
from collections.abc import Mapping
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    ByteSize,
    Field,
    IPvAnyNetwork,
    SecretStr,
    model_validator,
)

from queue_service.base import addresses, wording
from queue_service.base.validation import Document
from queue_service.protocol import accounts
from queue_service.settings.accelerators import Labels
from queue_service.settings.durations import PERIOD_DAYS, Retention, Seconds
from queue_service.settings.files import FileSettings
from queue_service.settings.kafka import KafkaSettings
from queue_service.settings.models import ModelSettings, Name, Target, check_adapters, check_names
from queue_service.settings.postgres import PostgresSettings
from queue_service.settings.prices import Price
from queue_service.settings.sources import (
    DEFAULT_TENANT,
    MAX_SOURCES,
    SourceSettings,
    check_sources,
)
from queue_service.settings.telemetry import LogSettings, TraceSettings
from queue_service.settings.tenants import TenantSettings

_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://(\[[0-9a-f:]+\]|[a-z0-9._-]+)(:[0-9]{1,5})?")


def revealed(value: object) -> str:
    """Convert a value that JSON has no type for to text. Secrets are not masked."""
    return value.get_secret_value() if isinstance(value, SecretStr) else str(value)


def _check_origin(origin: str) -> str:
    """Normalise the origin as a browser does, because the two are compared exactly."""
    origin = origin.lower().removesuffix("/")
    if origin != "*" and not _ORIGIN.fullmatch(origin):
        raise ValueError('must be "*", or a scheme and a host such as https://app.example.com')
    return origin.removesuffix({"http": ":80", "https": ":443"}.get(origin.partition(":")[0], ""))


class RaySettings(Document):
    """The Ray cluster that runs the actors."""

    address: str = "auto"
    """The cluster's address, as `ray.init` takes it."""
    namespace: str = "queue-service"
    """The Ray namespace of the actors. Two services on one cluster each need their own."""
    labels: Labels = Field(default_factory=dict)
    """The labels that a node must have to run actors that use no accelerator. If unset, they avoid
    nodes with accelerators when the cluster has others."""


class WebhookSettings(Document):
    """How webhooks are delivered."""

    allow_private: list[IPvAnyNetwork] = Field(default_factory=list)
    """Loopback or private addresses and ranges that webhooks may reach, such as `10.0.4.0/24`."""
    per_destination: int = Field(16, ge=1, le=256)
    """The most deliveries that one tenant can have open to one host and port."""
    timeout: Seconds = 15
    """The time allowed for one try."""
    first_retry: Seconds = 1
    """The delay after the first failure. It doubles each time, up to an hour."""
    give_up_after: Seconds = 72 * 3600
    """How long after a request ends its webhook is still retried."""

    def refusal(self, url: str | None) -> str | None:
        """Why a URL's IP address may not be called. A host name is checked when it is resolved."""
        if url is None:
            return None
        host = urlsplit(url).hostname or ""
        try:
            is_allowed = addresses.is_allowed(host, self.allow_private)
        except ValueError:
            return None
        return None if is_allowed else addresses.refusal(host)


class CorsSettings(Document):
    """Which web pages may call the API."""

    allow_origins: list[Annotated[str, AfterValidator(_check_origin)]] = Field(default_factory=list)
    """Origins such as `https://app.example.com`, or `["*"]` for all."""


class WorkerSettings(Document):
    """The behaviour of replicas and the other actors."""

    intakes: int = Field(1, ge=1, le=64)
    """The number of intake actors. Any above `kafka.partitions` stay idle."""
    lease: Annotated[Seconds, Field(ge=1)] = 10
    """How long an unresponsive replica keeps its requests, or the `batches` actor its batch. A
    replica sends five heartbeats in this time."""
    drain: Seconds = 20
    """How long a stopping replica may finish requests before it checkpoints and releases them."""
    max_faults: int = Field(5, ge=1, le=100)
    """The number of transient errors after which a request fails."""
    first_retry: Seconds = 1
    """The delay after a request's first transient error. It doubles each time, up to a minute."""
    checkpoint: Seconds = 2
    """How often a running answer is saved, and so how much of it a crash can cost."""
    stall: Seconds = 60
    """How long a busy engine may show no progress before it is restarted."""
    max_bytes: ByteSize = Field(ByteSize(64 << 20), ge=1 << 20, le=1 << 40)
    """The total size of the large requests, with their expected answers, that one replica holds."""
    patience: Seconds = 300
    """The longest that a replica waits for a new node before another replica is preempted for
    it."""
    turn: Seconds | None = None
    """How long a model keeps its last replica while another model has none. If unset, ten times
    that replica's loading time, and at least 30 s."""


class RetentionSettings(Document):
    """How long data is kept."""

    results: Retention = 30 * 86_400
    """The time from a request's end until it is erased."""
    ids: Retention = 30 * 86_400
    """How long an erased request's id is remembered. Keep this above Kafka's retention."""
    files: Retention = 30 * 86_400
    """The default and the longest lifetime of a file."""
    usage: Retention = 400 * 86_400
    """How long hourly usage is kept. It must cover each budget's period."""
    audit: Retention = 400 * 86_400
    """How long the audit list keeps an entry."""


class Settings(Document):
    """The whole settings file."""

    kafka: KafkaSettings = KafkaSettings()
    """The Kafka cluster."""
    postgres: PostgresSettings = PostgresSettings()
    """The Postgres database."""
    ray: RaySettings = RaySettings()
    """The Ray cluster."""
    auth: Literal["keys", "none"] = "keys"
    """With `keys`, calls need an API key. With `none`, the default of `dev`, every caller is an
    admin of the tenant `default`."""
    cors: CorsSettings = CorsSettings()
    """Which web pages may call the API."""
    webhooks: WebhookSettings = WebhookSettings()
    """How webhooks are delivered."""
    workers: WorkerSettings = WorkerSettings()
    """The behaviour of the actors."""
    retention: RetentionSettings = RetentionSettings()
    """How long data is kept."""
    files: FileSettings = FileSettings()
    """Where file content is stored."""
    logs: LogSettings = LogSettings()
    """Logging."""
    traces: TraceSettings = TraceSettings()
    """Tracing."""
    prices: dict[Name, Price] = Field(default_factory=dict)
    """Token prices, by model name. An adapter that has none has its model's."""
    usage_metadata: list[Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,64}$")]] = Field(
        ["project", "team", "cost_center"], max_length=accounts.MAX_NAMES
    )
    """The keys of `metadata` that usage can be reported by. Their values are kept with the usage,
    even after a request is erased."""
    tenants: dict[Name, TenantSettings] = Field(default_factory=dict)
    """Limits and webhooks, by tenant name."""
    sources: list[SourceSettings] = Field(default_factory=list, max_length=MAX_SOURCES)
    """Kafka topics to read requests from."""
    media_hosts: list[Annotated[str, AfterValidator(str.lower)]] = Field(default_factory=list)
    """Hosts from which an engine may fetch a request's images, audio and video."""
    default_model: str | None = None
    """The model for requests that name none. Not needed if there is only one."""
    models: list[ModelSettings] = Field(default_factory=list)
    """The models to serve. An entry can also be the path of a model file."""

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        check_names(self.models)
        check_adapters(self.models)
        if self.default_model is not None and not self.target(self.default_model):
            raise ValueError(wording.unknown("default_model", self.default_model, self.targets))
        return self

    @model_validator(mode="after")
    def _check_sources(self) -> Self:
        check_sources(self.sources, self.kafka.topics, self.targets)
        return self

    @model_validator(mode="after")
    def _check_prices(self) -> Self:
        known = {target.name for target in self.targets.values()}
        if unknown := sorted(self.prices.keys() - known):
            raise ValueError("prices: " + wording.unknown("model", unknown[0], known))
        return self

    @model_validator(mode="after")
    def _check_allowed_models(self) -> Self:
        # An operator's settings may name no models, and `dev` adds its own.
        if not (targets := self.targets):
            return self
        for name, tenant in self.tenants.items():
            if unknown := [model for model in tenant.models or () if model not in targets]:
                problem = wording.unknown("model", unknown[0], targets)
                raise ValueError(f"tenants.{name}.models: {problem}")
        for index, source in enumerate(self.sources):
            if source.model and source.model not in self.targets_for(source.tenant):
                raise ValueError(
                    f"sources[{index}].template: {source.model!r} is not in "
                    f"tenants.{source.tenant}.models, so every record would fail"
                )
        return self

    @model_validator(mode="after")
    def _check_budgets(self) -> Self:
        prices = self.all_prices
        for name, tenant in self.tenants.items():
            if tenant.budget is None:
                continue
            if problem := self.webhooks.refusal(tenant.budget.webhook or tenant.webhook):
                raise ValueError(f"tenants.{name}.budget.webhook: {problem}")
            if self.retention.usage < (days := PERIOD_DAYS[tenant.budget.per]) * 86_400:
                raise ValueError(
                    f"tenants.{name}.budget: needs a `retention.usage` of at least {days}d, "
                    "or what was spent would be forgotten"
                )
            if tenant.budget.cost is None:
                continue
            if free := [t.name for t in self.targets_for(name).values() if t.name not in prices]:
                raise ValueError(
                    f"tenants.{name}.budget.cost: {free[0]!r} needs an entry in `prices`"
                )
        return self

    @property
    def read_topics(self) -> list[str]:
        """Every topic that intake reads: the service's own, and the sources."""
        return [*self.kafka.intake_topics, *(source.topic for source in self.sources)]

    @property
    def results_topics(self) -> list[str]:
        """The results topics of the sources."""
        return list(dict.fromkeys(s.results_topic for s in self.sources if s.results_topic))

    def source(self, topic: str) -> SourceSettings | None:
        return next((source for source in self.sources if source.topic == topic), None)

    @property
    def model_names(self) -> list[str]:
        return list(dict.fromkeys(model.name for model in self.models))

    @property
    def targets(self) -> dict[str, Target]:
        """What each name that a request may give stands for: models, aliases and adapters."""
        return {name: target for model in self.models for name, target in model.targets.items()}

    @property
    def base_models(self) -> dict[str, str]:
        """The model that each adapter runs on."""
        return {t.name: t.model for t in self.targets.values() if t.is_adapter}

    def pools(self, model: str) -> list[ModelSettings]:
        return [pool for pool in self.models if pool.name == model]

    def target(self, name: str) -> Target | None:
        return next((m.targets[name] for m in self.models if name in m.targets), None)

    def may_use(self, tenant: str, target: Target) -> bool:
        allowed = self.tenant(tenant).models
        return allowed is None or target.name in allowed or target in map(self.target, allowed)

    def targets_for(self, tenant: str) -> dict[str, Target]:
        """Those of `targets` that the tenant may use."""
        targets = self.targets
        if (allowed := self.tenant(tenant).models) is None:
            return targets
        usable = {targets.get(name) for name in allowed}
        return {name: target for name, target in targets.items() if target in usable}

    def default_target(self, tenant: str) -> Target | None:
        """What the tenant's requests run on if they name no model."""
        default = self.target(self.default_model) if self.default_model else None
        if default and self.may_use(tenant, default):
            return default
        choices = set(self.targets_for(tenant).values())
        choices = {each for each in choices if not each.is_adapter} or choices
        return choices.pop() if len(choices) == 1 else None

    @property
    def all_prices(self) -> dict[str, Price]:
        """`prices`, with each adapter that takes its model's."""
        targets = self.targets.values()
        return {
            t.name: self.prices[t.model] for t in targets if t.model in self.prices
        } | self.prices

    def tenant(self, name: str) -> TenantSettings:
        return self.tenants.get(name) or _DEFAULT_TENANT_SETTINGS

    def tenant_of(self, topic: str) -> str:
        """The owner of the requests on a topic that the API doesn't write."""
        return source.tenant if (source := self.source(topic)) else DEFAULT_TENANT

    def full_tenant(self, topic: str, unfinished: Mapping[str, int]) -> str | None:
        """The topic's tenant, if it is at `max_queued`. Intake then leaves the topic unread."""
        if topic in self.kafka.api_topics:  # The API has checked the limit, and accepted these.
            return None
        tenant = self.tenant_of(topic)
        return tenant if unfinished.get(tenant, 0) >= self.tenant(tenant).max_queued else None

    def max_priority(self, tenant: str) -> int:
        if (limit := self.tenant(tenant).max_priority) is not None:
            return limit
        return 10 if tenant == DEFAULT_TENANT else 0


_DEFAULT_TENANT_SETTINGS = TenantSettings()
