"""Convert a server's HTTP errors to engine errors."""

import math
import re
import time
from email.utils import parsedate_to_datetime
from typing import Any

from queue_service.engines.parameters import CONTEXT_EXCEEDED
from queue_service.engines.protocol import BadRequestError, BusyError, EngineError, TransientError

MAX_MESSAGE = 1000
MAX_RETRY_AFTER = 300.0
OUTAGE_RETRY_SECONDS = 2.0

_TOO_LONG = re.compile(
    r"context (length|size|window)|maximum model length|greater than max_model_len"
    r"|Scoring \w+ contains \d+ characters",
    re.IGNORECASE,
)
_NO_MODEL = re.compile(r"\bmodel\b.*(not exist|not found)|(unknown|no such) model", re.IGNORECASE)
_CODE = re.compile(r"[a-z][a-z0-9_]{0,63}")


class UnavailableError(BusyError):
    """The server is down, or the engine's settings are wrong for it. No request caused this."""

    def __init__(self, message: str) -> None:
        super().__init__(message, OUTAGE_RETRY_SECONDS)


class ForbiddenError(UnavailableError):
    """A 403: either the key is rejected, or a content filter blocked this prompt."""


class NotReadyError(BusyError):
    """A 503: either the server is full, or a proxy's upstream server is down."""


class NoRouteError(BadRequestError):
    """The server has no such route. For example, a chat model has none for embeddings."""


class GatewayError(TransientError):
    """A proxy got no answer from its upstream server, which may be down."""


def from_reply(
    status: int, document: dict[str, Any], secret: str | None, retry_after: str | None = None
) -> EngineError:
    error = _error_in(document)
    text = str(error.get("message") or error.get("detail") or "It gave no reason.")
    text = (text.replace(secret, "[key]") if secret else text)[:MAX_MESSAGE]
    answered = f"The server answered {status}"
    if status in (429, 503):
        kind = BusyError if status == 429 else NotReadyError
        return kind(f"{answered}: {text}", retry_seconds(retry_after))
    if status in (401, 402, 403, 407):
        # Omit the server's message, which may quote part of the key.
        auth_error = ForbiddenError if status == 403 else UnavailableError
        return auth_error(f"{answered}. Check the engine's `api_key`.")
    if status < 400:
        return UnavailableError(f"{answered}, and redirects are not followed. Check `base_url`.")
    if status == 404 and (error.get("code") == "model_not_found" or _NO_MODEL.search(text)):
        return UnavailableError(f"{answered}: {text} Set `weights` to its name for the model.")
    if status in (404, 405, 501):
        return NoRouteError("unsupported_endpoint", f"{answered}: {text}")
    if status in (502, 504):
        return GatewayError(f"{answered}: {text}")
    if status == 408 or status >= 500:
        return TransientError(f"{answered}: {text}")
    return BadRequestError(_code(error.get("code"), text, secret), text)


def from_event(document: dict[str, Any], secret: str | None) -> EngineError:
    """Convert an error that follows a 200. vLLM and llama.cpp put its status in `code`."""
    code = _error_in(document).get("code")
    return from_reply(code if code in (400, 413, 422, 429, 503) else 500, document, secret)


def is_error(document: dict[str, Any]) -> bool:
    return bool(document.get("error")) or document.get("object") == "error"


def _error_in(document: dict[str, Any]) -> dict[str, Any]:
    error = document.get("error") or document
    return error if isinstance(error, dict) else {"message": error}


def _code(code: Any, text: str, secret: str | None) -> str:
    if _TOO_LONG.search(text):
        return CONTEXT_EXCEEDED
    usable = isinstance(code, str) and _CODE.fullmatch(code) and code != secret
    return str(code) if usable else "invalid_request"


def retry_seconds(retry_after: str | None, limit: float = MAX_RETRY_AFTER) -> float | None:
    """Parse a Retry-After header, which holds seconds or a date."""
    if not retry_after:
        return None
    try:
        seconds = float(retry_after)
    except ValueError:
        try:
            seconds = parsedate_to_datetime(retry_after).timestamp() - time.time()
        except (ValueError, OverflowError):
            return None
    return None if math.isnan(seconds) else min(max(seconds, 0), limit)
