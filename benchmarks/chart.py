"""Draws a decoder's races for the README."""

from pathlib import Path

from .harness import Race, figure

_TITLES = {
    "mixed": "24 rows of mixed lengths",
    "shared": "48 rows, one instruction",
    "single": "One row",
    "rag": "Two long prompts",
}


def draw(races: list[Race], title: str, path: Path) -> None:
    """A panel for each workload, with two bars for each precision: ours and the fastest peer's."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    works = list(dict.fromkeys(race.work for race in races))
    precisions = list(dict.fromkeys(race.precision for race in races))
    canvas = Figure(
        figsize=(1 + 2.1 * len(works), 1.1 + 0.5 * len(precisions)), layout="constrained"
    )
    (panels,) = canvas.subplots(1, len(works), sharey=True, squeeze=False)
    engines = " or ".join(sorted({race.peer.partition(",")[0] for race in races}))
    for panel, work in zip(panels, works, strict=True):
        own = [race for race in races if race.work == work]
        places = [precisions.index(race.precision) for race in own]
        for shift, label, colour, seconds in (
            (-0.2, "stoker", "#c2410c", [race.seconds for race in own]),
            (0.2, engines, "#94a3b8", [race.peer_seconds for race in own]),
        ):
            bars = panel.barh(
                [at + shift for at in places], seconds, 0.4, color=colour, label=label
            )
            panel.bar_label(bars, [*map(figure, seconds)], padding=3, fontsize=9)
        longest = max(max(race.seconds, race.peer_seconds) for race in own)
        panel.set(xticks=[], xlim=(0, 1.3 * longest))
        panel.set_yticks(range(len(precisions)), precisions)
        panel.set_title(_TITLES[work], fontsize=10, loc="left")
        panel.spines[["top", "right", "bottom"]].set_visible(False)
        panel.tick_params(length=0)
    panels[0].invert_yaxis()
    legend = panels[0].get_legend_handles_labels()
    canvas.legend(*legend, loc="outside lower center", ncols=2, frameon=False)
    canvas.suptitle(title, fontsize=11)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "stoker"}):
        canvas.savefig(path, metadata={"Date": None})
