"""How many of a batch's lines may join its tenant's backlog."""

BACKLOG_SHARE = 0.9
"""Of `max_queued`. The rest is kept for the tenant's requests that are in no batch."""

_MOST_BEYOND = 1000


def room(max_queued: int, backlog: int, own: int) -> int:
    """Past the share each batch may still have a few, since what fills it may be paused."""
    share = max(int(max_queued * BACKLOG_SHARE), 1)
    few = min(max((max_queued - share) // 10, 1), _MOST_BEYOND)
    return max(share - backlog, min(few - own, max_queued - backlog), 0)
