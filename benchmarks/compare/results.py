"""The figures of a run, and its report in Markdown."""

import statistics
from collections.abc import Iterator
from typing import Any

from benchmarks.compare.measures import LONGEST_DELAYS, MEASURES, Goal, Measure
from benchmarks.report import spread

Repeats = list[dict[str, Any]]
Sides = dict[str, Repeats]


def values(measure: Measure, repeats: Repeats, percentile: int = 50) -> list[float]:
    """One for each repeat: a rate, or a percentile of the delays in milliseconds."""
    if measure.figure == "delays":
        return [_percentile(repeat["delays"], percentile) for repeat in repeats]
    return [repeat[measure.figure] / repeat["seconds"] for repeat in repeats]


def report(results: dict[str, Any]) -> Iterator[str]:
    yield f"{results['machine']}\n"
    if aged := results.get("ageing"):
        size = f"{aged['requests']:,} ended and as many paused, in {aged['bytes'] / 1e9:.1f} GB"
        yield f"The aged ledger began with {size}.\n"
    for name, measure in MEASURES.items():
        if sides := results.get(name):
            yield f"## {measure.title}\n"
            yield from _table(measure, sides)
            yield "\n| Goal | Ratio within each repeat | |\n| --- | --- | --- |"
            yield from (_verdict(measure, sides, goal) for goal in measure.goals)
            yield from _other_verdicts(measure, sides)
            yield ""
    if costs := results.get("costs"):
        yield "## Costs\n"
        yield from _costs({load: figures for load, [figures] in costs.items()})


def _table(measure: Measure, sides: Sides) -> Iterator[str]:
    is_delay = measure.figure == "delays"
    heads = (
        "p50 | p99 of all repeats"
        if is_delay
        else "Median (range) | The machine's CPU µs a request"
    )
    yield f"| Side | {heads} | Settings |\n| --- | --- | --- | --- |"
    for repeats in sides.values():
        if is_delay:
            p99 = _overall(repeats, 99)
            cells = f"{spread(values(measure, repeats), '.1f')} | {p99:.1f}"
        else:
            rates = values(measure, repeats)
            cpu = [r["cpu_seconds"] / r["requests"] * 1e6 for r in repeats if "cpu_seconds" in r]
            cells = spread(rates, ",.0f" if min(rates) > 1000 else ".1f")
            cells += f" | {statistics.median(cpu):,.0f}" if cpu else " |"
        yield f"| {repeats[0]['title']} | {cells} | {repeats[0]['settings']} |"


def _verdict(measure: Measure, sides: Sides, goal: Goal) -> str:
    name = f"{goal.ours} is {goal.ratio:g} times as fast as {goal.theirs}, or more"
    if not (goal.ours in sides and goal.theirs in sides):
        return f"| {name} | | not run |"
    pairs = zip(
        values(measure, sides[goal.ours]), values(measure, sides[goal.theirs]), strict=False
    )
    ratios = [b / a if measure.figure == "delays" else a / b for a, b in pairs]
    verdict = "met" if statistics.median(ratios) >= goal.ratio else "MISSED"
    return f"| {name} | {spread(ratios, '.3f')} | {verdict} |"


def _other_verdicts(measure: Measure, sides: Sides) -> Iterator[str]:
    if measure.figure == "delays":
        for percentile, longest in LONGEST_DELAYS.items():
            delay = _overall(sides["service"], percentile)
            verdict = "met" if delay <= longest else "MISSED"
            yield f"| Our p{percentile} is {longest} ms or less | {delay:.1f} ms | {verdict} |"
    if "digest" in sides.get("service", [{}])[0]:
        same = [len({f["digest"] for f in run}) == 1 for run in zip(*sides.values(), strict=True)]
        verdict = "met" if all(same) else "MISSED"
        yield f"| Every side gives the same texts | In {sum(same)} of {len(same)} | {verdict} |"


def _costs(loads: dict[str, dict[str, Any]]) -> Iterator[str]:
    def row(name: str, cells: list[str]) -> str:
        return f"| {name} | {' | '.join(cells)} |"

    def each(totals: list[float], form: str) -> list[str]:
        return [f"{t / f['requests']:{form}}" for t, f in zip(totals, loads.values(), strict=True)]

    yield row("For each request, or each idle second", list(loads))
    yield row("---", ["---"] * len(loads))
    for name in ("seconds", "statements", "wal_bytes"):
        yield row(name, each([figures[name] for figures in loads.values()], ",.5f"))
    parts = sorted({part for figures in loads.values() for part in figures["mebibytes"]})
    for part in parts:
        times = [figures["cpu_seconds"].get(part, 0) * 1e6 for figures in loads.values()]
        yield row(f"{part}: CPU µs", each(times, ",.0f"))
    for part in parts:
        yield row(f"{part}: MiB in all", [str(f["mebibytes"][part]) for f in loads.values()])
    tokens, cpu = loads["accelerator"]["tokens"], loads["accelerator"]["cpu_seconds"]
    replica, whole = cpu["replica"] * 1e6 / tokens, sum(cpu.values()) * 1e6 / tokens
    yield f"\nCPU µs a token on the accelerator: {replica:.1f} in the replica, {whole:.1f} in all."


def _overall(repeats: Repeats, percentile: int) -> float:
    return _percentile([delay for repeat in repeats for delay in repeat["delays"]], percentile)


def _percentile(seconds: list[float], percentile: int) -> float:
    return 1000 * statistics.quantiles(seconds, n=100, method="inclusive")[percentile - 1]
