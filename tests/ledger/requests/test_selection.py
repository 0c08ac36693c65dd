import asyncio
import itertools
import random
from datetime import UTC, datetime, timedelta

import pytest

from queue_service.acceptance.rules import Arrival, accept
from queue_service.ledger.queue import admission, claims, completion, counters
from queue_service.ledger.queue.completion import Completion
from queue_service.ledger.requests import cancellation, retention, selection, statuses
from queue_service.ledger.requests.selection import SearchRange
from queue_service.protocol import ids
from queue_service.protocol.selector import Selector
from queue_service.settings import parse_settings
from tests.support.claiming import claim_next
from tests.support.reading import status_of
from tests.support.service import simulated

SETTINGS = parse_settings({"default_model": "chat", "models": [simulated(), simulated("other")]})
NOON = datetime(2020, 1, 1, 12, tzinfo=UTC)
STATES = ["pending", "queued", "running", "succeeded", "failed", "cancelled"]


async def seqs_of(database):
    return [
        row["seq"] for row in await database.fetch("SELECT seq FROM ledger.requests ORDER BY 1")
    ]


async def mixed_ledger(database, holder, dice, batches):
    """Two tenants' requests in every state, with gaps. Returns the status of each of one's."""
    requests = []
    for second in range(400):
        document = {
            "prompt": "Hi",
            "model": dice.choice(["chat", "chat", "other"]),
            "custom_id": dice.choice(["c", "d", None]),
            "metadata": {"n": dice.randrange(3), "rare": dice.random() < 0.05},
        }
        at, batch = NOON + timedelta(seconds=second), dice.choice([None, *batches])
        arrival = Arrival(dice.choice("ab"), at, ids.fresh(), batch_id=batch)
        requests.append(accept(document, arrival, SETTINGS))
    await admission.admit(database, requests, {})
    held = await claim_next(database, holder, 150)
    dice.shuffle(held)
    failures = [Completion(claim, error_code="x", error_message="x") for claim in held[40:70]]
    await completion.finish(database, [Completion(c, response=b"{}") for c in held[:40]] + failures)
    await claims.postpone(database, dict.fromkeys(held[70:90], 600))
    await claims.give_up(database, dict.fromkeys(held[90:120], False))
    await cancellation.cancel_group(database, dice.sample(await seqs_of(database), 60))
    await retention.erase_group(database, dice.sample(await seqs_of(database), 30), keep_id=60)
    found = [await status_of(database, "a", request.id) for request in requests]
    return [status for status in found if status]


def meets(status, selector):
    created = datetime.fromisoformat(status["created_at"])
    texts = {key: str(value).lower() for key, value in status["metadata"].items()}
    return (
        status["status"] in (selector.status or STATES)
        and selector.model in (None, status["model"])
        and selector.batch in (None, status["batch_id"])
        and selector.custom_id in (None, status["custom_id"])
        and (selector.metadata or {}).items() <= texts.items()
        and (selector.created_after or created) <= created
        and (selector.created_before is None or created < selector.created_before)
    )


@pytest.mark.parametrize("batches", [["x", "y"], ["x", *map(str, range(60))]])
async def test_every_selector_finds_just_what_it_matches(database, new_holder, batches):
    dice = random.Random(len(batches))
    everything = await mixed_ledger(database, await new_holder(), dice, batches)
    assert {status["status"] for status in everything} == set(STATES[1:])
    seqs = {s["id"]: await statuses.seq_of(database, "a", s["id"]) for s in everything}
    choices = {
        "status": lambda: dice.sample(STATES, dice.randint(1, 3)),
        "model": lambda: dice.choice(["chat", "other"]),
        "batch": lambda: "x",
        "custom_id": lambda: "c",
        "metadata": lambda: dice.choice([{"n": 1}, {"rare": True}, {"n": "2", "rare": "false"}]),
        "created_after": lambda: NOON + timedelta(seconds=dice.randrange(200)),
        "created_before": lambda: NOON + timedelta(seconds=dice.randrange(200, 400)),
    }
    alone = [{"status": state} for state in STATES]
    together = [
        {name: choices[name]() for name in names}
        for size in (0, 1, 2, 3)
        for names in itertools.combinations(choices, size)
    ]
    for selector in map(Selector.model_validate, alone + together):
        wanted = [status["id"] for status in everything if meets(status, selector)]
        listed, page = [], statuses.Listing([], None, True)
        while page.has_more:
            page = await statuses.listing(database, "a", selector, limit=13, after=page.last_id)
            listed += [status["id"] for status in page.data]
        assert listed == wanted[::-1], selector
        rounds = selection.search(database, "a", selector, SearchRange(is_oldest_first=True), 7)
        assert [seq async for found, _ in rounds for seq in found] == [seqs[i] for i in wanted]


@pytest.mark.parametrize(
    "criterion",
    [{"status": "queued"}, {"model": "other"}, {"custom_id": "c"}, {"metadata": {"k": "rare"}}],
)
async def test_a_rare_criterion_takes_one_round_under_any_history(database, admit, criterion):
    await admit({"model": "other", "custom_id": "c", "metadata": {"k": "rare"}})
    for _ in range(20):
        await admit(*[{"metadata": {"k": "common"}}] * 10)
        await admit(*[{"metadata": {"k": "rare"}, "model": "other"}] * 10, tenant="huge")
    own = await database.fetch(
        "SELECT seq FROM ledger.requests WHERE tenant = 'default' ORDER BY 1"
    )
    first, *history = (row["seq"] for row in own)
    await cancellation.cancel_group(database, history)
    rounds = selection.search(database, "default", Selector(**criterion), SearchRange(), 5)
    assert [found async for found in rounds] == [([first], None)]


async def test_a_search_that_runs_out_of_time_says_where_to_continue(database, admit, monkeypatch):
    monkeypatch.setattr(statuses, "SEARCH_SECONDS", 0)
    [both] = await admit({"metadata": {"a": 1, "b": 1}})
    await admit(*[{"metadata": {"a": 1}}, {"metadata": {"b": 1}}] * 20)
    selector, pages = Selector(metadata={"a": 1, "b": 1}), [statuses.Listing([], None, True)]
    while pages[-1].has_more:
        after = pages[-1].last_id
        pages.append(await statuses.listing(database, "default", selector, limit=4, after=after))
    assert [[status["id"] for status in page.data] for page in pages[1:]] == [[]] * 4 + [[both]]


async def to_the_end(step, seqs):
    total = 0
    while seqs:
        count, seqs = await step(seqs)
        total += count
    return total


@pytest.mark.parametrize("action", ["cancel", "erase"])
async def test_a_group_holds_no_lock_while_it_waits_for_one(database, admit, action):
    await admit(*[{}] * 6)
    seqs = await seqs_of(database)
    steps = {
        "cancel": lambda group: cancellation.cancel_group(database, group),
        "erase": lambda group: retention.erase_group(database, group, keep_id=60),
    }
    waiting = "SELECT FROM pg_stat_activity WHERE datname = current_database() AND wait_event = $1"
    lock = "SELECT seq FROM ledger.queue WHERE seq = ANY ($1) FOR UPDATE NOWAIT"
    async with database.transaction(1) as replica:
        await replica.fetch(lock, seqs[3:5])
        acting = asyncio.create_task(to_the_end(steps[action], seqs))
        while not await database.fetch(waiting, "transactionid"):
            assert not acting.done()
        assert [row["seq"] for row in await replica.fetch(lock, seqs)] == seqs[3:5]
    assert await acting == 6
    assert await counters.unfinished_by_tenant(database) == {"default": 0}


async def test_cancels_erasures_and_finishes_of_the_same_requests_agree(
    database, admit, new_holder
):
    await admit(*[{"metadata": {"k": 1}}] * 600)
    held = await claim_next(database, await new_holder(), 600)
    seqs, dice = await seqs_of(database), random.Random(1)

    async def each_group(step, items):
        mixed = dice.sample(items, len(items))
        return sum([await step(mixed[i : i + 50]) for i in range(0, len(mixed), 50)])

    def finish(group):
        return completion.finish(database, [Completion(claim, response=b"{}") for claim in group])

    def cancel(group):
        return to_the_end(lambda left: cancellation.cancel_group(database, left), group)

    def erase(group):
        return to_the_end(lambda left: retention.erase_group(database, left, keep_id=60), group)

    work = [(finish, held), *[(cancel, seqs)] * 2, *[(erase, seqs[:400])] * 2]
    *_, one, other = await asyncio.gather(*itertools.starmap(each_group, work))
    assert one + other == 400
    tables = ("queue", "requests", "results", "outbox", "labels", "tombstones")
    sizes = [len(await database.fetch(f"SELECT FROM ledger.{table}")) for table in tables]
    assert sizes == [0, 200, 200, 200, 200, 400]
    assert await counters.unfinished_by_tenant(database) == {"default": 0}
