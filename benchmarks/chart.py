"""Draws the generation benchmark for the docs."""

import statistics
from collections.abc import Mapping
from pathlib import Path


def draw(results: Mapping[str, Mapping[str, list[float]]], title: str, path: Path) -> None:
    """`results` holds seconds by workload, then by contender. Whiskers span the rounds."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    names = list(next(iter(results.values())))
    figure = Figure(figsize=(2.5 + 2 * len(results), 1 + 0.32 * len(names)), layout="constrained")
    (panels,) = figure.subplots(1, len(results), sharey=True, squeeze=False)
    colours = ["#c2410c" if name.startswith("stoker") else "#94a3b8" for name in names]
    for panel, (workload, times) in zip(panels, results.items(), strict=True):
        panel.barh(names, [statistics.median(times[name]) for name in names], color=colours)
        for row, name in enumerate(names):
            panel.hlines(row, min(times[name]), max(times[name]), color="#0f172a", linewidth=1)
            label = f" {statistics.median(times[name]):.1f}"
            panel.text(max(times[name]), row, label, va="center", fontsize=9)
        panel.set(title=workload, xticks=[], xlim=(0, 1.3 * max(map(max, times.values()))))
        panel.spines[["top", "right", "bottom"]].set_visible(False)
        panel.tick_params(length=0)
    panels[0].invert_yaxis()
    figure.suptitle(title, fontsize=11)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)
