"""Reject parameters that vLLM would silently ignore."""

from queue_service.engines.parameters import Body, is_neutral
from queue_service.engines.protocol import BadRequestError

DROPPED = {
    "functions": "Use `tools`.",
    "function_call": "Use `tool_choice`.",
    "best_of": "Use `n` with `logprobs`, and choose among the answers.",
    "modalities": "It answers only in text.",
    "audio": "It answers only in text.",
    "web_search_options": "Leave it out.",
}


def check_parameters(body: Body) -> None:
    for name, advice in DROPPED.items():
        if not is_neutral(name, body.get(name)):
            raise BadRequestError(
                "unsupported_parameter",
                f"This model's engine, vLLM, does not support `{name}`. {advice}",
            )
