"""Start one side afresh, warm it up, time one job, and check every answer.

python -m benchmarks.compare.trial SIDE JOB --requests N
"""

import argparse
import importlib
import math
import random
import sys
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any, get_args

import psutil

from benchmarks.compare import servers, workload
from benchmarks.compare.options import hand_in, parse_options
from benchmarks.compare.sides import Job, Response, Setup, Side
from queue_service.settings.engines import SimulatedArgs

_WARM_UP = {"rate": 1 / 3, "delay": 1 / 4, "tokens": 1 / 2}
"""As a share of the requests that are timed. That of `tokens` is enough to fill every slot."""
_LONGEST_WARM_UP = 10_000
_GAP_SECONDS = (0.02, 0.06)
"""Between two requests on an idle system. It is random, so as to keep step with no poller."""


def run(name: str, job: Job, requests: int, seed: int, data: Path | None = None) -> dict[str, Any]:
    module = importlib.import_module(f"benchmarks.compare.sides.{name}")
    if not getattr(module, "is_installed", lambda: True)():
        print(f"{module.TITLE} is not installed, and is left out.", file=sys.stderr)
        return {}
    args = workload.ACCELERATOR if job == "tokens" else workload.INSTANT
    with (
        tempfile.TemporaryDirectory() as folder,
        servers.engine(args) if job == "tokens" else nullcontext() as engine,
        module.start(Setup(job, data or Path(folder), engine)) as side,
    ):
        figures = measure(side, job, requests, seed)
    return {"title": module.TITLE, "settings": module.describe(job)} | figures


def measure(side: Side, job: Job, requests: int, seed: int) -> dict[str, Any]:
    prompts = workload.prompts(requests, seed)
    spares = workload.prompts(min(math.ceil(_WARM_UP[job] * requests), _LONGEST_WARM_UP), ~seed)
    if job == "delay":
        _time_each(side, spares)
        return {"delays": _time_each(side, prompts)}
    args = workload.ACCELERATOR if job == "tokens" else workload.INSTANT
    side.load(_shortest(spares, args) if job == "tokens" else spares)
    busy, started = _busy_seconds(), time.perf_counter()
    side.load(prompts)
    seconds, busy = time.perf_counter() - started, _busy_seconds() - busy
    responses = side.responses()
    _check(prompts, responses, args)
    tokens = sum(response["usage"]["completion_tokens"] for response in responses)
    return {"requests": requests, "tokens": tokens, "seconds": seconds, "cpu_seconds": busy}


def _time_each(side: Side, prompts: list[str]) -> list[float]:
    draw, delays, responses = random.Random(0), [], []
    for prompt in prompts:
        time.sleep(draw.uniform(*_GAP_SECONDS))
        started = time.perf_counter()
        responses.append(side.ask(prompt))
        delays.append(time.perf_counter() - started)
    _check(prompts, responses, workload.INSTANT)
    return delays


def _shortest(prompts: list[str], args: SimulatedArgs) -> list[str]:
    """The half with the shorter answers, so that a warm-up has no long tail."""
    by_length = sorted(prompts, key=lambda prompt: len(_expected(prompt, args)))
    return by_length[: len(prompts) // 2 + 1]


def _check(prompts: list[str], responses: list[Response], args: SimulatedArgs) -> None:
    if [workload.text_of(r) for r in responses] != [_expected(p, args) for p in prompts]:
        raise SystemExit("The side's answers are wrong, out of order or missing.")


def _expected(prompt: str, args: SimulatedArgs) -> str:
    return workload.text_of(workload.answer(workload.body(prompt), args))


def _busy_seconds() -> float:
    """Of the whole machine, which should be doing nothing else."""
    times = psutil.cpu_times()
    return float(sum(times) - times.idle - times.iowait - times.steal)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("side", help="a module of benchmarks/compare/sides")
    parser.add_argument("job", choices=get_args(Job))
    options = parse_options(parser)
    figures = run(options.side, options.job, options.requests, options.seed, options.data)
    hand_in(figures, options.out)


if __name__ == "__main__":
    main()
