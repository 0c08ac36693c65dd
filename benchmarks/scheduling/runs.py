"""Time one side on one workload, and check its answers."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import psutil
import uvloop

from benchmarks.scheduling.engines import GPU, REPLICAS, Engines
from benchmarks.scheduling.workloads import Item
from queue_service.engines.simulated import expected_text
from queue_service.engines.simulated.vocabulary import WORD_LENGTH


class Answer(NamedTuple):
    text: str | None
    """None if the request expired."""
    at: float
    """The Unix time at which it ended: for the service, when its result was stored."""


Send = Callable[[list[Item]], Coroutine[Any, Any, list[Answer]]]
"""Runs the items, and returns their answers in order."""


@dataclass(frozen=True)
class Run:
    """Durations are in a GPU's seconds, which are the clock's times the speed-up."""

    began: float
    seconds: float
    """From before the first submit until the caller has every answer."""
    ends: list[float]
    answers: list[Answer]
    computed: int
    generated: int
    steps: int
    cpu: str
    """The busy share of the machine's cores, and the share that this benchmark's processes used."""

    @property
    def idle(self) -> float:
        """The share of the engines' time in which they had nothing to run."""
        busy = self.steps * GPU.token_seconds + self.generated * GPU.batch_token_seconds
        busy += self.computed * (GPU.prefill_token_seconds or 0)
        return max(0, 1 - busy / REPLICAS / self.seconds)

    @property
    def repeated(self) -> int:
        """The number of generated tokens that are in no answer."""
        return self.generated - sum(len(each.text or "") for each in self.answers) // WORD_LENGTH

    @property
    def steady_rate(self) -> float:
        """Requests per second, without the first and last tenth."""
        ends, tenth = sorted(self.ends), len(self.ends) // 10
        return (len(ends) - 1 - 2 * tenth) / (ends[-1 - tenth] - ends[tenth])


def measure(engines: Engines, send: Send, items: list[Item], *, may_expire: bool = False) -> Run:
    before, used, began = engines.totals(), _cpu_seconds(), time.time()
    psutil.cpu_percent()
    answers = uvloop.run(send(items))
    took, load = time.time() - began, psutil.cpu_percent()
    cpu = f"CPU {load:.0f}% (own {(_cpu_seconds() - used) / took / psutil.cpu_count():.0%})"
    work = engines.totals() - before
    for item, answer in zip(items, answers, strict=True):
        if answer.text != expected_text(item.body, GPU) and not (may_expire and not answer.text):
            raise SystemExit(f"The answer to {item.prompt[-16:]} is wrong: {answer.text!r:.80}")
    ends = [(answer.at - began) * engines.speedup for answer in answers]
    totals = work["prompt_tokens_computed"], work["output_tokens"], work["steps"]
    return Run(began, took * engines.speedup, ends, answers, *totals, cpu)


def _cpu_seconds() -> float:
    seconds = 0.0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            seconds += sum(process.cpu_times()[:4])
    return seconds


async def as_they_arrive(items: list[Item]) -> AsyncIterator[Item]:
    began = time.monotonic()
    for item in items:
        if (wait := began + item.at - time.monotonic()) > 0:
            await asyncio.sleep(wait)
        yield item
