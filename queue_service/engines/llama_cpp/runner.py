"""Run one attempt on llama.cpp, as one call for each choice.

Asked for several choices at once, it refuses more than it has slots, and reports the usage of only
one of them.
"""

import itertools
import re
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager
from dataclasses import replace

from queue_service.engines import parameters
from queue_service.engines.http import runner
from queue_service.engines.http.client import HttpClient
from queue_service.engines.llama_cpp import bodies, reranking
from queue_service.engines.protocol import (
    Answer,
    Attempt,
    BadRequestError,
    Delta,
    Restart,
    TransientError,
)
from queue_service.protocol.bodies import CHAT, COMPLETIONS, EMBEDDINGS, SCORING
from queue_service.protocol.body_fields import Object

# Mistakes in a request that it reports with status 500, and the code that each deserves.
_REFUSALS = {
    parameters.CONTEXT_EXCEEDED: re.compile(r"input \(\d+ tokens\) is too large to process"),
    "unsupported_endpoint": re.compile("does not logits computation"),
    "invalid_request": re.compile(
        r"input is not supported|Failed to parse (tools|messages|tool call arguments)"
    ),
}


def context_of(card: Object) -> int | None:
    """Return the context length of one slot, which older versions don't list."""
    meta = card.get("meta")
    context = meta.get("n_ctx") if isinstance(meta, dict) else None
    return context if isinstance(context, int) else None


async def run(
    client: HttpClient, extensions: runner.ServerExtensions, attempt: Attempt, context: int | None
) -> AsyncGenerator[Restart | Delta | Answer]:
    if attempt.url in SCORING:
        with _recognize_refusals():
            answer = await reranking.run(client, attempt)
        yield answer
        return
    body = await bodies.translate(client, attempt, context)
    replies: list[Object] = []
    for single in _one_for_each_choice(attempt.url, body):
        is_first = not replies
        with _recognize_refusals():
            call = runner.run(client, extensions, replace(attempt, body=single))
            async with aclosing(call) as events:
                async for event in events:
                    if isinstance(event, Answer):
                        replies.append(event.response)
                    elif is_first:
                        yield event
                    elif isinstance(event, Delta):
                        yield Delta("", None, event.new_tokens)
    yield Answer(replies[0] if attempt.url == EMBEDDINGS else _join(attempt, replies))


def _one_for_each_choice(url: str, body: Object) -> Iterator[Object]:
    prompts = [{"prompt": p} for p in parameters.prompts(body)] if url == COMPLETIONS else [{}]
    for prompt, number in itertools.product(prompts, range(body.get("n", 1))):
        seed = {"seed": (body["seed"] + number) % (2**32 - 1)} if "seed" in body else {}
        yield body | prompt | seed | {"n": None}


@contextmanager
def _recognize_refusals() -> Iterator[None]:
    try:
        yield
    except TransientError as error:
        for code, pattern in _REFUSALS.items():
            if pattern.search(str(error)):
                raise BadRequestError(code, str(error)) from None
        raise


def _join(attempt: Attempt, replies: list[Object]) -> Object:
    choices = [reply["choices"][0] | {"index": index} for index, reply in enumerate(replies)]
    for choice in choices:
        if tokens := (choice.get("logprobs") or {}).get("content"):
            choice["logprobs"] = _logprobs(attempt, tokens)
    response = replies[0] | {"choices": choices}
    if len(replies) == 1 or not all(reply.get("usage") for reply in replies):
        return response
    # As with OpenAI, a prompt counts once, however many choices it has.
    firsts = [reply["usage"] for reply in replies[:: attempt.body.get("n") or 1]]
    read = sum(usage["prompt_tokens"] for usage in firsts)
    cached = sum((u.get("prompt_tokens_details") or {}).get("cached_tokens", 0) for u in firsts)
    made = sum(reply["usage"]["completion_tokens"] for reply in replies)
    counts = {"prompt_tokens": read, "completion_tokens": made, "total_tokens": read + made}
    response.pop("timings", None)
    return response | {"usage": counts | {"prompt_tokens_details": {"cached_tokens": cached}}}


def _logprobs(attempt: Attempt, tokens: list[Object]) -> Object:
    """Keep as many alternatives as were asked for. A completion's come in a chat's format."""
    wanted = attempt.body.get("top_logprobs" if attempt.url == CHAT else "logprobs") or 0
    tokens = [t | {"top_logprobs": (t.get("top_logprobs") or [])[:wanted]} for t in tokens]
    if attempt.url == CHAT:
        return {"content": tokens}
    texts = [token["token"] for token in tokens]
    return {
        "tokens": texts,
        "token_logprobs": [token["logprob"] for token in tokens],
        "top_logprobs": [
            {each["token"]: each["logprob"] for each in (*token["top_logprobs"], token)}
            for token in tokens
        ],
        "text_offset": [0, *itertools.accumulate(map(len, texts[:-1]))],
    }
