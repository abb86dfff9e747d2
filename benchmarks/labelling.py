"""Labelling sentences with two choices, beside generating one token for each."""

import random
from collections.abc import Callable
from functools import partial
from typing import Any

from .harness import Run, loaded, ratio, times_table
from .workloads import SMOL, reference_file, salted, words

_TEMPLATE = "{prompt}\nIs this review positive or negative?"
_PARAMS: dict[str, dict[str, Any]] = {
    "one token": {"max_tokens": 1},
    "two choices": {"choices": ["positive", "negative"]},
}


def _reviews() -> list[str]:
    """SST-2's development set, or else as many made-up sentences."""
    if path := reference_file("sst2-dev.tsv"):
        lines = path.read_text(encoding="utf-8").splitlines()
        return [line.rpartition("\t")[0] for line in lines]
    print("STOKER_REFERENCE_DATA is not set, so the sentences are made up.")
    choose = random.Random(0)
    return [words(choose, choose.randint(4, 36)) for _ in range(872)]


def _labeller(uri: str, params: dict[str, Any]) -> Callable[[Any], int]:
    import mlflow_stoker as stoker

    model: Any = stoker.load_model(uri, on_error="raise")
    return lambda rows: int(
        model.predict(rows, params | {"template": _TEMPLATE}).prompt_tokens.sum()
    )


def run(bench: Run) -> None:
    rows = [{"prompt": review} for review in _reviews()]
    field_of = {name: partial(_labeller, bench.saved(SMOL), p) for name, p in _PARAMS.items()}
    with loaded(field_of, rows[:8]) as field:
        times = field.race([salted(rows, n) for n in range(bench.rounds)])
    times_table({f"{len(rows)} sentences": times})
    cost = ratio(times["two choices"], times["one token"])
    bench.target("two choices, times the cost of one token", cost, 0, 1.3)
