"""Which requests can go on from a checkpoint without their answer changing."""

from queue_service.bodies import CHAT, COMPLETIONS
from queue_service.engines import parameters
from queue_service.engines.parameters import Body

# A resumed attempt has the earlier output in its prompt. Each of these either keeps a state that
# the prompt does not restore, or puts more than text into the response.
_NEEDS_A_WHOLE_RUN = (
    "presence_penalty",
    "frequency_penalty",
    "min_tokens",
    "tools",
    "functions",
    "top_logprobs",
    "echo",
    "suffix",
    "audio",
    "prediction",
)
_MUST_BE_ONE = ("n", "best_of", "repetition_penalty")
_MUST_BE_ABSENT = ("structured_outputs", "web_search_options")
# Some servers tell a part's kind by its keys, whatever its type says.
_TEXT_PART_KEYS = {"type", "text", "cache_control"}


def is_resumable(url: str, body: Body) -> bool:
    """Whether prompt plus token ids holds all that decides the rest of the answer."""
    return (
        _has_one_text_prompt(url, body)
        and not any(body.get(name) for name in _NEEDS_A_WHOLE_RUN)
        and all(body.get(name) in (None, 1) for name in _MUST_BE_ONE)
        and all(body.get(name) is None for name in _MUST_BE_ABSENT)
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
    # A completion's `logprobs: 0` asks for those of the chosen tokens.
    logprobs = body.get("logprobs")
    return (
        (logprobs is None or logprobs is False)
        and (body.get("response_format") or {}).get("type", "text") == "text"
        and set(body.get("modalities") or ()) <= {"text"}
    )
