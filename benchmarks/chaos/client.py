"""One plain call to the API. The SDK would retry, and hide what the history must hold."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any, NamedTuple

import aiohttp
import orjson

# Longer than a default freeze, so that most calls to a frozen API get their late reply.
_CALL_SECONDS = 30


class Reply(NamedTuple):
    status: int | None
    """None where no reply came."""
    document: Any = None
    was_sent: bool = True


class Client:
    def __init__(self, session: aiohttp.ClientSession, keys: Mapping[str, str]) -> None:
        self._session = session
        self._keys = keys

    async def call(self, tenant: str, path: str, document: Any = None) -> Reply:
        method, body = ("GET", None) if document is None else ("POST", orjson.dumps(document))
        headers = {"Authorization": f"Bearer {self._keys[tenant]}"}
        try:
            async with self._session.request(method, path, data=body, headers=headers) as reply:
                return Reply(reply.status, orjson.loads(await reply.read()))
        except aiohttp.ClientConnectorError:
            return Reply(None, was_sent=False)
        except (aiohttp.ClientError, TimeoutError):
            return Reply(None)


@asynccontextmanager
async def open_client(url: str, keys: Mapping[str, str]) -> AsyncIterator[Client]:
    # Idle connections go before uvicorn closes them, or a submit could be written into that close.
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
    timeout = aiohttp.ClientTimeout(total=_CALL_SECONDS)
    async with aiohttp.ClientSession(url, connector=connector, timeout=timeout) as session:
        yield Client(session, keys)
