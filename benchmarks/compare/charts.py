"""Draw a run's figures, one panel for each measure. It runs in the peers' environment.

python -m benchmarks.compare.charts RESULTS.json CHART.png
"""

import json
import statistics
import sys
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.compare.measures import AGED, MEASURES, Measure
from benchmarks.compare.results import Sides, values

_OURS, _OURS_AGED, _THEIRS = "#1f66c1", "#8fb6e8", "#9a9a9a"
_INCHES_A_BAR, _BARS_A_TITLE = 0.24, 2.5


def draw(results: dict[str, Any], path: Path) -> None:
    shown = [(measure, results[name]) for name, measure in MEASURES.items() if results.get(name)]
    heights = [len(sides) + _BARS_A_TITLE for _, sides in shown]
    figure = Figure(figsize=(9, _INCHES_A_BAR * sum(heights) + 0.6), layout="constrained")
    panels = figure.subplots(len(shown), squeeze=False, height_ratios=heights)
    for [panel], (measure, sides) in zip(panels, shown, strict=True):
        _bars(panel, measure, sides)
    figure.supxlabel(f"Medians, and the range of the repeats. {results['machine']}", fontsize=8)
    figure.savefig(path, dpi=110, metadata={"Software": None})


def _bars(panel: Axes, measure: Measure, sides: Sides) -> None:
    is_delay = measure.figure == "delays"
    found = {name: values(measure, repeats) for name, repeats in sides.items()}
    names = sorted(found, key=lambda name: statistics.median(found[name]), reverse=is_delay)
    for place, name in enumerate(names):
        low, middle, high = min(found[name]), statistics.median(found[name]), max(found[name])
        ours = _OURS_AGED if name.endswith(AGED) else _OURS
        colour = _THEIRS if sides[name][0]["is_peer"] else ours
        panel.barh(place, middle, 0.7, color=colour, xerr=[[middle - low], [high - middle]])
        label = f"{middle:,.0f}" if middle >= 1000 else f"{middle:.1f}"
        panel.text(high, place, f"  {label}", va="center", fontsize=8)
    panel.set_yticks(range(len(names)), [sides[name][0]["title"] for name in names], fontsize=8)
    better = "lower" if is_delay else "higher"
    panel.set_title(f"{measure.title} ({better} is better)", loc="left", fontsize=10)
    panel.set_xticks([])
    panel.margins(x=0.12)
    panel.tick_params(length=0)
    panel.spines[["top", "right", "bottom"]].set_visible(False)


if __name__ == "__main__":
    draw(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2]))
