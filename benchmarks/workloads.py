"""Workloads of a fixed shape, made up here or read from a file."""

import json
import random
from collections.abc import Callable, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

Rows = list[dict[str, Any]]
Generate = Callable[[Rows], int]  # does the rows, and counts the tokens that it generated

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
WARM_UP: Rows = [{"prompt": "Warm up", "max_tokens": 8}]
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
_WORDS = (
    "the of and a in to was is for on as with by that at from river town music school game night "
    "station early long north later army song house built played called first second people water"
)


def words(choose: random.Random, count: int) -> str:
    """Common words, each one token in the tokenizers that we benchmark."""
    return " ".join(choose.choices(_WORDS.split(), k=count))


def _log_normal(choose: random.Random, centre: float, low: int, high: int) -> int:
    return min(high, max(low, round(centre * choose.lognormvariate(0, 0.7))))


def long_prompt() -> str:
    return words(random.Random(1), 4000)


def generation_workloads(path: Path | None) -> dict[str, Rows]:
    """A file maps each workload's name to a list of {"prompt": ..., "max_tokens": ...}.

    In *long*, eight rows of *mixed* are decoding by the time the last row's prompt is read.
    """
    workloads = json.loads(path.read_bytes()) if path else _made_up()
    short = sorted(workloads["mixed"], key=lambda row: len(row["prompt"]))[:8]
    last = {"prompt": long_prompt(), "max_tokens": 8}
    workloads.setdefault("long", [*(row | {"max_tokens": 24} for row in short), last])
    return workloads


def _made_up() -> dict[str, Rows]:
    choose = random.Random(0)
    instruction = words(choose, 316)
    return {
        "mixed": [
            {
                "prompt": words(choose, _log_normal(choose, 72, 16, 261)),
                "max_tokens": _log_normal(choose, 36, 10, 192),
            }
            for _ in range(48)
        ],
        "shared": [
            {"prompt": f"{instruction} {words(choose, choose.randint(10, 40))}", "max_tokens": 6}
            for _ in range(48)
        ],
        "single": [{"prompt": words(choose, 32), "max_tokens": 96}],
    }


def shared_length(rows: Sequence[Sequence[Any]]) -> int:
    """How many characters, or tokens, all the rows begin with."""
    columns = zip(*rows, strict=False)
    return sum(1 for _ in takewhile(lambda column: len(set(column)) == 1, columns))


def salted(rows: Rows, salt: int) -> Rows:
    """With another first word, so that no round profits from a cache that an earlier one left."""
    return [row | {"prompt": f"{_WORDS.split()[salt]} {row['prompt']}"} for row in rows]


def sentences(path: Path | None) -> list[str]:
    """The first two columns of a CSV with no header, such as the STS benchmark's."""
    if path:
        import pandas as pd

        pairs = pd.read_csv(path, header=None, dtype=str, keep_default_na=False)
        return [*pairs[0], *pairs[1]]
    choose = random.Random(0)
    return [words(choose, _log_normal(choose, 10, 3, 45)) for _ in range(2758)]
