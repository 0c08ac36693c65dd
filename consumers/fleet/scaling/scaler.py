"""Decide each pool's replica count. This module does no I/O and reads no clock.

`needs` estimates how many replicas a model needs now. They are assigned to its pools in the order
of the settings, and each pool's count follows its part after a delay.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from queue_service.base import wording
from queue_service.consumers.fleet.scaling.needs import Need, NeedEstimator
from queue_service.consumers.fleet.scaling.pools import Decision, PoolState, PoolStatus
from queue_service.consumers.specs import ACCEPTANCE_SETTINGS
from queue_service.ledger.stats.demand import Demand
from queue_service.settings import ModelSettings


class Scaler:
    """Turns each model's demand into a replica count for each of its pools."""

    def __init__(self, models: Sequence[ModelSettings]) -> None:
        self._settings: dict[str, list[dict[str, Any]]] = {}
        self._models: dict[str, list[PoolState]] = {}
        self._needs: dict[str, NeedEstimator] = {}
        self.apply(models)

    def apply(self, models: Sequence[ModelSettings]) -> None:
        """Take new settings. A model that they leave alone keeps its measurements and delays."""
        by_name: dict[str, list[ModelSettings]] = {}
        for model in models:
            by_name.setdefault(model.name, []).append(model)
        settings = {
            name: [pool.model_dump(exclude=ACCEPTANCE_SETTINGS) for pool in pools]
            for name, pools in by_name.items()
        }
        same = {name for name, pools in settings.items() if pools == self._settings.get(name)}
        self._needs = {name: need for name, need in self._needs.items() if name in same}
        self._models = {
            name: self._models[name] if name in same else list(map(PoolState, pools))
            for name, pools in by_name.items()
        }
        remaining = {name: iter(pools) for name, pools in self._models.items()}
        self._settings, self._pools = settings, [next(remaining[model.name]) for model in models]

    def decide(
        self, demands: Mapping[str, Demand], statuses: Sequence[PoolStatus], now: float
    ) -> list[Decision]:
        """Decide each pool's count. Both lists are in settings order, and `now` is monotonic."""
        status_of = dict(zip(self._pools, statuses, strict=True))
        decisions: dict[PoolState, Decision] = {}
        for model, pools in self._models.items():
            if model not in self._needs:
                is_cold = not any(status_of[pool].existing for pool in pools)
                for pool in pools:
                    pool.adopt(status_of[pool], now, is_cold=is_cold)
                self._needs[model] = NeedEstimator(pools)
            for pool in pools:
                pool.observe(status_of[pool], now)
            need = self._needs[model].assess(demands.get(model, Demand()), now)
            decisions |= _follow(need, pools, now)
        return [decisions[pool] for pool in self._pools]


def _follow(need: Need, pools: Sequence[PoolState], now: float) -> dict[PoolState, Decision]:
    parts = _assign(need.count, pools, only_ready=False)
    # An overflow pool's replicas stay until their replacements are ready.
    covers = _assign(need.count, pools, only_ready=True)
    for pool, part, cover in zip(pools, parts, covers, strict=True):
        pool.move(max(part, min(cover, pool.count)), now)
    for pool, part in zip(pools, parts, strict=True):
        if part and not any(other.delivers(other.count) for other in pools):
            pool.count = max(pool.count, 1)
    return {
        pool: Decision(pool.count, _reason(need, pool, part, cover, pools[:n]))
        for n, (pool, part, cover) in enumerate(zip(pools, parts, covers, strict=True))
    }


def _assign(count: int, pools: Sequence[PoolState], *, only_ready: bool) -> list[int]:
    """Split `count` among pools. A stuck pool keeps its part, or it could never recover."""

    def provides(pool: PoolState, part: int) -> int:
        return min(part, pool.status.ready) if only_ready else pool.delivers(part)

    left = count - sum(provides(pool, pool.rules.min) for pool in pools)
    parts = []
    for pool in pools:
        left += provides(pool, pool.rules.min)
        parts.append(min(max(left, pool.rules.min), pool.rules.max))
        left -= provides(pool, parts[-1])
    return parts


def _reason(
    need: Need, pool: PoolState, part: int, cover: int, earlier: Sequence[PoolState]
) -> str:
    rules, cause = pool.rules, need.cause
    if rules.min == rules.max:
        return f"The size is fixed at {rules.max}."
    if pool.count < part:
        return f"Rising to {part} if the need lasts {wording.duration(rules.up_delay)}: {cause}."
    if pool.count > part:
        if pool.is_warming_up:
            return f"The pool starts with {pool.count}, its `initial` count."
        if cover >= pool.count:
            return "Kept until the replicas of another pool are ready."
        delay = wording.duration(pool.down_delay)
        return f"Falling to {part} once no more were needed for {delay}: {cause}."
    if part == rules.min > 0 and need.count < part:
        return f"At its `min` of {part}: {cause}."
    if part == rules.min and need.count > part:
        return f"Other pools cover the need for {need.count}: {cause}."
    if part > rules.min and any(other.rules.max for other in earlier):
        is_stuck = any(other.status.is_stuck for other in earlier)
        state = "can't get more replicas" if is_stuck else "is at its `max`"
        return f"An earlier pool {state}, and the model needs {need.count}: {cause}."
    if need.count > part == rules.max:
        return f"At its `max` of {part}, and the model needs {need.count:,}: {cause}."
    return f"{cause[0].upper()}{cause[1:]}."
