"""Tokens a second at the limit that a replica finds by itself, beside a sweep of fixed limits.

Each trial is a real replica with a backlog in real Postgres, on a simulated server of its own,
through the `openai` engine, so the replica is not told the server's size. All trials of an engine
get the same prompts. The clock starts when the replica's engine has started, so the ramp counts.
The fixed limits run on a server that refuses nothing, which is the best that they can have.
"""

import argparse
import asyncio
import json
import statistics
import sys
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any
from unittest.mock import patch

import aiohttp
import structlog

from benchmarks.ledger_load import running_postgres
from benchmarks.report import machine
from queue_service.acceptance.rules import Arrival, accept
from queue_service.consumers.replica.concurrency import ConcurrencyLimit
from queue_service.consumers.replica.engine_slots import EngineSlots
from queue_service.consumers.replica.replica import Replica
from queue_service.engines.openai import OpenAIEngine
from queue_service.engines.protocol import Attempt, BusyError, Delta
from queue_service.engines.simulated.vocabulary import WORD_LENGTH
from queue_service.ledger.db.database import Database, open_database
from queue_service.ledger.db.schema import migrate
from queue_service.ledger.queue import admission
from queue_service.protocol import ids
from queue_service.settings import parse_settings

TIMING = {
    "token_seconds": 0.02,
    "batch_token_seconds": 0.00005,
    "delta_seconds": 0.2,
    "min_output_tokens": 16,
    "max_output_tokens": 256,
}
FIXED: ContextVar[int | None] = ContextVar("fixed", default=None)


@dataclass(frozen=True)
class Case:
    args: dict[str, int]
    prompt_tokens: int
    sweep: tuple[int, ...]
    at_once: int
    """Trials that run side by side, as far as two cores allow."""


CASES = {
    "8": Case({"slots": 8}, 32, (4, 8, 9, 12, 16, 64), 9),
    "256": Case({"slots": 256}, 32, (128, 256, 288, 384, 1024), 2),
    "cache": Case({"slots": 256, "kv_tokens": 16_384}, 256, (32, 44, 48, 52, 64, 288), 7),
}


@dataclass
class Trial:
    label: str
    fixed: int | None = None
    server: dict[str, Any] = field(default_factory=dict)
    tokens: int = 0
    refusals: int = 0
    preemptions: int = 0
    waiting: list[int] = field(default_factory=list)
    rate: float = 0
    later_rate: float = 0
    started: asyncio.Event = field(default_factory=asyncio.Event)


class FixedLimit(ConcurrencyLimit):
    def on_load(self, *_: object) -> None:
        pass


def choose_limit(cap: int, slots: int | None) -> ConcurrencyLimit:
    if (value := FIXED.get()) is None:
        return ConcurrencyLimit(cap, slots)
    limit = FixedLimit(value, None)
    limit.value = value
    return limit


class CountedEngine(OpenAIEngine):
    def __init__(self, model: Any, trial: Trial) -> None:
        super().__init__(model, model.engine)
        self._trial = trial

    async def start(self) -> None:
        await super().start()
        self._trial.started.set()

    async def run(self, attempt: Attempt) -> AsyncGenerator[Any]:
        try:
            async with aclosing(super().run(attempt)) as events:
                async for event in events:
                    if isinstance(event, Delta):
                        self._trial.tokens += len(event.text) // WORD_LENGTH
                    yield event
        except BusyError:
            self._trial.refusals += 1
            raise


@asynccontextmanager
async def simulated_server(args: dict[str, Any]) -> AsyncIterator[str]:
    command = "-m", "queue_service.engines.simulated.server", f"--args={json.dumps(args)}"
    server = await asyncio.create_subprocess_exec(sys.executable, *command, stdout=-1)
    try:
        assert server.stdout
        yield (await asyncio.wait_for(server.stdout.readline(), 60)).decode().strip()
    finally:
        server.terminate()
        await server.wait()


async def run_trial(
    database: Database, case: Case, trial: Trial, seconds: float, others: asyncio.Barrier
) -> None:
    async with simulated_server(TIMING | case.args | {"server": trial.server}) as url:
        name = ids.fresh()
        model = {"name": name, "engine": {"type": "openai", "base_url": url}}
        settings = parse_settings({"models": [model]})
        # More than can end, at 50 tokens a second for each that runs and 80 tokens an answer.
        count = max(case.sweep) + int(case.sweep[2] * seconds * 0.7)
        prompts = [f"{i} ".ljust(4 * case.prompt_tokens, "x") for i in range(count)]
        now = datetime.now(UTC)
        backlog = [
            accept({"prompt": p}, Arrival("default", now, ids.fresh()), settings) for p in prompts
        ]
        await admission.admit(database, backlog, {})
        await others.wait()
        FIXED.set(trial.fixed)
        replica = Replica(
            settings, database, settings.models[0], name, lambda m: CountedEngine(m, trial)
        )
        serving = asyncio.create_task(replica.run())
        try:
            await asyncio.wait_for(trial.started.wait(), 30)
            await measure(trial, url.removesuffix("/v1"), seconds)
            await others.wait()
        finally:
            serving.cancel()
            with suppress(asyncio.CancelledError):
                await serving


async def measure(trial: Trial, root: str, seconds: float) -> None:
    marks = [(time.perf_counter(), 0)]
    async with aiohttp.ClientSession() as session:
        while marks[-1][0] - marks[0][0] < seconds:
            await asyncio.sleep(0.2)
            async with session.get(f"{root}/load") as response:
                load = await response.json()
            trial.waiting.append(load["waiting"])
            trial.preemptions = load["preemptions"] or 0
            marks.append((time.perf_counter(), trial.tokens))
    end, tokens = marks[-1]
    trial.rate, trial.later_rate = (
        (tokens - before) / (end - since) for since, before in (marks[0], marks[len(marks) // 2])
    )


def trials_of(case: Case) -> list[Trial]:
    trials = [Trial(f"fixed at {limit}", limit) for limit in case.sweep]
    trials.append(Trial("self-tuned, by metrics"))
    if "kv_tokens" not in case.args:
        gate = {"metrics": False, "max_requests": case.args["slots"], "retry_after": 1}
        trials.append(Trial("self-tuned, by 429s", server=gate))
        trials.append(Trial("self-tuned, by neither", server={"metrics": False}))
    return trials


def report(case: Case, trials: list[Trial]) -> None:
    fixed = [trial for trial in trials if trial.fixed]
    best, best_later = max(t.rate for t in fixed), max(t.later_rate for t in fixed)
    print(f"\n{json.dumps(case.args)}, prompts of {case.prompt_tokens} tokens")
    print(f"{'':22}  tokens/s  of best  second half  waiting  refused  preempted")
    for t in trials:
        rates = f"{t.rate:8,.0f}  {t.rate / best:7.1%}  {t.later_rate / best_later:11.1%}"
        counts = f"{statistics.fmean(t.waiting):7.1f}  {t.refusals:7}  {t.preemptions:9}"
        print(f"{t.label:22}  {rates}  {counts}", flush=True)


async def compare(url: str, cases: list[Case], seconds: float) -> None:
    postgres = parse_settings({"postgres": {"url": url, "pool_size": 24}}).postgres
    await migrate(postgres)
    async with open_database(postgres) as database:
        for case in cases:
            trials = trials_of(case)
            for first in range(0, len(trials), case.at_once):
                group = trials[first : first + case.at_once]
                barrier = asyncio.Barrier(len(group))
                async with asyncio.TaskGroup() as tasks:
                    for trial in group:
                        tasks.create_task(run_trial(database, case, trial, seconds, barrier))
            report(case, trials)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=40, help="of each trial")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    options = parser.parse_args()
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger("warning"))
    print(machine())
    with (
        running_postgres() as url,
        patch(f"{EngineSlots.__module__}.ConcurrencyLimit", choose_limit),
    ):
        asyncio.run(compare(url, [CASES[c] for c in options.cases], options.seconds))


if __name__ == "__main__":
    main()
