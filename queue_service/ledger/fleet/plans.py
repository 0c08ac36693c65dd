"""What the leading `workers` has decided for each model, kept where the API can read it."""

from collections.abc import Mapping
from contextlib import suppress

from pydantic import BaseModel, Field, ValidationError

from queue_service.ledger.db.database import Database, columns

FRESH_SECONDS = 20
"""An older plan means that no `workers` leads."""


class PoolPlan(BaseModel):
    """One entry of the settings' `models`."""

    accelerator: str | None = None
    """What one replica holds, in words."""
    accelerators: int = 0
    """How many that is."""
    min: int
    max: int
    desired: int
    reason: str
    """Why that many."""
    version: str
    """A hash of the settings that its replicas run on."""
    replicas: list[str] = Field(default_factory=list)
    """The names of its replicas of this version, those that wait included."""
    waiting: dict[str, float] = Field(default_factory=dict)
    """For how many seconds each replica that has no node yet has waited."""
    blocked_reason: str | None = None
    """Why it has fewer replicas than it wants, and what would mend that."""


class ModelPlan(BaseModel):
    pools: list[PoolPlan] = Field(default_factory=list)
    """Empty for a model that the settings no longer have."""
    outdated: dict[str, int] = Field(default_factory=dict)
    """The accelerators of each replica that runs on earlier settings, until new ones are ready."""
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
    """Empty where no `workers` leads."""
    plans = {}
    for model, figures in await database.fetch(_READ):
        with suppress(ValidationError):  # Another version wrote it.
            plans[model] = ModelPlan.model_validate_json(figures)
    return plans
