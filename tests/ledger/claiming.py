from queue_service.consumers.claimant import Claimant


async def claim_next(database, holder, count):
    """Claim as a replica would that has just started."""
    return await Claimant(database, holder).claim(count)
