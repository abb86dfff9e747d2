"""Encoder-decoders of text, beside CTranslate2. All the rows of a race write as many tokens."""

import json
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

from . import contenders, ctranslate2_peer
from .harness import Contender, Probed, Run, loaded, remembering
from .precisions import judge, ours_at_each_precision
from .word_errors import word_error_rate
from .workloads import held_out


class Work(NamedTuple):
    texts: list[str]
    tokens: int
    beams: int = 1


class Shape(NamedTuple):
    rows: int
    words: int
    tokens: int
    beams: int
    in_16_bits: float  # the target, which is 2 in int8

    def work(self, number: int) -> Work:
        """Each round has other rows."""
        texts = held_out(self.rows, self.words, self.words, number * self.rows * self.words)
        return Work([f"summarize: {text}" for text in texts], self.tokens, self.beams)


FLAN_T5, BART = "google/flan-t5-small", "facebook/bart-large-cnn"
# The loss is that of a model's first workload. CTranslate2's BART writes other text than
# transformers' even in float32, so its loss is not that of its precision.
_MODELS = {
    FLAN_T5: {
        "32 passages": Shape(32, 100, 32, 1, 2.5),
        "one passage": Shape(1, 100, 64, 1, 1.8),
    },
    BART: {"2 articles, 4 beams": Shape(2, 300, 60, 4, 2)},
}


def _stoker(name: str, **settings: Any) -> Probed:
    import pandas as pd

    model = contenders.load(name, max_draft_tokens=0, **settings)

    def generate(work: Work) -> tuple[list[str], int]:
        params = {"min_tokens": work.tokens, "max_tokens": work.tokens, "num_beams": work.beams}
        results = model.predict(pd.DataFrame({"prompt": work.texts}), params)
        return results.text.tolist(), int(results.completion_tokens.sum())

    return remembering(generate, itemgetter(1))


def _write_exact(path: Path, name: str, work: Work) -> None:
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32)
    lengths = dict.fromkeys(("min_new_tokens", "max_new_tokens"), work.tokens)
    inputs = tokenizer(work.texts, padding=True, return_tensors="pt")
    tokens = model.generate(**inputs, num_beams=work.beams, **lengths)
    path.write_text(json.dumps(tokenizer.batch_decode(tokens, skip_special_tokens=True)))


def _exact(bench: Run, name: str) -> list[str]:
    work = next(iter(_MODELS[name].values())).work(0)
    return json.loads(bench.cached(f"{name}-texts.json", _write_exact, name, work).read_text())


def _peers(bench: Run, name: str) -> dict[str, Contender]:
    return ctranslate2_peer.at_each_precision(bench, name, ctranslate2_peer.translator)


def race(bench: Run, name: str) -> None:
    field_of = ours_at_each_precision(bench, partial(_stoker, name)) | _peers(bench, name)
    exact, results, targets, losses = _exact(bench, name), {}, {}, dict[str, str]()
    with loaded(field_of, Work(["Warm up."], 4)) as field:
        for title, shape in _MODELS[name].items():
            results[title] = field.race([*map(shape.work, reversed(range(bench.rounds)))])
            targets[title] = {"bfloat16": shape.in_16_bits, "int8": 2}
            losses = losses or {
                own: f"WER {word_error_rate(exact, field.outputs(own, shape.work(0))[0]):.0%}"
                for own in field_of
            }
    judge(bench, name, results, losses, targets)


def prepare(bench: Run) -> None:
    _peers(bench, FLAN_T5)
    _exact(bench, FLAN_T5)


def run(bench: Run) -> None:
    race(bench, FLAN_T5)
