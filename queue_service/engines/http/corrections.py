"""Correct a body that a server has refused for a reason that is not the caller's fault.

No one way to state a limit suits every server. Ollama silently ignores `max_completion_tokens`,
OpenAI's reasoning models refuse `max_tokens`, and OpenAI refuses both together. A refusal can be
seen and corrected, and silence can't, so `max_tokens` goes first.
"""

import re

from queue_service.engines import parameters
from queue_service.protocol.body_fields import Object

# Sent because a server's own defaults often come from the model.
SAMPLING_DEFAULTS = {"temperature": 1.0, "top_p": 1.0}

_UNSUPPORTED = re.compile(r"Unsupported parameter: '?(\w+)")
# SGLang's count of the input includes the room that it keeps for draft tokens.
_SGLANG_TOO_LONG = re.compile(
    r"context length of (\d+) tokens\. You requested a total of \d+ tokens: (\d+) tokens from"
)
_LLAMA_CPP_CANNOT_STREAM = "logprobs is not supported with tools + stream"
_SPENT_ON_REASONING = "Could not finish the message because max_tokens"


def with_one_limit(body: Object) -> Object:
    """State the limit as `max_tokens`, whichever name the caller used."""
    if "max_completion_tokens" not in body:
        return body
    return _without(body, "max_completion_tokens") | {"max_tokens": parameters.max_tokens(body)}


def is_out_of_tokens(message: str) -> bool:
    """Whether OpenAI reports, as an error, that the limit was reached before any output."""
    return message.startswith(_SPENT_ON_REASONING)


class Corrections:
    """What one server's refusals have shown, so that later bodies are right the first time."""

    def __init__(self) -> None:
        self._refused: set[str] = set()

    def apply(self, body: Object) -> Object:
        for name in self._refused:
            body = _avoid(body, name)
        return body

    def learn(self, first: Object, accepted: Object) -> None:
        """Only success teaches, because a refusal may quote text that a tenant chose."""
        self._refused |= first.keys() - accepted.keys()


def corrected(body: Object, refusal: str) -> Object | None:
    """Return a body that asks for the same and may be accepted, if there is one."""
    better = body
    if found := _UNSUPPORTED.search(refusal):
        better = _avoid(body, found[1])
    elif (found := _SGLANG_TOO_LONG.search(refusal)) and "max_tokens" in body:
        context, used = int(found[1]), int(found[2])
        # Older versions also refuse a total that equals the context.
        if 0 < (room := context - used - 1) < body["max_tokens"] <= context:
            better = body | {"max_tokens": room}
    elif _LLAMA_CPP_CANNOT_STREAM in refusal and body.get("stream"):
        better = _without(body, "stream_options") | {"stream": False}
    return None if better is body else better


def _avoid(body: Object, name: str) -> Object:
    if name == "max_tokens" and name in body and "messages" in body:
        return _without(body, name) | {"max_completion_tokens": body[name]}
    if name in SAMPLING_DEFAULTS and body.get(name) == SAMPLING_DEFAULTS[name]:
        return _without(body, name)
    return body


def _without(body: Object, name: str) -> Object:
    return {key: value for key, value in body.items() if key != name}
