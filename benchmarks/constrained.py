"""What a JSON schema costs the `transformers` engine, in tokens a second.

Each plain request is as long as its constrained twin, so both sides take the same model steps.
"""

import argparse
import asyncio
import time
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from benchmarks.report import machine, spread
from queue_service.engines import create_engine
from queue_service.engines.protocol import Attempt, Engine
from queue_service.protocol.bodies import CHAT
from queue_service.settings import ModelSettings
from queue_service.tools.local.configuration import DEFAULT_MODEL


class Review(BaseModel):
    sentiment: Literal["good", "bad"]
    topics: Annotated[list[str], Field(min_length=3)]
    summary: str


async def generate(engine: Engine, options: Sequence[dict[str, Any]]) -> tuple[list[int], float]:
    """Return each answer's length, and the tokens a second."""

    async def length(number: int, more: dict[str, Any]) -> int:
        messages = [{"role": "user", "content": f"Review {number}: the kettle boils fast."}]
        body = {"messages": messages, "temperature": 0} | more
        *_, last = [event async for event in engine.run(Attempt(str(number), "a", CHAT, body))]
        return last.response["usage"]["completion_tokens"]

    began = time.perf_counter()
    lengths = await asyncio.gather(*(length(*each) for each in enumerate(options)))
    return lengths, sum(lengths) / (time.perf_counter() - began)


async def compare(weights: str, requests: int, repeats: int) -> None:
    settings = {"name": "chat", "weights": weights, "engine": "transformers"}
    engine = create_engine(ModelSettings.model_validate(settings))
    await engine.start()
    typed = {"structured_outputs": {"json": Review.model_json_schema()}, "max_tokens": 48}
    await generate(engine, [typed])
    rates = []
    for _ in range(repeats):
        lengths, constrained = await generate(engine, [typed] * requests)
        _, plain = await generate(engine, [{"max_tokens": n, "ignore_eos": True} for n in lengths])
        rates.append((plain, constrained, constrained / plain))
    await engine.stop()
    plain, constrained, ratios = zip(*rates, strict=True)
    print(f"plain: {spread(plain, '.1f')}, with a schema: {spread(constrained, '.1f')}")
    print(f"the share that is kept: {spread(ratios, '.2f')}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", default=DEFAULT_MODEL["weights"])
    parser.add_argument("--requests", type=int, default=16)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    print(machine())
    asyncio.run(compare(options.weights, options.requests, options.repeats))


if __name__ == "__main__":
    main()
