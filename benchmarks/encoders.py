"""Encoders of text and images in 16 and 8 bits, beside OpenVINO, with the loss of each."""

import random
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from . import contenders
from .harness import Contender, Field, Probed, Run, loaded, times_table
from .machine import encoder_floor, print_shares
from .openvino_peer import convert_encoder, openvino_encoder
from .precisions import bits_of, judge, our_name, our_settings, wide_dtype
from .stock_encoders import Columns, Encoder, count_tokens, make_batches, run_batches, stock_network
from .workloads import (
    MINILM_L12,
    STS,
    distinct_sentences,
    passages,
    photo,
    reference_file,
    sentences,
)

_CALIBRATION = 100_000  # where NNCF's text starts, in words, and the seeds of its images


def _passages(count: int, start: int) -> list[str]:
    choose = random.Random(0)
    return passages([choose.randint(60, 140) for _ in range(count)], start)


def _sentences(start: int) -> Columns:
    """NNCF is calibrated on other text than STS, by which it is scored."""
    return {
        "text": passages([*range(4, 36)] * 8, start) if start else distinct_sentences(None, 1000)
    }


def _pairs(start: int) -> Columns:
    texts = _passages(96, start)
    queries = [" ".join(texts[at - at % 8].split()[10:18]) for at in range(len(texts))]
    return {"query": queries, "text": texts}


def _documents(start: int) -> Columns:
    return {"text": _passages(24, start)}


def _photos(start: int) -> Columns:
    return {"image": [photo(start + seed) for seed in range(16)]}


class Case(NamedTuple):
    name: str
    task: str
    rows: Callable[[int], Columns]
    targets: Mapping[str, float]
    sts: bool = False  # whether it was trained to embed sentences


_EMBED, _RANK = "feature-extraction", "text-ranking"
_CASES = [
    Case(MINILM_L12, _EMBED, _sentences, {"bfloat16": 1.5, "int8": 1.6}, sts=True),
    Case("cross-encoder/ms-marco-MiniLM-L6-v2", _RANK, _pairs, {"bfloat16": 1.5, "int8": 1.7}),
    Case(
        "sentence-transformers/all-mpnet-base-v2",
        _EMBED,
        _documents,
        {"bfloat16": 1, "int8": 1.1},
        sts=True,
    ),
    Case("answerdotai/ModernBERT-base", _EMBED, _documents, {"bfloat16": 1, "int8": 1.1}),
    Case(
        "google/vit-base-patch16-224", "image-classification", _photos, {"bfloat16": 1, "int8": 1}
    ),
]


def stoker(encoder: Encoder, **settings: Any) -> Probed:
    """Its outputs are embeddings, or else each row's score."""
    import pandas as pd

    model = contenders.load(*encoder, on_error="raise", **settings)

    def outputs(rows: Columns) -> np.ndarray:
        if encoder.task == _EMBED:
            return np.stack(model.predict(pd.DataFrame(rows)).embedding)
        return model.predict(pd.DataFrame(rows)).score.to_numpy(float)[:, None]

    return Probed(lambda rows: len(model.predict(pd.DataFrame(rows))), outputs)


def _write_exact(path: Path, encoder: Encoder, rows: Columns) -> None:
    import torch

    network, batches = stock_network(encoder), make_batches(encoder)(rows)
    np.save(path, run_batches(lambda arrays: network(*map(torch.from_numpy, arrays)), batches))


def _exact(bench: Run, encoder: Encoder, rows: Columns) -> np.ndarray:
    return np.load(bench.cached(f"{encoder.name}.npy", _write_exact, encoder, rows))


def _cosines(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)


def _loss(task: str, exact: np.ndarray, outputs: np.ndarray) -> float:
    """The mean cosine of embeddings. Otherwise the mean error of the score, which is a ranker's
    logit, or the probability of a classifier's best label."""
    from scipy.special import softmax

    if task == _EMBED:
        return float(_cosines(exact, outputs).mean())
    exact, outputs = (softmax(x, 1).max(1) if x.shape[1] > 1 else x[:, 0] for x in (exact, outputs))
    return float(np.abs(exact - outputs).mean())


def _sts(bench: Run, encoder: Encoder, field: Field, names: list[str]) -> dict[str, float]:
    """Spearman's correlation with the STS Benchmark's scores, less that of float32."""
    import pandas as pd

    if not names or not (path := reference_file(STS)):
        return {}
    rows, truth = {"text": sentences(path)}, pd.read_csv(path, header=None)[2]

    def score(vectors: np.ndarray) -> float:
        return 100 * truth.corr(pd.Series(_cosines(*np.split(vectors, 2))), method="spearman")

    exact = score(_exact(bench, encoder, rows))
    return {name: score(field.outputs(name, rows)) - exact for name in names}


def _race(bench: Run, case: Case) -> None:
    encoder, rows, field_of = Encoder(case.name, case.task), case.rows(0), dict[str, Contender]()
    folder = bench.cached(
        f"{case.name}-openvino", convert_encoder, encoder, case.rows(_CALIBRATION)
    )
    exact, floor = (
        _exact(bench, encoder, rows),
        encoder_floor(case.name, count_tokens(encoder, rows)),
    )
    peers = {"bfloat16": (wide_dtype(), "float.xml"), "int8": ("NNCF int8", "int8.xml")}
    for precision in bench.precisions:
        form, file = peers[precision]
        field_of[our_name(precision)] = partial(stoker, encoder, **our_settings(precision))
        field_of[f"OpenVINO, {form}"] = partial(openvino_encoder, encoder, folder / file)
    with loaded(field_of, rows) as field:  # OpenVINO compiles for each shape that it meets
        times = field.race([rows] * (bench.rounds + 2))
        losses = {name: _loss(case.task, exact, field.outputs(name, rows)) for name in times}
        sts = _sts(bench, encoder, field, [n for n in times if case.sts and bits_of(n) == 8])
    title = f"{len(exact)} rows"
    measure = "mean cosine with float32" if case.task == _EMBED else "mean error of the score"
    columns = {
        measure: {name: f"{loss:.5f}" for name, loss in losses.items()},
        "STS, less float32's": {name: f"{change:+.2f}" for name, change in sts.items()},
    }
    print(f"\n### {case.name}")
    times_table({title: times}, **columns)
    print_shares({title: times}, {title: floor})
    judge(bench, case.name, times, case.targets)
    if (ours := our_name("int8")) in times and case.task == _EMBED:
        bench.target(f"{case.name}: int8's mean cosine", losses[ours], 0.999)
    if ours in sts:
        bench.target(f"{case.name}: int8's change in STS", sts[ours], -0.2, 0.2)


def run(bench: Run) -> None:
    bench = bench.at("bfloat16", "int8")
    for case in _CASES:
        if bench.precisions and bench.includes(case.name):
            _race(bench, case)
