from queue_service.ledger.db.database import GROUP_BYTES
from queue_service.ledger.queue import completion, outbox
from queue_service.ledger.queue.completion import Completion
from queue_service.ledger.requests import statuses
from tests.support.claiming import claim_next
from tests.support.reading import page_of

LARGE = "a" * (GROUP_BYTES * 2 // 3)


async def test_large_bodies_and_responses_move_a_few_at_a_time(database, admit, new_holder):
    admitted = await admit(*[{"prompt": LARGE}] * 3)
    holder = await new_holder()
    groups = [await claim_next(database, holder, 9) for _ in range(2)]
    assert [[claim.request_id for claim in group] for group in groups] == [
        admitted[:2],
        admitted[2:],
    ]

    response = b'{"padding": "%b"}' % LARGE.encode()
    for group in groups:
        await completion.finish(database, [Completion(claim, response=response) for claim in group])
    rules = {"busy": {}, "per_destination": 9, "limit": 9, "seconds": 60}
    assert [len(await outbox.take(database, "topic", **rules)) for _ in range(2)] == [2, 1]

    first, has_more = await page_of(database, "default", limit=9)
    assert (len(first), has_more) == (2, True)
    rest, has_more = await page_of(database, "default", limit=9, after=first[-1]["id"])
    assert ([status["id"] for status in rest], has_more) == (admitted[:1], False)

    known = await statuses.known(database, "default", admitted)
    assert [known[i].status["status"] for i in admitted] == ["succeeded", "succeeded", "pending"]
