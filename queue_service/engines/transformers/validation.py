"""Reject parameters that the transformers engine doesn't support, and name them in the error."""

from queue_service.engines.parameters import Body, is_neutral
from queue_service.engines.protocol import BadRequestError

_SUPPORTED = {
    *("model", "messages", "prompt", "max_tokens", "max_completion_tokens", "stop", "ignore_eos"),
    *("temperature", "top_p", "top_k", "min_p", "seed", "stop_token_ids", "skip_special_tokens"),
    *("chat_template_kwargs", "add_generation_prompt", "continue_final_message"),
    *("truncate_prompt_tokens", "truncation_side", "echo"),
}
_IGNORED = {
    *("user", "store", "metadata", "stream", "stream_options", "service_tier", "prediction"),
    *("safety_identifier", "prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
    "parallel_tool_calls",
}


def check_parameters(body: Body) -> None:
    for name, value in body.items():
        if not (name in _SUPPORTED or name in _IGNORED or is_neutral(name, value)):
            raise unsupported(f"`{name}`")
    for message in body.get("messages", ()):
        content = message.get("content")
        if isinstance(content, list) and any(part["type"] != "text" for part in content):
            raise unsupported("`messages` with parts other than text")


def unsupported(what: str) -> BadRequestError:
    return BadRequestError(
        "unsupported_parameter",
        f"This model's engine, transformers, does not support {what}. Leave it out, or use a "
        "model on the vllm engine.",
    )
