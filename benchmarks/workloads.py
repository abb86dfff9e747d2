"""Workloads of a fixed shape, made up here or read from a file."""

import base64
import json
import os
import random
from collections.abc import Callable, Sequence
from io import BytesIO
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

import numpy as np

Rows = list[dict[str, Any]]
Generate = Callable[[Rows], int]  # does the rows, and counts the tokens that it generated

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_MEDIUM = "HuggingFaceTB/SmolLM2-360M-Instruct"
SMOL_LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
STS = "stsb-en-test.csv"
HELD_OUT = 120_000  # a word of WikiText-2, and a seed. Tune nothing on what follows it.
WARM_UP: Rows = [{"prompt": "Warm up", "max_tokens": 8}]
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MINILM_L12 = "sentence-transformers/all-MiniLM-L12-v2"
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


def reference_file(name: str) -> Path | None:
    folder = os.environ.get("STOKER_REFERENCE_DATA")
    return Path(folder, name) if folder else None


def passages(lengths: Sequence[int], start: int = 0) -> list[str]:
    """Of these numbers of words, one after another from word `start` of WikiText-2's test set.
    Without the reference data they are made up."""
    path = reference_file("wikitext-2-test.txt")
    text = path.read_text(encoding="utf-8") if path else words(random.Random(0), 240_000)
    rest = iter(text.replace("<unk>", "").split()[start:])
    return [" ".join(islice(rest, length)) for length in lengths]


def held_out(count: int, fewest: int, most: int, skip: int = 0) -> list[str]:
    """Passages of between these numbers of words, for the races that are published."""
    choose = random.Random("held out")
    return passages([choose.randint(fewest, most) for _ in range(count)], HELD_OUT + skip)


def peer_workloads() -> dict[str, Rows]:
    """Short enough for a field of many engines. No two rows are alike."""
    choose = random.Random("held out limits")
    limits = [55, 8, *(choose.randint(8, 55) for _ in range(22))]
    mixed, questions = held_out(24, 12, 110), held_out(48, 4, 14, skip=3000)
    instruction, single, *documents = passages([240, 24, 900, 900], HELD_OUT + 4000)
    return {
        "mixed": [{"prompt": p, "max_tokens": n} for p, n in zip(mixed, limits, strict=True)],
        "shared": [{"prompt": f"{instruction} {own}", "max_tokens": 4} for own in questions],
        "single": [{"prompt": single, "max_tokens": 64}],
        "rag": [{"prompt": document, "max_tokens": 16} for document in documents],
    }


def generation_workloads(path: Path | None) -> dict[str, Rows]:
    """A file maps each workload's name to a list of {"prompt": ..., "max_tokens": ...}."""
    return json.loads(path.read_bytes()) if path else _made_up()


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


def unequal_rows(count: int, seed: int) -> dict[str, list[Any]]:
    """Columns of short, distinct prompts, whose answers have a long tail of lengths."""
    choose = random.Random(f"unequal {seed}")
    return {
        "prompt": [f"{choose.randrange(10**4)} {words(choose, 4)}" for _ in range(count)],
        "max_tokens": [_log_normal(choose, 12, 2, 128) for _ in range(count)],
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
    if path := path or reference_file(STS):
        import pandas as pd

        pairs = pd.read_csv(path, header=None, dtype=str, keep_default_na=False)
        return [*pairs[0], *pairs[1]]
    choose = random.Random(0)
    return [words(choose, _log_normal(choose, 10, 3, 45)) for _ in range(2758)]


def distinct_sentences(path: Path | None, count: int) -> list[str]:
    """From all parts of the file, whose genres differ in length."""
    distinct = list(dict.fromkeys(sentences(path)))
    return [distinct[at * len(distinct) // count] for at in range(count)]


def photo(seed: int) -> str:
    """A JPEG of 640 by 480, in base64. No two are alike, so that none is found in a cache."""
    from PIL import Image

    pixels = np.random.default_rng(seed).integers(256, size=(48, 64, 3), dtype=np.uint8)
    Image.fromarray(pixels).resize((640, 480)).save(file := BytesIO(), "JPEG")
    return base64.b64encode(file.getvalue()).decode()


def spoken_sentences() -> np.ndarray:
    """[16, samples]: six seconds each at 16 kHz, as eSpeak NG reads them. The last is in French."""
    import soundfile

    samples, _ = soundfile.read(Path(__file__).with_name("speech.opus"), dtype="float32")
    return samples.reshape(16, -1)
