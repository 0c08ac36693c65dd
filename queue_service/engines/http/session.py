"""The connections to a server: one for each attempt in flight."""

from typing import Any

import aiohttp

from queue_service.base.process import allow_open_files

PROBE_SECONDS = 10
# Below the 5 s after which uvicorn closes an idle connection, so that we never write into that.
_KEEP_ALIVE_SECONDS = 2
_OPEN_FILES = 10_240
"""Above the highest `max_in_flight`. Many systems start a process with 1,024."""


def open_session(socket: str | None, api_key: str | None) -> aiohttp.ClientSession:
    allow_open_files(_OPEN_FILES)
    # No limit on connections: the replica bounds what is in flight, and probes must not queue.
    options: dict[str, Any] = {"limit": 0, "keepalive_timeout": _KEEP_ALIVE_SECONDS}
    connector = (
        aiohttp.UnixConnector(socket, **options) if socket else aiohttp.TCPConnector(**options)
    )
    return aiohttp.ClientSession(
        connector=connector,
        headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
        timeout=aiohttp.ClientTimeout(total=None, connect=PROBE_SECONDS),
        cookie_jar=aiohttp.DummyCookieJar(),
        trust_env=False,
    )
