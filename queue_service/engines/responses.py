"""Build OpenAI responses, for engines that don't receive one from a server."""

import base64
import hashlib
import struct
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from queue_service.engines.protocol import Answer, Attempt
from queue_service.protocol.bodies import CHAT


class Call(NamedTuple):
    """A tool call. Its arguments are JSON text."""

    name: str
    arguments: str


class Choice(NamedTuple):
    """One generated text, why it ended, and its length in tokens."""

    text: str
    finish_reason: str
    tokens: int
    calls: Sequence[Call] = ()
    logprobs: dict[str, Any] | None = None
    stop: str = ""
    """The stop string that ended it, which vLLM gives as `stop_reason`."""


def common_fields(attempt: Attempt) -> dict[str, Any]:
    """The fields that every chat or completion response has."""
    chat = attempt.url == CHAT
    return {
        "id": f"{'chatcmpl' if chat else 'cmpl'}-{attempt.id}",
        "object": "chat.completion" if chat else "text_completion",
        "created": int(time.time()),
        "model": attempt.body.get("model"),
    }


def generation(
    attempt: Attempt, choices: Sequence[Choice], prompt_tokens: int, cached_tokens: int = 0
) -> Answer:
    generated = sum(choice.tokens for choice in choices)
    usage = {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": generated,
        "total_tokens": prompt_tokens + generated,
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
    }
    listed = [_choice(attempt, index, choice) for index, choice in enumerate(choices)]
    return Answer(common_fields(attempt) | {"choices": listed, "usage": usage})


def out_of_tokens(attempt: Attempt) -> Answer:
    """An answer whose limit was spent on hidden reasoning. Its usage is not known."""
    empty = Choice("", "length", 0)
    listed = [_choice(attempt, index, empty) for index in range(attempt.body.get("n") or 1)]
    return Answer(common_fields(attempt) | {"choices": listed})


def embeddings(attempt: Attempt, vectors: Sequence[list[float]], prompt_tokens: int) -> Answer:
    packed = attempt.body.get("encoding_format") == "base64"
    data = [
        {"object": "embedding", "index": index, "embedding": _pack(vector) if packed else vector}
        for index, vector in enumerate(vectors)
    ]
    usage = {"prompt_tokens": prompt_tokens, "total_tokens": prompt_tokens}
    model = attempt.body.get("model")
    return Answer({"object": "list", "model": model, "data": data, "usage": usage})


def _choice(attempt: Attempt, index: int, choice: Choice) -> dict[str, Any]:
    message: dict[str, Any] = {"role": "assistant", "content": choice.text}
    reason = choice.finish_reason
    if choice.calls:
        calls = [_call(f"{attempt.id}/{index}/{n}", call) for n, call in enumerate(choice.calls)]
        message |= {"content": choice.text or None, "tool_calls": calls}
        # As with OpenAI and vLLM, a call to a function that the request names ends with `stop`.
        if reason == "stop" and not isinstance(attempt.body.get("tool_choice"), dict):
            reason = "tool_calls"
    output = {"message": message} if attempt.url == CHAT else {"text": choice.text}
    ending = {"finish_reason": reason} | ({"stop_reason": choice.stop} if choice.stop else {})
    return {"index": index, **output, "logprobs": choice.logprobs, **ending}


def _call(place: str, call: Call) -> dict[str, Any]:
    name = f"call_{hashlib.sha256(place.encode()).hexdigest()[:24]}"
    return {"id": name, "type": "function", "function": call._asdict()}


def _pack(vector: list[float]) -> str:
    return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
