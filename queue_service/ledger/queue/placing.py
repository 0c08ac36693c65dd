"""Work out from its body where a new request goes in the queue: its flow, and its turn there."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import orjson

from queue_service.protocol import bodies
from queue_service.protocol.footprints import BULK_BYTES, footprint, output_limit
from queue_service.protocol.request import Request
from queue_service.scheduling import lanes, prefixes


class Placed(NamedTuple):
    """A request, with what scheduling needs to know of it."""

    request: Request
    footprint: int
    in_array: bool
    lane: int
    path: bytes | None
    output_limit: float


def place_all(requests: Iterable[Request]) -> list[Placed]:
    """Return the requests in run order.

    They keep their order, except that a job's longest answers come first. Otherwise the job would
    end with a few long answers on a half-empty engine.
    """
    placed = list(map(_place, requests))
    turns: dict[tuple[str, str], list[int]] = defaultdict(list)
    for turn, (request, *_) in enumerate(placed):
        if request.job:
            turns[request.tenant, request.job].append(turn)
    for its in turns.values():
        longest_first = sorted((placed[turn] for turn in its), key=lambda p: -p.output_limit)
        for turn, each in zip(its, longest_first, strict=True):
            placed[turn] = each
    return placed


def _place(r: Request) -> Placed:
    body = _parse(r.body)
    size = footprint(r.url, body, len(r.body or b""))
    in_array = r.in_array or (size > BULK_BYTES and not (r.source or r.batch_id))
    lane = lanes.lane_of(in_array=in_array, job=r.job, expires_in=r.expires_in)
    is_long = len(r.body or b"") >= prefixes.LENGTHS[0]
    has_path = is_long and not r.keeps_order and r.url not in bodies.POOLING
    path = prefixes.path_of(body, f"{r.model} {r.tenant}") if has_path else None
    return Placed(r, size, in_array, lane, path or None, output_limit(body) or math.inf)


def _parse(body: bytes | None) -> dict[str, Any]:
    """The replica will refuse a body that is no object. It must not stop others' admission."""
    try:
        parsed = orjson.loads(body or b"{}")
    except orjson.JSONDecodeError:
        return {}
    return parsed if isinstance(parsed, dict) else {}
