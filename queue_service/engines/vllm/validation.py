"""Reject parameters that vLLM would silently ignore."""

from queue_service.acceptance.engine_parameters import UNSUPPORTED_PARAMETER, find_unsupported
from queue_service.engines.parameters import Body
from queue_service.engines.protocol import BadRequestError


def check_parameters(body: Body) -> None:
    if found := find_unsupported("vllm", body):
        raise BadRequestError(UNSUPPORTED_PARAMETER, found.message("vllm"))
