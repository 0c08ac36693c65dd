"""A tenant's share, limits and webhooks."""

import base64
from datetime import datetime
from functools import cached_property
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, ByteSize, Field, SecretStr, model_validator

from queue_service.base.validation import Document
from queue_service.protocol.envelope import Webhook
from queue_service.protocol.rates import Rate
from queue_service.settings.durations import Period, calendar_period
from queue_service.settings.models import Name


def _check_rate(text: Any) -> Any:
    if text is not None:
        Rate.parse(text)
    return text


def _check_webhook_secret(secret: SecretStr) -> SecretStr:
    # Only this form means the same key to OpenAI's verifier and to Standard Webhooks'.
    prefix, _, encoded = secret.get_secret_value().partition("_")
    try:
        if prefix == "whsec" and base64.b64decode(encoded, validate=True):
            return secret
    except ValueError:
        pass
    raise ValueError("must be whsec_ and padded base64, such as `openssl rand -base64 32` prints")


class Budget(Document):
    """What a tenant may use in each period. Give `tokens` or `cost`."""

    tokens: int | None = Field(None, ge=0, le=10**15)
    """Input and output tokens together."""
    cost: float | None = Field(None, ge=0, le=1e12)
    """An amount in the currency of `prices`. Each model that the tenant may use needs a price."""
    per: Period = "month"
    """The period, by the calendar in UTC. A week starts on Monday."""
    webhook: Webhook | None = None
    """The URL that is called at 80% and at 100%. If unset, the tenant's `webhook`."""

    @model_validator(mode="after")
    def _check_unit(self) -> Self:
        if (self.tokens is None) == (self.cost is None):
            raise ValueError("needs exactly one of `tokens` and `cost`")
        return self

    def period(self, now: datetime) -> tuple[datetime, datetime]:
        """The start and the end of the period that holds this moment."""
        return calendar_period(self.per, now)


class TenantSettings(Document):
    """One tenant's limits and webhooks. A tenant that uses the defaults needs no entry."""

    weight: float = Field(1, ge=0.001, le=1000)
    """The tenant's relative share of a busy model's tokens."""
    models: list[Name] | None = None
    """The models and adapters that it may use, with their aliases. If unset, all."""
    rate: Annotated[str | None, BeforeValidator(_check_rate)] = None
    """The most requests per `s`, `min`, `hour` or `day`, such as `600/min`. Above it, submits get
    429, and batches and sources slow down."""
    budget: Budget | None = None
    """Once it is spent, submits get 429 and queued requests wait."""
    max_priority: int | None = Field(None, ge=-10, le=10)
    """Higher priorities are lowered to this. If unset, 10 for the tenant `default` and otherwise
    0."""
    max_queued: int = Field(10_000_000, ge=1)
    """The most unfinished requests. At this limit, submits get 429 and the tenant's sources pause.
    Batches stop adding lines at 90% of it."""
    max_stored_bytes: ByteSize = Field(ByteSize(100 << 30), ge=0)
    """The total size of the tenant's files, above which uploads are rejected."""
    webhook: Webhook | None = None
    """The webhook URL for batches, background responses and a budget that name none."""
    webhook_secrets: list[Annotated[SecretStr, AfterValidator(_check_webhook_secret)]] = Field(
        default_factory=list, max_length=8
    )
    """Secrets that sign its webhooks, each `whsec_` plus padded base64. If unset, one is
    generated."""

    @cached_property
    def parsed_rate(self) -> Rate | None:
        return Rate.parse(self.rate) if self.rate else None
