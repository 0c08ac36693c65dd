from queue_service.consumers.replica.claiming import Claimant
from queue_service.ledger.queue import claims


async def claim_next(database, holder, count):
    """Claim as a replica would that has just started."""
    return await Claimant(database, holder).claim(count)


async def square(database, holder, tokens):
    """Hand back all of the holder's claims but `tokens`, and return those that it still has."""
    held_tokens = await claims.held_tokens(database, holder)
    await claims.hand_back(database, {t: seq for t, seq in held_tokens.items() if t not in tokens})
    return set(await claims.held_tokens(database, holder))
