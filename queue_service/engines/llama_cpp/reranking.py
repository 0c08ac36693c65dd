"""Score documents on llama.cpp, which has only /v1/rerank, and reads only its texts."""

from collections import defaultdict
from contextlib import aclosing
from dataclasses import replace

from queue_service.engines import scores
from queue_service.engines.http.client import HttpClient
from queue_service.engines.llama_cpp.bodies import unsupported
from queue_service.engines.protocol import Answer, Attempt
from queue_service.protocol import scoring, usage
from queue_service.protocol.bodies import RERANK

_IGNORED = (*scores.LIMITS, "truncate_prompt_tokens", "instruction", "chat_template_kwargs")


async def run(client: HttpClient, attempt: Attempt) -> Answer:
    """Make one call for each distinct query."""
    for name in _IGNORED:
        if attempt.body.get(name):
            raise unsupported(f"`{name}`")
    if attempt.body.get("use_activation"):
        raise unsupported("`use_activation: true`")
    if not all(isinstance(each, str) for each in scoring.inputs(attempt.body)):
        raise unsupported("queries and documents other than strings")
    pairs = scoring.pairs(*scores.texts(attempt.body))
    by_query: dict[str, list[int]] = defaultdict(list)
    for index, (query, _) in enumerate(pairs):
        by_query[query].append(index)
    found, tokens = [0.0] * len(pairs), 0
    for query, indexes in by_query.items():
        body = {"query": query, "documents": [pairs[index][1] for index in indexes]}
        async with aclosing(client.run(replace(attempt, url=RERANK, body=body), {})) as events:
            [reply] = [event.response async for event in events if isinstance(event, Answer)]
        tokens += usage.count(reply, "prompt_tokens")
        for result in reply["results"]:
            found[indexes[result["index"]]] = result["relevance_score"]
    return scores.answer(attempt, found, tokens)
