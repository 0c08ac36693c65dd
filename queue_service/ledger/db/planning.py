"""Control whether Postgres plans a statement at each call or reuses a cached plan.

A plan made while the queue was empty may scan all of it once it has grown. So by default each call
is planned again, for its own arguments and the current tables.

That costs too much for the few statements that every request passes through. Planning one takes
three times as long as running it on one row. In a large group, each foreign key check is planned
again for each row, which doubles the cost. So these statements pass `keep_plan=True`. Two things
make that safe:

- They leave the planner no bad choice. Each reaches a table that can grow by an array of keys, by a
  lateral subquery with a LIMIT, or by `index_lookup`, and never by a plain join.
- Cached plans are discarded every few seconds, including those of the foreign key checks. Through a
  pooler this is best effort, because we can't choose the session.
"""

import time

EACH_CALL = "force_custom_plan"
KEPT_SECONDS = 5.0


def index_lookup(key: str, value: str) -> str:
    """SQL for `key = value` in a join. Postgres can't hash or merge on it, so it uses an index."""
    return f"{key} = ANY (ARRAY[{value}])"


class PlanCache:
    """Tracks one connection's plan cache mode, and when its cached plans are discarded."""

    def __init__(self, *, is_pooled: bool) -> None:
        self._is_pooled = is_pooled
        self._keeps_plans = False
        self._discard_at = 0.0

    def change(self, keep_plan: bool) -> list[str]:
        """Return the statements, usually none, that put the connection in the right mode."""
        steps = []
        if self._is_pooled and keep_plan:
            # Our statement is unnamed there, so only the foreign keys' plans can be cached.
            steps.append("SET LOCAL plan_cache_mode = auto")
        elif not self._is_pooled and keep_plan != self._keeps_plans:
            self._keeps_plans = keep_plan
            mode = "force_generic_plan" if keep_plan else EACH_CALL
            steps.append(f"SET plan_cache_mode = {mode}")
        if keep_plan and time.monotonic() >= self._discard_at:
            self._discard_at = time.monotonic() + KEPT_SECONDS
            steps.append("DISCARD PLANS")
        return steps
