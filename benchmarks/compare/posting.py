"""Post requests to the API as fast as it takes them."""

import asyncio
from collections.abc import Iterable, Sequence
from typing import Any

import aiohttp
import orjson

from queue_service.protocol.limits import MAX_ARRAY_ITEMS

_PATH = "/v1/requests"


async def post_singly(url: str, envelopes: Sequence[dict[str, Any]], callers: int) -> list[str]:
    """Their ids, in order."""
    return [status["id"] for status in await _post(url, envelopes, callers)]


async def post_in_arrays(
    url: str, envelopes: Sequence[dict[str, Any]], callers: int, size: int = MAX_ARRAY_ITEMS
) -> list[str]:
    starts = range(0, len(envelopes), size)
    replies = await _post(url, (envelopes[at : at + size] for at in starts), callers)
    return [status["id"] for reply in replies for status in reply["data"]]


async def _post(url: str, documents: Iterable[Any], callers: int) -> list[Any]:
    numbered, replies = enumerate(documents), {}

    async def call(session: aiohttp.ClientSession) -> None:
        for place, document in numbered:
            async with session.post(_PATH, data=orjson.dumps(document)) as reply:
                replies[place] = await reply.read()

    async with aiohttp.ClientSession(url, raise_for_status=True) as session:
        await asyncio.gather(*(call(session) for _ in range(callers)))
    return [orjson.loads(replies[place]) for place in range(len(replies))]
