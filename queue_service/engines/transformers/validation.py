"""Reject what the transformers engine doesn't support.

A submit checks the same list, but the request may have been accepted for another engine.
"""

from queue_service.acceptance.engine_parameters import (
    UNSUPPORTED_PARAMETER,
    Unsupported,
    find_unsupported,
)
from queue_service.engines.parameters import Body
from queue_service.engines.protocol import BadRequestError


def check_parameters(body: Body) -> None:
    if found := find_unsupported("transformers", body):
        raise BadRequestError(UNSUPPORTED_PARAMETER, found.message("transformers"))


def unsupported(what: str) -> BadRequestError:
    return BadRequestError(UNSUPPORTED_PARAMETER, Unsupported(what, "{}").message("transformers"))
