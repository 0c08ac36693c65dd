"""Read the parameters of an OpenAI body that have several forms, and check length limits."""

from collections.abc import Sequence
from typing import Any, TypeVar

from queue_service.acceptance.engine_parameters import is_neutral as is_neutral
from queue_service.engines.protocol import BadRequestError

Body = dict[str, Any]
Prompt = str | list[int]
Truncatable = TypeVar("Truncatable", str, list[int])

CONTEXT_EXCEEDED = "context_length_exceeded"


def prompts(body: Body) -> list[Prompt]:
    """The prompts of a completion, or the inputs of an embedding: each is text or token ids."""
    value = body["prompt"] if "prompt" in body else body["input"]
    return [value] if isinstance(value, str) or isinstance(value[0], int) else value


def max_tokens(body: Body) -> int | None:
    limit: int | None = body.get("max_completion_tokens") or body.get("max_tokens")
    return limit


def prompt_limit(body: Body, context: int) -> int | None:
    """How many tokens `truncate_prompt_tokens` keeps. -1 keeps all that fit beside the answer."""
    limit: int | None = body.get("truncate_prompt_tokens")
    if limit != -1:
        return limit
    requested = 0 if "input" in body else max_tokens(body)
    return max(1, context - (1 if requested is None else requested))


def truncation_side(body: Body) -> str:
    """The side to cut. As in vLLM, the default is a prompt's start and an embedding input's end."""
    return str(body.get("truncation_side") or ("right" if "input" in body else "left"))


def truncated(value: Truncatable, limit: int | None, side: str) -> Truncatable:
    if limit is None:
        return value
    return value[-limit:] if side == "left" else value[:limit]


def stop_strings(body: Body) -> list[str]:
    stop = body.get("stop") or []
    return [stop] if isinstance(stop, str) else stop


def held_characters(body: Body) -> int:
    """How far vLLM's stream lags its text, so that it never shows the start of a stop string."""
    return max(map(len, stop_strings(body)), default=1) - 1


def find_stop(text: str, stops: Sequence[str]) -> tuple[int, str] | None:
    """Return the position and text of the stop string that ends first, if any."""
    found = [(at, stop) for stop in stops if (at := text.find(stop)) >= 0]
    return min(found, key=lambda match: match[0] + len(match[1]), default=None)


def message_text(message: Body) -> str:
    """A message's text, without its other parts."""
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    return "\n".join(part["text"] for part in content if part["type"] == "text")


def output_limit(body: Body, prompt_tokens: int, context: int) -> int:
    """How many tokens may follow the prompt. As with OpenAI, requesting more is an error."""
    room, requested = context - prompt_tokens, max_tokens(body)
    if room < (0 if requested == 0 else 1):
        raise too_long(prompt_tokens, context)
    if requested and requested > room:
        raise BadRequestError(
            CONTEXT_EXCEEDED,
            f"The prompt has {prompt_tokens} tokens and max_tokens asks for {requested} more, but "
            f"the model's maximum context length is {context} tokens. Lower max_tokens to {room}.",
        )
    return room if requested is None else requested


def too_long(prompt_tokens: int | str, context: int) -> BadRequestError:
    return BadRequestError(
        CONTEXT_EXCEEDED,
        f"The prompt has {prompt_tokens} tokens, but the model's maximum context length is "
        f"{context} tokens, for the prompt and any answer together. Shorten the prompt.",
    )
