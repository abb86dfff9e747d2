"""Draws the generation benchmark for the docs."""

from collections.abc import Mapping
from pathlib import Path

from .harness import Times, median, names_in


def draw(results: Mapping[str, Times], title: str, path: Path) -> None:
    """`results` holds seconds by workload, then by contender. Whiskers span the rounds."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    names = names_in(results)
    figure = Figure(figsize=(2.5 + 2 * len(results), 1 + 0.32 * len(names)), layout="constrained")
    (panels,) = figure.subplots(1, len(results), sharey=True, squeeze=False)
    colours = ["#c2410c" if name.startswith("stoker") else "#94a3b8" for name in names]
    for panel, (workload, times) in zip(panels, results.items(), strict=True):
        panel.barh(names, [median(times.get(name, [0])) for name in names], color=colours)
        for name, own in times.items():
            row = names.index(name)
            panel.hlines(row, min(own), max(own), color="#0f172a", linewidth=1)
            panel.text(max(own), row, f" {median(own):.2f}", va="center", fontsize=9)
        panel.set(title=workload, xticks=[], xlim=(0, 1.3 * max(map(max, times.values()))))
        panel.spines[["top", "right", "bottom"]].set_visible(False)
        panel.tick_params(length=0)
    panels[0].invert_yaxis()
    figure.suptitle(title, fontsize=11)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)
