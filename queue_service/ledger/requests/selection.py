"""Find the requests that a selector matches, in rounds that each do a limited amount of work.

Every criterion has an index in `seq` order, but no index has them all, and the most selective one
depends on the data: a label may be on one request or on a million. The planner's estimate can be
wrong by that much, so it is given no choice. In a round, each index yields its next few entries as
*candidates*. The list that reaches farthest belongs to the criterion that is rarest in that range,
and no match can lie between its entries. So only those are tested, and the next round starts after
them. A search thus costs what its rarest criterion costs, and skips any range in which one
criterion has no entries.
"""

from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from queue_service.ledger.db.database import Database
from queue_service.ledger.queue import flows, unfinished
from queue_service.ledger.queue.labels import label
from queue_service.protocol.selector import Selector
from queue_service.protocol.status import State

MAX_SEQ = 2**63 - 1

_MAX_CANDIDATES = 5000

_STATE = """coalesce(
    (SELECT status FROM ledger.results WHERE seq = r.seq),
    (SELECT CASE WHEN claim IS NULL THEN 'queued' ELSE 'running' END
     FROM ledger.queue WHERE seq = r.seq)
)"""


@dataclass(frozen=True, slots=True)
class SearchCutoff:
    """A point in time. It covers the requests that were admitted or accepted by then."""

    seq: int
    time: datetime


@dataclass(frozen=True, slots=True, kw_only=True)
class SearchRange:
    """The range still to search: the requests strictly between two `seq`s."""

    low: int = 0
    high: int = MAX_SEQ
    is_oldest_first: bool = False
    up_to: SearchCutoff | None = None

    def past(self, seq: int) -> "SearchRange":
        return replace(self, low=seq) if self.is_oldest_first else replace(self, high=seq)

    def starting_at(self, seq: int) -> "SearchRange":
        return self.past(seq - 1 if self.is_oldest_first else seq + 1)


async def last_seq(database: Database) -> int:
    [row] = await database.fetch("SELECT coalesce(max(seq), 0) AS seq FROM ledger.requests")
    return int(row["seq"])


async def search(
    database: Database, tenant: str, selector: Selector, span: SearchRange, size: int
) -> AsyncIterator[tuple[list[int], int | None]]:
    """Yield each round's matches in order, and the `seq` that it reached (None in the last)."""
    while True:
        round_ = _Round(tenant, selector, span, size)
        [(found, reached)] = await database.fetch(round_.statement, *round_.arguments)
        yield found, reached
        if reached is None:
            return
        span = span.past(reached)
        if len(found) < size // 2:
            size = min(4 * size, _MAX_CANDIDATES)


class _Round:
    """Builds the SQL for one round of a search."""

    def __init__(self, tenant: str, selector: Selector, span: SearchRange, size: int) -> None:
        self.arguments: list[Any] = []
        self._selector, self._span, self._size = selector, span, size
        self._order = "ASC" if span.is_oldest_first else "DESC"
        self._tenant = self._bind(tenant, "text")
        self._low, self._high = self._bind(span.low, "bigint"), self._bind(span.high, "bigint")
        names = {"model": selector.model, "batch_id": selector.batch}
        self._names = {column: self._bind(name, "text") for column, name in names.items() if name}
        self._candidates: list[str] = []
        self._tests = [f"r.tenant = {self._tenant}"]
        self._add_columns()
        self._add_labels(tenant)
        self._add_states()
        self._add_times()

    @property
    def statement(self) -> str:
        offers = " UNION ALL ".join(
            f"SELECT ARRAY({self._first(f'SELECT seq FROM ({offer}) o WHERE {self._within}')})"
            for offer in self._candidates
        )
        # IS TRUE keeps the planner on the primary key.
        return f"""
            WITH offers (seqs) AS MATERIALIZED ({offers}), best AS MATERIALIZED (
                SELECT seqs, seqs[{self._size}] AS reached FROM offers
                ORDER BY reached {"DESC" if self._span.is_oldest_first else "ASC"} NULLS FIRST,
                         cardinality(seqs)
                LIMIT 1
            )
            SELECT ARRAY(
                SELECT seq FROM ledger.requests r
                WHERE seq = ANY (seqs) AND ({" AND ".join(self._tests)}) IS TRUE
                ORDER BY seq + 0 {self._order}
            ), reached FROM best
        """

    def _add_columns(self) -> None:
        given = dict(self._names)
        if self._selector.custom_id:
            given["custom_id"] = self._bind(self._selector.custom_id, "text")
        self._tests += [f"r.{column} = {value}" for column, value in given.items()]
        keys = {"tenant": self._tenant} | (
            {"model": given.pop("model")} if "model" in given else {}
        )
        self._candidates.append(self._along("requests", keys))
        for column, value in given.items():
            self._candidates.append(
                self._along("requests", {column: value}, f"{column} IS NOT NULL")
            )

    def _add_labels(self, tenant: str) -> None:
        for key, value in (self._selector.metadata or {}).items():
            its = self._bind(label(tenant, key, value), "uuid")
            self._candidates.append(self._along("labels", {"label": its}))
            self._tests.append(
                f"(SELECT true FROM ledger.labels WHERE (label, seq) = ({its}, r.seq))"
            )

    def _add_states(self) -> None:
        if self._selector.status is not None:
            states = sorted(set(self._selector.status))
            each = [f"({self._in_state(state)})" for state in states if state != "pending"]
            self._candidates.append(" UNION ".join(each) or "SELECT 0::bigint AS seq WHERE false")
            self._tests.append(f"{_STATE} = ANY ({self._bind(states, 'text[]')})")

    def _add_times(self) -> None:
        bounds = {">=": self._selector.created_after, "<": self._selector.created_before}
        for sign, time in bounds.items():
            if time is not None:
                self._tests.append(f"r.created_at {sign} {self._bind(time, 'timestamptz')}")
        if moment := self._span.up_to:
            seq, until = self._bind(moment.seq, "bigint"), self._bind(moment.time, "timestamptz")
            self._tests.append(f"(r.seq <= {seq} OR r.created_at <= {until})")

    def _in_state(self, state: State) -> str:
        if state == "running":
            return unfinished.running()
        if state == "queued":
            whole = self._along("queue", {})
            if self._span.is_oldest_first:
                return whole
            own = {"tenant": self._tenant} | self._names
            if "model" in own:
                own[flows.LISTED_MODEL] = own.pop("model")
            return unfinished.queued(_equal(own), self._high, self._size, otherwise=whole)
        return self._along("results", {"tenant": self._tenant, "status": self._bind(state, "text")})

    def _along(self, table: str, keys: dict[str, str], partial: str = "true") -> str:
        """SQL for the next entries of the index on `keys` and `seq`. Only it has this order."""
        columns = [*keys, "seq"]
        sign, start = (">", self._low) if self._span.is_oldest_first else ("<", self._high)
        return f"""
            SELECT seq FROM (
                SELECT {", ".join(columns)} FROM ledger.{table}
                WHERE ({", ".join(columns)}) {sign} ({", ".join([*keys.values(), start])})
                  AND {partial}
                ORDER BY {", ".join(f"{column} {self._order}" for column in columns)}
                LIMIT {self._size}
            ) entries WHERE {_equal(keys)}
        """

    def _first(self, seqs: str) -> str:
        return f"{seqs} ORDER BY seq {self._order} LIMIT {self._size}"

    @property
    def _within(self) -> str:
        return f"seq > {self._low} AND seq < {self._high}"

    def _bind(self, value: Any, kind: str) -> str:
        self.arguments.append(value)
        return f"${len(self.arguments)}::{kind}"


def _equal(values: dict[str, str]) -> str:
    return " AND ".join(f"{column} = {value}" for column, value in values.items()) or "true"
