"""Decoding 48 rows behind a 1,000-token prefix, beside another checkout if one is named."""

import random
import sys
from functools import partial
from pathlib import Path

from . import contenders
from .harness import Contender, Run, Times, loaded, ratio, times_table
from .precisions import wide_dtype
from .workloads import SMOL_MEDIUM, Generate, Rows, words

_ROWS, _PREFIX, _STEPS = 48, 1000, 24


def _load(checkout: Path, uri: str, dtype: str) -> Generate:
    sys.path.insert(0, str(checkout / "flavor"))
    return contenders.stoker(uri, dtype=dtype, max_draft_tokens=0)


def _rows(seed: int, max_tokens: int) -> Rows:
    prefix, choose = words(random.Random(0), _PREFIX), random.Random(seed)
    return [
        {"prompt": f"{prefix} {words(choose, 4)}", "max_tokens": max_tokens} for _ in range(_ROWS)
    ]


def run(bench: Run) -> None:
    """The prefix is cached, and the time to each row's first token is taken off."""
    checkouts = {"stoker": Path(__file__).parents[1], "baseline": bench.baseline}
    uri = bench.saved(SMOL_MEDIUM)
    field_of: dict[str, Contender] = {
        name: partial(_load, path, uri, wide_dtype()) for name, path in checkouts.items() if path
    }
    rounds = [_rows(seed, 1 + seed % 2 * _STEPS) for seed in range(2, 2 * bench.rounds + 2)]
    with loaded(field_of, _rows(1, 2)) as field:
        both = field.race(rounds)
    times: Times = {
        name: [whole - first for first, whole in zip(own[::2], own[1::2], strict=True)]
        for name, own in both.items()
    }
    times_table({f"{_STEPS} steps of {_ROWS} rows, in {wide_dtype()}": times})
    if bench.baseline:
        gain = ratio(times["baseline"], times["stoker"])
        bench.target("decoding behind a prefix, times as fast as the baseline", gain, 1.4)
