"""The measures in which it matters when each request starts or ends."""

import asyncio
import statistics
import time
from argparse import Namespace
from functools import partial

from benchmarks.scheduling import engines, rivals, service, throughput, workloads
from benchmarks.scheduling.engines import GPU, REPLICAS, Engines
from benchmarks.scheduling.rivals import Rival
from benchmarks.scheduling.runs import Answer, Send, measure
from benchmarks.scheduling.workloads import LONG_TOKENS, SHORT_TOKENS, Item

_LOAD = 0.8
_URGENT, _URGENT_GAP_SECONDS = 20, 0.5
_FILL_SECONDS = 20
_DAY = 86_400
_LIFETIMES = {25: 1500, 15: 700, 10: 300}
"""How many requests have each lifetime in seconds, in the order in which they are submitted."""
_BACKLOG_LEAD_SECONDS = 4


def arrivals(options: Namespace) -> None:
    work = workloads.trace(options.trace, options.lines or throughput.TRACE_LINES // 2)
    speedup = options.speedup or throughput.TRACE_SPEEDUP
    if not (capacity := options.capacity):
        faster = speedup * throughput.TUNING_SPEEDUP
        _, run = rivals.tune("router", work.queued().items, faster, throughput.TRACE_LIMITS)
        capacity = run.steady_rate
    rate = _LOAD * capacity
    print(
        f"{len(work.items):,} requests at {rate:.2f} a second, which is {_LOAD:.0%} of the router's"
        f" --capacity {capacity:.2f}. Speed-up {speedup:g}."
    )
    scale = len(work.items) / rate / speedup / (work.items[-1].at or 1)
    items = [item._replace(at=item.at * scale) for item in work.items]
    for rival in (Rival("bare"), *(Rival("router", None, each) for each in rivals.IMBALANCES)):
        if rival.name in options.sides:
            with engines.start(speedup, traced=True) as fleet, rival.start(fleet.urls) as send:
                print(f"{rival}: {_replay(fleet, send, items)}")
    if "service" in options.sides:
        with (
            engines.start(speedup, traced=True) as fleet,
            service.start(fleet, throughput.long_warm_up()) as ours,
        ):
            print(f"service: {_replay(fleet, ours.singles, items)}")


def _replay(fleet: Engines, send: Send, items: list[Item]) -> str:
    run = measure(fleet, send, items)
    waits = _waits(fleet, items, run.began)
    cuts = statistics.quantiles(waits, n=100, method="inclusive")
    return (
        f"reused {1 - run.computed / workloads.count_tokens(items):.1%}, first token after "
        f"{cuts[49]:.2f} s (p50), {cuts[98]:.2f} s (p99), {max(waits):.2f} s (most), "
        f"{run.cpu}"
    )


def _waits(fleet: Engines, items: list[Item], began: float) -> list[float]:
    """From when each was due to be sent until an engine generated its first token."""
    times = zip(items, fleet.first_token_times(items), strict=True)
    return [(first - began - item.at) * fleet.speedup for item, first in times]


def urgent_slots(options: Namespace) -> None:
    backlog = workloads.unshared("backlog", REPLICAS * GPU.slots + 200, SHORT_TOKENS, 1000)
    _urgent(options, backlog.items, SHORT_TOKENS, throughput.short_warm_up())


def urgent_cache(options: Namespace) -> None:
    backlog = workloads.unshared("backlog", 160, LONG_TOKENS, 1100)
    _urgent(options, backlog.items, 2000, throughput.long_warm_up())


def _urgent(options: Namespace, backlog: list[Item], tokens: int, warm_up: list[Item]) -> None:
    if "service" not in options.sides:
        return
    speedup = options.speedup or 1
    plain = workloads.unshared("urgent", _URGENT, tokens, 32).items
    urgent = [item._replace(at=n * _URGENT_GAP_SECONDS / speedup) for n, item in enumerate(plain)]
    began, full = 0.0, 0

    async def send(_: list[Item]) -> list[Answer]:
        nonlocal began, full
        slow = asyncio.create_task(ours.map(backlog))
        give_up_at = time.monotonic() + _FILL_SECONDS / speedup
        while (full := await asyncio.to_thread(_count_full, fleet)) < REPLICAS:
            if time.monotonic() > give_up_at:
                break
            await asyncio.sleep(0.1)
        began = time.time()
        fast = await ours.singles(urgent, priority=10)
        return await slow + fast

    with engines.start(speedup, traced=True) as fleet, service.start(fleet, warm_up) as ours:
        run = measure(fleet, send, backlog + urgent)
        waits = _waits(fleet, urgent, began)
    print(
        f"{len(urgent)} urgent requests of {tokens:,} tokens behind {len(backlog):,} long answers, "
        f"with {full} of {REPLICAS} engines full at the first. Speed-up {speedup:g}.\n"
        f"service: first token after {statistics.median(waits):.3f} s (p50), {max(waits):.3f} s "
        f"(most), {run.repeated / run.generated:.2%} of output made twice ({run.repeated:,} "
        f"tokens), {run.computed / workloads.count_tokens(backlog + urgent) - 1:.2%} of prompts "
        f"computed twice, {run.cpu}\n  in order: {' '.join(f'{w:.2f}' for w in waits)}"
    )


def _count_full(fleet: Engines) -> int:
    """Count the engines without a free slot, or without room for another long prompt."""
    most = 1 - LONG_TOKENS / (GPU.kv_tokens or 0)
    return sum(load["running"] == GPU.slots or load["cache_usage"] > most for load in fleet.loads())


def deadlines(options: Namespace) -> None:
    speedup = options.speedup or 1
    backlog = workloads.unshared("backlog", options.lines or 4000, SHORT_TOKENS).items
    groups = {
        seconds: workloads.unshared(f"due in {seconds}", count, SHORT_TOKENS, 128).items
        for seconds, count in _LIFETIMES.items()
    }
    print(f"Behind {len(backlog):,} requests that are due in a day. Speed-up {speedup:g}.")
    if "bare" in options.sides:
        due = [(seconds, item) for seconds in sorted(groups) for item in groups[seconds]]
        run = Rival("bare", REPLICAS * GPU.slots).run([item for _, item in due], speedup)
        used = [end / seconds for (seconds, _), end in zip(due, run.ends, strict=True)]
        print(
            f"bare, earliest first and with no backlog: {sum(u <= 1 for u in used) / len(used):.1%}"
            f" met, using up to {max(used):.0%} of a lifetime, {run.cpu}"
        )
    if "service" in options.sides:
        with (
            engines.start(speedup) as fleet,
            service.start(fleet, throughput.short_warm_up()) as ours,
        ):
            items = [item for group in groups.values() for item in group]
            send = partial(_behind_backlog, ours, groups, backlog, speedup)
            run = measure(fleet, send, items + backlog, may_expire=True)
        met = [answer.text is not None for answer in run.answers[: len(items)]]
        print(f"service: {statistics.mean(met):.1%} met, {run.cpu}")
        for seconds, group in groups.items():
            print(f"  due in {seconds} s: {sum(met[: len(group)]):,} of {len(group):,}")
            del met[: len(group)]


async def _behind_backlog(
    ours: service.Service,
    groups: dict[int, list[Item]],
    backlog: list[Item],
    speedup: float,
    _: list[Item],
) -> list[Answer]:
    slow, jobs = asyncio.create_task(ours.map(backlog, expires_in=_DAY)), []
    await asyncio.sleep(_BACKLOG_LEAD_SECONDS / speedup)
    for seconds, group in groups.items():
        jobs.append(asyncio.create_task(ours.map(group, expires_in=seconds / speedup)))
        await asyncio.sleep(0.3 / speedup)
    return [answer for answers in await asyncio.gather(*jobs, slow) for answer in answers]
