"""One stream of a model of 1.7 billion weights, drafted by one of 135 million."""

from functools import partial
from typing import Any

from .harness import Contender, Run, loaded, ratio, times_table
from .workloads import SMOL, SMOL_LARGE, Generate, Rows, generation_workloads, salted

# *single* is random words, after which a model repeats itself and prompt lookup drafts well.
_PROSE: Rows = [{"prompt": "Here is how a refrigerator works, step by step.", "max_tokens": 48}]
_WARM_UP: Rows = [{"prompt": "Warm up", "max_tokens": 4}]


def _writer(uri: str, **settings: Any) -> Generate:
    """Its amount of work is a checksum of its text, so contenders that differ are an error."""
    import zlib

    import pandas as pd

    import mlflow_stoker as stoker

    model: Any = stoker.load_model(uri, **settings)
    params = {"raw": True, "ignore_eos": True}
    return lambda rows: zlib.crc32("".join(model.predict(pd.DataFrame(rows), params).text).encode())


def run(bench: Run) -> None:
    ours = partial(_writer, bench.saved(SMOL_LARGE), max_context=512, max_sequences=12)
    field_of: dict[str, Contender] = {
        "no drafts": partial(ours, max_draft_tokens=0),
        "prompt lookup": ours,
        "draft model": partial(ours, draft_model=SMOL),
    }
    workloads = {"single": generation_workloads(bench.workloads)["single"], "prose": _PROSE}
    with loaded(field_of, _WARM_UP) as field:
        results = {
            name: field.race([salted(rows, n) for n in range(bench.rounds)], {"no drafts"})
            for name, rows in workloads.items()
        }
    times_table(results)
    for name, times in results.items():
        for peer in ("no drafts", "prompt lookup"):
            gain = ratio(times[peer], times["draft model"])
            bench.target(f"{name} with a draft model, times as fast as {peer}", gain, 0.9)
