"""The measures in which all the work is queued at the start."""

from argparse import Namespace
from collections.abc import Callable

from benchmarks.scheduling import engines, rivals, service, workloads
from benchmarks.scheduling.engines import GPU, REPLICAS
from benchmarks.scheduling.runs import Run, measure
from benchmarks.scheduling.workloads import LONG_TOKENS, SHORT_TOKENS, Item, Workload

TRACE_LINES, TRACE_SPEEDUP = 3000, 2
TRACE_LIMITS = [96, 192, 512]
TUNING_SPEEDUP = 4
"""Rivals are tuned on the first third of the work, this many times faster."""
_QUESTIONS = 6


def trace(options: Namespace) -> None:
    work = workloads.trace(options.trace, options.lines or TRACE_LINES).queued()
    speedup, ways = options.speedup or TRACE_SPEEDUP, options.ways or ["map"]
    # A second way would find the first one's prompts in the caches.
    _compare(options.sides, ways[:1], lambda _: work, speedup, TRACE_LIMITS, long_warm_up())


def documents(options: Namespace) -> None:
    count = max(1, (options.lines or 2400) // _QUESTIONS)
    size = count * LONG_TOKENS / (REPLICAS * (GPU.kv_tokens or 0))
    print(f"{count} documents, {size:.1f} times the caches, and {_QUESTIONS} questions about each")
    _compare(
        options.sides,
        options.ways or list(service.WAYS),
        lambda name: workloads.documents(name, count, _QUESTIONS),
        options.speedup or 2,
        [32, 96, 320],
        long_warm_up(),
    )


def unshared_short(options: Namespace) -> None:
    _compare(
        [side for side in options.sides if side != "router"],
        options.ways or ["map"],
        lambda name: workloads.unshared(name, options.lines or 5000, SHORT_TOKENS),
        options.speedup or 1,
        [1024, 1280, 2048],
        short_warm_up(),
    )


def unshared_long(options: Namespace) -> None:
    _compare(
        [side for side in options.sides if side != "router"],
        options.ways or ["map"],
        lambda name: workloads.unshared(name, options.lines or 1000, LONG_TOKENS),
        options.speedup or 2,
        [128, 160, 320],
        long_warm_up(),
    )


def short_warm_up() -> list[Item]:
    return workloads.unshared("warm-up", 2000, SHORT_TOKENS, 128).items


def long_warm_up() -> list[Item]:
    return workloads.unshared("warm-up", 160, LONG_TOKENS, 200).items


def _compare(
    sides: list[str],
    ways: list[str],
    build: Callable[[str], Workload],
    speedup: float,
    limits: list[int],
    warm_up: list[Item],
) -> None:
    work, best = build(ways[0]), None
    tokens = workloads.count_tokens(work.items)
    print(
        f"{len(work.items):,} requests of {tokens:,} prompt tokens, of which at least "
        f"{work.least / tokens:.1%} must be computed. Speed-up {speedup:g}."
    )
    for name in (side for side in rivals.NAMES if side in sides):
        sample = work.items[: max(len(work.items) // 3, limits[-1] + limits[-1] // 2)]
        rival, _ = rivals.tune(name, sample, speedup * TUNING_SPEEDUP, limits)
        run = rival.run(work.items, speedup)
        best = min(run.seconds, best or run.seconds)
        print(f"{rival}: {_describe(run, work)}")
    if "service" not in sides:
        return
    with (
        engines.start(speedup) as fleet,
        service.start(fleet, warm_up, source="topic" in ways) as ours,
    ):
        for way in ways:
            work = build(way)
            run = measure(fleet, getattr(ours, way), work.items)
            print(f"service, {way}: {_describe(run, work)}")
            print(f"  its last result was stored after {max(run.ends):.1f} s")
            if best:
                ratios = f"{best / run.seconds:.3f}", f"{best / max(run.ends):.3f}"
                print("  {} times as fast as the best rival; {} to that result".format(*ratios))


def _describe(run: Run, work: Workload) -> str:
    return (
        f"{run.seconds:.1f} s, computed {run.computed / work.least:.3f} times the least, "
        f"engines idle {run.idle:.1%}, {run.generated / run.steps:.1f} answers a step, "
        f"{run.repeated / run.generated:.2%} of output made twice, {run.cpu}"
    )
