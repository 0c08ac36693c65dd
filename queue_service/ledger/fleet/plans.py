"""The fleet leader's plan for each model, stored for the API to read."""

from collections.abc import Mapping
from contextlib import suppress

from pydantic import BaseModel, Field, ValidationError

from queue_service.ledger.db.database import Database, columns

FRESH_SECONDS = 20
"""An older plan means that there is no leader."""


class PoolPlan(BaseModel):
    """The plan for one entry of the settings' `models`."""

    accelerator: str | None = None
    """A description of one replica's accelerators."""
    accelerators: int = 0
    """The number of accelerators per replica."""
    min: int
    max: int
    desired: int
    reason: str
    """The reason for `desired`."""
    version: str
    """A hash of the settings that its replicas run on."""
    replicas: list[str] = Field(default_factory=list)
    """The names of this version's replicas, including those that wait for a node."""
    waiting: dict[str, float] = Field(default_factory=dict)
    """For how many seconds each replica that has no node yet has waited."""
    blocked_reason: str | None = None
    """Why it has fewer replicas than desired, and how to fix that."""


class ModelPlan(BaseModel):
    """The plan for all pools of one model."""

    pools: list[PoolPlan] = Field(default_factory=list)
    """Empty for a model that the settings no longer have."""
    outdated: dict[str, int] = Field(default_factory=dict)
    """The accelerator count of each replica that still runs on earlier settings."""
    rollout_error: str | None = None
    """Why a new version can't start, while the old one goes on serving."""


_PUBLISH = """
    WITH gone AS (DELETE FROM ledger.plans WHERE model <> ALL ($1::text[]))
    INSERT INTO ledger.plans (model, decided_at, figures)
    SELECT model, now(), figures FROM unnest($1::text[], $2::bytea[]) AS g (model, figures)
    ON CONFLICT (model) DO UPDATE SET decided_at = now(), figures = excluded.figures
"""

_READ = f"""
    SELECT model, figures FROM ledger.plans
    WHERE decided_at > now() - interval '{FRESH_SECONDS} seconds'
"""


async def publish(database: Database, plans: Mapping[str, ModelPlan]) -> None:
    rows = [(model, plan.model_dump_json().encode()) for model, plan in plans.items()]
    await database.fetch(_PUBLISH, *(columns(rows) or ([], [])))


async def read(database: Database) -> dict[str, ModelPlan]:
    """Return each model's plan, or nothing if there is no leader."""
    plans = {}
    for model, figures in await database.fetch(_READ):
        with suppress(ValidationError):  # Another release wrote it.
            plans[model] = ModelPlan.model_validate_json(figures)
    return plans
