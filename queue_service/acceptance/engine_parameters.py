"""The parameters that each engine can serve. A submit and the engine check the same lists.

What an `openai` server supports is known only to the replica that calls it.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from queue_service.base import wording
from queue_service.protocol import json_schemas, scoring
from queue_service.protocol.body_fields import Object

UNSUPPORTED_PARAMETER = "unsupported_parameter"

VLLM_DROPS = {
    "functions": "Use `tools`.",
    "function_call": "Use `tool_choice`.",
    "best_of": "Use `n` with `logprobs`, and choose among the answers.",
    "modalities": "It answers only in text.",
    "audio": "It answers only in text.",
    "web_search_options": "Leave it out.",
}
"""vLLM would silently ignore these."""

_TRANSFORMERS_SERVES = {
    *("model", "truncate_prompt_tokens", "truncation_side"),
    *("messages", "prompt", "max_tokens", "max_completion_tokens", "stop", "ignore_eos", "echo"),
    *("temperature", "top_p", "top_k", "min_p", "seed", "stop_token_ids", "skip_special_tokens"),
    *("chat_template_kwargs", "add_generation_prompt", "continue_final_message"),
    *("response_format", "structured_outputs", "tools", "tool_choice", "parallel_tool_calls"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "logit_bias"),
    *("logprobs", "top_logprobs"),
    *("input", "encoding_format", "dimensions"),
    *("query", "top_n", "return_documents", *(name for n in scoring.SCORE_NAMES for name in n)),
    *("max_tokens_per_query", "max_tokens_per_doc", "use_activation"),
}
_TRANSFORMERS_IGNORES = {
    *("user", "store", "metadata", "stream", "stream_options", "service_tier", "prediction"),
    *("safety_identifier", "prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
}
_TRANSFORMERS_CONSTRAINTS = ("json", "json_object", "choice", "regex", "grammar")

_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "repetition_penalty": (1,),
    "min_tokens": (0,),
    "logit_bias": ({},),
    "top_logprobs": (0,),
    "echo": (False,),
    "suffix": ("",),
    "bad_words": ([],),
    "include_stop_str_in_output": (False,),
    "spaces_between_special_tokens": (True,),
    "include_reasoning": (True,),
    "response_format": ({"type": "text"},),
    "structured_outputs": ({},),
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "modalities": (["text"], []),
    "reasoning_effort": ("none",),
    "verbosity": ("medium",),
    "instruction": ("",),
}


class Unsupported(NamedTuple):
    """Something in a body that an engine can't serve."""

    param: str
    what: str = "`{}`"
    """How a message names it. The braces stand for the parameter."""
    advice: str = "Leave it out, or use a model on the vllm engine."

    def message(self, engine: str) -> str:
        what = self.what.replace("{}", self.param, 1)
        name = "vLLM" if engine == "vllm" else engine
        return f"This model's engine, {name}, does not support {what}. {self.advice}"


def find_unsupported(engine: str, body: Object) -> Unsupported | None:
    """The first such thing in a body. A Responses body must be converted to a chat's first."""
    return next(_CHECKS[engine](body), None) if engine in _CHECKS else None


def is_neutral(name: str, value: Any) -> bool:
    """Whether the answer is the same without this parameter."""
    # A completion's `logprobs: 0` equals False, but requests the chosen tokens' logprobs.
    if name == "logprobs":
        return value is None or value is False
    return value is None or value in _NEUTRAL.get(name, ())


def _on_vllm(body: Object) -> Iterator[Unsupported]:
    for name, advice in VLLM_DROPS.items():
        if name in body and not is_neutral(name, body[name]):
            yield Unsupported(name, advice=advice)


def _on_transformers(body: Object) -> Iterator[Unsupported]:
    for name, value in body.items():
        is_known = name in _TRANSFORMERS_SERVES or name in _TRANSFORMERS_IGNORES
        if not (is_known or is_neutral(name, value)):
            yield Unsupported(name)
    if body.get("echo") and not is_neutral("logprobs", body.get("logprobs")):
        yield Unsupported("logprobs", "`{}` together with `echo`")
    if (names := scoring.names_in(body)) and body.get("chat_template_kwargs"):
        yield Unsupported("chat_template_kwargs", "`{}` in scoring")
    holders = scoring.sides(body) if names else [body.get("messages", ())]
    for name, items in zip(names or ["messages"], holders, strict=True):
        if any(map(_has_media, items)):
            yield Unsupported(name, "`{}` with parts other than text")
    yield from _constraints_on_transformers(body.get("structured_outputs") or {})
    yield from _tools_on_transformers(body)


def _has_media(message: Any) -> bool:
    content = message.get("content") if isinstance(message, dict) else None
    return isinstance(content, list) and any(part["type"] != "text" for part in content)


def _constraints_on_transformers(outputs: Object) -> Iterator[Unsupported]:
    given = [key for key, value in outputs.items() if value is not None and value is not False]
    advice = f"Give one of: {', '.join(_TRANSFORMERS_CONSTRAINTS)}."
    for key in given:
        if key not in _TRANSFORMERS_CONSTRAINTS:
            yield Unsupported(wording.path(["structured_outputs", key]), advice=advice)
    if len(given) > 1:
        yield Unsupported("structured_outputs", f"`{{}}` with {' and '.join(given)}", advice)


def _tools_on_transformers(body: Object) -> Iterator[Unsupported]:
    for index, tool in enumerate(body.get("tools") or ()):
        name = json_schemas.function_of(tool).get("name")
        if tool.get("type", "function") != "function" or not (name and isinstance(name, str)):
            advice = 'Write {"type": "function", "function": {"name": …, "parameters": …}}.'
            yield Unsupported(f"tools[{index}]", "`{}`, which is not a named function", advice)
    if not (
        is_neutral("tool_choice", body.get("tool_choice")) or json_schemas.forced_functions(body)
    ):
        advice = "Give `none`, `auto`, or else `required` or a function, with that in `tools`."
        yield Unsupported("tool_choice", "this `{}`", advice)


_CHECKS: dict[str, Callable[[Object], Iterator[Unsupported]]] = {
    "vllm": _on_vllm,
    "transformers": _on_transformers,
}
