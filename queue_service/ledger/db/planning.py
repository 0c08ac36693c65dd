"""When Postgres plans a statement: at each call, or once in a while.

A plan that was made while the queue was empty may read all of it once it is not. So by default each
call is planned anew, for its own arguments and the tables as they are.

That is too dear for the few statements that every request passes through. Planning one takes three
times as long as running it on one row. In a large group, each foreign key's check is planned again
for each row, which doubles the cost. So these *keep their plans*. Two things make that safe:

- They leave the planner no bad choice. Each reaches a table that can grow by an array of keys, by a
  lateral subquery with a LIMIT, or by `looked_up`, and never by a plain join.
- A kept plan lasts only seconds. That also covers the plans of the foreign keys, which aren't ours.
  Through a pooler it is only likely, since we can't choose the session whose plans are discarded.
"""

import time

EACH_CALL = "force_custom_plan"
KEPT_SECONDS = 5.0


def looked_up(key: str, value: str) -> str:
    """SQL for `key = value` in a join. Postgres can't hash or merge on it, so it uses an index."""
    return f"{key} = ANY (ARRAY[{value}])"


class Planning:
    """How one connection plans."""

    def __init__(self, *, is_pooled: bool) -> None:
        self._is_pooled = is_pooled
        self._keeps_plans = False
        self._discard_at = 0.0

    def change(self, keep_plan: bool) -> list[str]:
        """What must run before the next statement, which is mostly nothing."""
        steps = []
        if self._is_pooled and keep_plan:
            # Our own statement has no name there, so only the foreign keys' plans can be kept.
            steps.append("SET LOCAL plan_cache_mode = auto")
        elif not self._is_pooled and keep_plan != self._keeps_plans:
            self._keeps_plans = keep_plan
            mode = "force_generic_plan" if keep_plan else EACH_CALL
            steps.append(f"SET plan_cache_mode = {mode}")
        if keep_plan and time.monotonic() >= self._discard_at:
            self._discard_at = time.monotonic() + KEPT_SECONDS
            steps.append("DISCARD PLANS")
        return steps
