"""Decide which requests can resume from a checkpoint without changing their answer."""

from queue_service.engines import parameters
from queue_service.engines.parameters import Body
from queue_service.protocol.bodies import CHAT, COMPLETIONS

# A resumed attempt has the earlier output in its prompt. Each of these parameters either keeps
# state that the prompt doesn't restore, or adds more than text to the response.
_MUST_BE_NEUTRAL = {
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "min_tokens", "n", "best_of"),
    *("tools", "functions", "web_search_options", "logprobs", "top_logprobs", "echo", "suffix"),
    *("bad_words", "allowed_token_ids", "include_stop_str_in_output", "include_reasoning"),
    *("spaces_between_special_tokens", "thinking_token_budget"),
}
# Some servers infer a part's kind from its keys, and ignore its `type`.
_TEXT_PART_KEYS = {"type", "text", "cache_control"}


def is_resumable(url: str, body: Body) -> bool:
    """Whether the prompt and the token ids so far fully determine the rest of the answer."""
    return (
        _has_one_text_prompt(url, body)
        and all(parameters.is_neutral(name, body[name]) for name in body.keys() & _MUST_BE_NEUTRAL)
        and not (body.get("audio") or body.get("prediction"))
        and _wants_plain_text(body)
        and (body.get("seed") is None or body.get("temperature") == 0)
    )


def _has_one_text_prompt(url: str, body: Body) -> bool:
    if url == CHAT:
        return all(map(_is_text, body["messages"]))
    return url == COMPLETIONS and len(parameters.prompts(body)) == 1


def _is_text(message: Body) -> bool:
    content = message.get("content")
    parts = content if isinstance(content, list) else []
    return not message.get("audio") and all(
        part["type"] == "text" and part.keys() <= _TEXT_PART_KEYS for part in parts
    )


def _wants_plain_text(body: Body) -> bool:
    return (
        body.get("structured_outputs") is None
        and (body.get("response_format") or {}).get("type", "text") == "text"
        and set(body.get("modalities") or ()) <= {"text"}
    )
