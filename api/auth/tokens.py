"""Tokens with which a browser follows one request. They are signed, and stored nowhere."""

import asyncio
import base64
import hmac
import re
import time
from dataclasses import dataclass
from typing import Any

from queue_service.ledger.auth import signing_keys
from queue_service.ledger.db.database import Database, deadline
from queue_service.protocol.envelope import RefusedError
from queue_service.protocol.status import status_document

DEFAULT_SECONDS = 3600
MAX_SECONDS = 86_400
INVALID_TOKEN = "invalid_token"

_TIME_BYTES, _SIGNATURE_BYTES = 8, 16
_FORM = re.compile(r"[A-Za-z0-9_-]{32}|[A-Za-z0-9_-]{75}")
_SHOWN = (
    *("id", "status", "position", "eta_seconds", "paused", "attempts"),
    *("created_at", "started_at", "finished_at", "text", "finish_reason"),
)


@dataclass(frozen=True, slots=True)
class Grant:
    key_hash: bytes
    """Of the key that asked for it, whose tenant and life it shares. Empty with `auth: none`."""
    expires_at: float


class Tokens:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._secret: bytes | None = None
        self._one_at_a_time = asyncio.Lock()

    async def make(self, request_id: str, grant: Grant) -> str:
        claims = round(grant.expires_at * 1000).to_bytes(_TIME_BYTES) + grant.key_hash
        signed = claims + await self._sign(request_id, claims)
        return base64.urlsafe_b64encode(signed).decode().rstrip("=")

    async def check(self, request_id: str, token: str) -> Grant:
        """Whether its key is still a live one is for the caller to ask."""
        if not _FORM.fullmatch(token):
            raise refusal()
        claims = base64.urlsafe_b64decode(token + "==")[:-_SIGNATURE_BYTES]
        grant = Grant(claims[_TIME_BYTES:], int.from_bytes(claims[:_TIME_BYTES]) / 1000)
        if not time.time() < grant.expires_at < time.time() + 2 * MAX_SECONDS:
            raise refusal()
        if not hmac.compare_digest(token, await self.make(request_id, grant)):
            raise refusal()
        return grant

    async def _sign(self, request_id: str, claims: bytes) -> bytes:
        if self._secret is None:
            async with deadline(), self._one_at_a_time:
                self._secret = self._secret or await signing_keys.get(self._database, "events")
        message = bytes([len(claims)]) + claims + request_id.encode(errors="replace")
        return hmac.digest(self._secret, message, "sha256")[:_SIGNATURE_BYTES]


def refusal() -> RefusedError:
    message = "The token has expired, is not for this request, or its API key has been revoked."
    return RefusedError(INVALID_TOKEN, message, param="token", http_status=401)


def for_guests(status: dict[str, Any]) -> dict[str, Any]:
    """What a token's holder sees. An error's message may quote the prompt, or name a host."""
    message = f"The request ended as {status['status']}."
    error = status["error"] and {"code": status["error"]["code"], "message": message}
    return status_document(**{name: status[name] for name in _SHOWN}, error=error)
