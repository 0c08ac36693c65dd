"""Divide a tenant's requests into lanes. Each lane is a separate flow, so they run side by side.

Each job has a lane, so that a small one doesn't wait behind a large one. So does each range of
`expires_in`, which makes a flow's order of arrival also its order of deadlines, to within 9% of a
lifetime. Scheduling by deadline is then a choice among flows, and needs no index of its own.

There are few lanes, because a replica's cost grows with the number of flows.
"""

import math
import zlib

FIRST_ARRAY_LANE = 256
_FIRST_JOB_LANE, _JOB_LANES = 512, 256
_RANGES_PER_DOUBLING = 8
_SHORT_LIFETIME_SECONDS = 3600
"""Below this lifetime, the order of deadlines matters more than which job a request is from."""


def lane_of(*, in_array: bool, job: str | None, expires_in: float | None) -> int:
    lifetime = 0
    if expires_in is not None:
        lifetime = 1 + math.ceil(_RANGES_PER_DOUBLING * math.log2(max(expires_in, 1)))
    if job is None or (expires_in or math.inf) < _SHORT_LIFETIME_SECONDS:
        return lifetime + FIRST_ARRAY_LANE * in_array
    return _FIRST_JOB_LANE + zlib.crc32(f"{job} {lifetime}".encode()) % _JOB_LANES


def job_by_size(items: int) -> str:
    """Name the job of an array that names none. One job's arrays usually have the same size."""
    return f"size {items.bit_length()}"
