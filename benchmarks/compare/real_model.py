"""Tokens a second of `dev`'s model on the CPU, fed directly or through the service.

python -m benchmarks.compare.real_model SIDE --requests N --seed S
"""

import argparse
import asyncio
import hashlib
import json
import random
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

from benchmarks.compare import workload
from benchmarks.compare.options import hand_in, parse_options
from benchmarks.compare.sides import Response
from benchmarks.dev_stack import dev_with
from queue_service import Client
from queue_service.engines import Engine, create_engine
from queue_service.engines.protocol import Answer, Attempt
from queue_service.protocol.bodies import CHAT
from queue_service.settings import ModelSettings
from queue_service.settings.engines import TransformersArgs
from queue_service.tools.local.configuration import DEFAULT_MODEL

_SUBJECTS = "rivers bread chess bees trains glass comets maps violins deserts clocks ships"
_FORMS = "story poem letter riddle speech report"
_MAX_TOKENS = (16, 24, 32, 40, 48, 64)
_WARM_UP_REQUESTS, _WARM_UP_TOKENS = 16, 4
_RUN_SECONDS = 600

Body = dict[str, Any]


def measure_service(requests: int, seed: int, data: Path | None) -> dict[str, Any]:
    bodies = _bodies(requests, seed)
    # The default model is named outright, so that it stays on this engine where there is vLLM.
    with dev_with({"models": [DEFAULT_MODEL]}, data=data) as facts, Client(facts["url"]) as client:
        _through_service(client, _warm_up(seed))
        started = time.perf_counter()
        responses = _through_service(client, bodies)
        seconds = time.perf_counter() - started
    return _figures("queue-service", "through `dev` and `Client.map`", responses, seconds)


def measure_beside(requests: int, seed: int) -> dict[str, Any]:
    """Tells what feeding costs the engine from what sharing the machine with the service does."""
    with dev_with({"models": [{"name": "idle", "engine": {"type": "simulated"}}]}):
        figures = asyncio.run(measure_direct(requests, seed))
    return figures | {"title": "Engine alone, beside an idle service"}


async def measure_direct(requests: int, seed: int) -> dict[str, Any]:
    bodies = _bodies(requests, seed)
    engine = create_engine(ModelSettings.model_validate(DEFAULT_MODEL))
    try:
        await engine.start()
        await _all_at_once(engine, _warm_up(seed))
        started = time.perf_counter()
        responses = await _all_at_once(engine, bodies)
        seconds = time.perf_counter() - started
    finally:
        await engine.stop()
    how = "given all prompts at once in one process"
    return _figures("Engine alone", how, responses, seconds) | {"is_peer": True}


def _bodies(count: int, seed: int) -> list[Body]:
    """The seed changes the words and not the lengths, so every run makes as many tokens."""
    draw, bodies = random.Random(seed), []
    for number in range(count):
        form, subject = draw.choice(_FORMS.split()), draw.choice(_SUBJECTS.split())
        body = workload.body(f"Write {form} number {number + 1}, about {subject}.")
        length = _MAX_TOKENS[number % len(_MAX_TOKENS)]
        bodies.append(body | {"temperature": 0, "max_tokens": length, "ignore_eos": True})
    return bodies


def _warm_up(seed: int) -> list[Body]:
    return [body | {"max_tokens": _WARM_UP_TOKENS} for body in _bodies(_WARM_UP_REQUESTS, ~seed)]


def _through_service(client: Client, bodies: list[Body]) -> list[Response]:
    envelopes = [{"url": CHAT, "body": body, "expires_in": _RUN_SECONDS} for body in bodies]
    responses = []
    for status in client.map(envelopes, progress=False):
        if status.response is None:
            raise SystemExit(f"A request ended as {status.status}: {status.error}")
        responses.append(status.response)
    return responses


async def _all_at_once(engine: Engine, bodies: list[Body]) -> list[Response]:
    async def answer(number: int, body: Body) -> Response:
        events = engine.run(Attempt(str(number), "default", CHAT, body))
        [response] = [event.response async for event in events if isinstance(event, Answer)]
        return response

    async with asyncio.timeout(_RUN_SECONDS), asyncio.TaskGroup() as group:
        tasks = [group.create_task(answer(*numbered)) for numbered in enumerate(bodies)]
    return [task.result() for task in tasks]


def _figures(title: str, how: str, responses: list[Response], seconds: float) -> dict[str, Any]:
    args, texts = TransformersArgs(), [workload.text_of(response) for response in responses]
    settings = (
        f"{DEFAULT_MODEL['weights']} in float32 on transformers {version('transformers')}, greedy, "
        f"with {args.slots} slots and a cache of {args.cache_tokens:,} tokens, {how}."
    )
    return {
        "title": title,
        "settings": settings,
        "requests": len(responses),
        "tokens": sum(response["usage"]["completion_tokens"] for response in responses),
        "seconds": seconds,
        "digest": hashlib.sha256(json.dumps(texts).encode()).hexdigest(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("side", choices=("direct", "beside", "service"))
    options = parse_options(parser)
    if options.side == "direct":
        figures = asyncio.run(measure_direct(options.requests, options.seed))
    elif options.side == "beside":
        figures = measure_beside(options.requests, options.seed)
    else:
        figures = measure_service(options.requests, options.seed, options.data)
    hand_in(figures, options.out)


if __name__ == "__main__":
    main()
