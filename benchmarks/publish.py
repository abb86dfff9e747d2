"""`python -m benchmarks.publish [RESULTS]` writes the saved run into the manual and its chart.

It replaces what stands between `<!-- NAME -->` and `<!-- end -->` in docs/performance.md. NAME is a
section, `host` or `slower`. A section that was not run keeps what the page has.
"""

import re
import sys
from collections.abc import Iterable, Mapping
from itertools import groupby
from pathlib import Path

from . import chart
from .harness import Race, figure, markdown
from .results import FOLDER, Result
from .workloads import SMOL_MEDIUM

DOCS = Path(__file__).parents[1] / "docs"
RACES = ("decoders", "encoders", "seq2seq", "speech")
DEFAULT = (*RACES, "interfaces", "start")
_BLOCK = re.compile(r"<!-- (?!end)(\w+) -->\n(.*?)<!-- end -->", re.DOTALL)
_TIMES = ["Precision", "stoker, s", "Fastest peer", "Peer, s", "Times as fast"]


def _times(race: Race) -> list[str]:
    seconds = figure(race.seconds), race.peer, figure(race.peer_seconds)
    return [race.precision, *seconds, f"{race.lead:.2f}"]


def _races(races: Iterable[Race]) -> str:
    """A loss belongs to a model and a format, and so is given only where they first meet."""
    rows, given = [], set[tuple[str, str, str]]()
    for (model, work), own in groupby(races, lambda race: (race.model, race.work)):
        for number, race in enumerate(own):
            losses = (
                [race.loss, race.peer_loss]
                if (model, race.precision, race.peer) not in given
                else ["", ""]
            )
            given.add((model, race.precision, race.peer))
            rows.append(["" if number else f"{model}: {work}", *_times(race), *losses])
    return markdown(["Model and rows", *_TIMES, "Our loss", "The peer's"], rows)


def _slower(results: Iterable[Result]) -> str:
    races = [race for result in results for race in result.races]
    if not (behind := sorted((r for r in races if r.lead < 1), key=lambda race: race.lead)):
        return f"stoker was at least as fast as the fastest peer in all {len(races)} races."
    rows = [[f"{race.model}: {race.work}", *_times(race)] for race in behind]
    lead = f"A peer was faster in {len(behind)} of the {len(races)} races."
    return f"{lead}\n\n{markdown(['Model and rows', *_TIMES], rows)}"


def _host(decoders: Result) -> str:
    text = f"These figures are medians of {decoders.rounds} rounds on {decoders.host}."
    if "llama.cpp" not in decoders.printed:
        text += (
            "\nllama.cpp was not in this run. Built for the processor, it can be faster than "
            "OpenVINO GenAI on one row with quantized weights."
        )
    return text


def fill(page: str, results: Mapping[str, Result]) -> str:
    blocks = {
        name: _races(result.races) if name in RACES else "\n\n".join(result.tables)
        for name, result in results.items()
    }
    if "decoders" in results:
        raced = (result for name, result in results.items() if name in RACES)
        blocks |= {"host": _host(results["decoders"]), "slower": _slower(raced)}
    return _BLOCK.sub(
        lambda found: (
            f"<!-- {found[1]} -->\n\n{blocks[found[1]]}\n\n<!-- end -->"
            if found[1] in blocks
            else found[0]
        ),
        page,
    )


def publish(folder: Path, docs: Path = DOCS) -> list[str]:
    """Returns what the saved run lacks."""
    page = (path := docs / "performance.md").read_text()
    saved = {name: Result.read(folder, name) for name, _ in _BLOCK.findall(page)}
    results = {name: result for name, result in saved.items() if result}
    path.write_text(fill(page, results))
    model = SMOL_MEDIUM.partition("/")[2]
    if drawn := [r for result in results.values() for r in result.races if r.model == model]:
        chart.draw(
            drawn, f"Seconds with {model} on a CPU; shorter is better", docs / "generation.svg"
        )
    lacking = [f"{name}: {gap}" for name, result in results.items() for gap in result.gaps]
    return lacking + [f"{name} was not run" for name in DEFAULT if name not in results]


if __name__ == "__main__":
    lacking = publish(Path(sys.argv[1]) if sys.argv[1:] else FOLDER)
    raise SystemExit(f"The page is not of one whole run: {'; '.join(lacking)}" if lacking else 0)
