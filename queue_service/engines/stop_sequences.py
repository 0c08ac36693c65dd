"""Apply a model's `stop` setting on any engine."""

from collections.abc import AsyncGenerator, Sequence
from dataclasses import replace

from queue_service.engines import parameters
from queue_service.engines.protocol import Answer, Attempt, Delta, Engine, Load, Restart
from queue_service.protocol.bodies import POOLING


class StopSequenceEngine:
    """Wraps an engine, and adds the model's stop strings and stop tokens to each attempt."""

    def __init__(self, engine: Engine, stops: Sequence[str | int]) -> None:
        self._engine = engine
        self._texts = [stop for stop in stops if isinstance(stop, str)]
        self._tokens = [stop for stop in stops if isinstance(stop, int)]

    @property
    def slots(self) -> int | None:
        return self._engine.slots

    @property
    def revision(self) -> str | None:
        return self._engine.revision

    async def start(self) -> None:
        await self._engine.start()

    def run(self, attempt: Attempt) -> AsyncGenerator[Restart | Delta | Answer]:
        if attempt.url in POOLING:
            return self._engine.run(attempt)
        body = attempt.body
        texts = dict.fromkeys(parameters.stop_strings(body) + self._texts)
        tokens = dict.fromkeys((body.get("stop_token_ids") or []) + self._tokens)
        stops = {"stop": list(texts), "stop_token_ids": list(tokens)}
        body = body | {name: value for name, value in stops.items() if value}
        return self._engine.run(replace(attempt, body=body))

    async def load(self) -> Load:
        return await self._engine.load()

    async def stop(self) -> None:
        await self._engine.stop()
