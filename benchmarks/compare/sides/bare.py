"""The ceiling: a client that does nothing but keep the engine full, and stores nothing."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version

import aiohttp
import orjson
import uvloop

from benchmarks.compare import workload
from benchmarks.compare.sides import Job, Response, Setup, Side

TITLE = "Bare asyncio client"
_IN_FLIGHT = 2 * workload.ACCELERATOR.slots
"""More than the slots, so that the next request already waits in the engine when one ends."""
_ANSWER_SECONDS = 300


def describe(job: Job) -> str:
    return (
        f"aiohttp {version('aiohttp')} on uvloop {version('uvloop')}, with {_IN_FLIGHT} requests "
        "in flight, sent in order and not streamed. Results stay in memory."
    )


@contextmanager
def start(setup: Setup) -> Iterator[Side]:
    if setup.engine is None:
        raise SystemExit("The bare client has only the job `tokens`.")
    yield _Bare(f"{setup.engine}/chat/completions")


class _Bare:
    def __init__(self, url: str) -> None:
        self._url = url
        self._responses: list[Response] = []

    def load(self, prompts: list[str]) -> None:
        self._responses = uvloop.run(self._post_all(prompts))

    def responses(self) -> list[Response]:
        return self._responses

    def ask(self, prompt: str) -> Response:
        return uvloop.run(self._post_all([prompt]))[0]

    async def _post_all(self, prompts: list[str]) -> list[Response]:
        unsent, responses = enumerate(prompts), dict[int, Response]()

        async def post_in_turn(session: aiohttp.ClientSession) -> None:
            for place, prompt in unsent:
                async with session.post(self._url, json=workload.body(prompt)) as reply:
                    responses[place] = orjson.loads(await reply.read())

        async with _session() as session, asyncio.TaskGroup() as senders:
            for _ in range(_IN_FLIGHT):
                senders.create_task(post_in_turn(session))
        return [responses[place] for place in range(len(prompts))]


def _session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=_IN_FLIGHT),
        timeout=aiohttp.ClientTimeout(total=_ANSWER_SECONDS),
        raise_for_status=True,
    )
