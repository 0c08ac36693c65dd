from queue_service.ledger.requests import statuses
from queue_service.protocol.selector import Selector


async def page_of(database, tenant, *, limit, after=None, state=None):
    """A listing by state alone, and whether there are more."""
    selector = Selector(status=[state] if state else None)
    found = await statuses.listing(database, tenant, selector, limit=limit, after=after)
    return found.data, found.has_more


async def status_of(database, tenant, request_id):
    known = (await statuses.known(database, tenant, [request_id])).get(request_id)
    return known and known.status
