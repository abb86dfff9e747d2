"""Encoders of text and images at each precision, beside OpenVINO, with the loss of each."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from . import contenders
from .harness import Contender, Field, Probed, Run, loaded, remembering
from .machine import encoder_floor, print_shares
from .openvino_peer import convert_encoder, openvino_encoder
from .precisions import bits_of, judge, our_name, ours_at_each_precision, raced
from .stock_encoders import Columns, Encoder, count_tokens, make_batches, run_batches, stock_network
from .workloads import HELD_OUT, MINILM_L12, STS, held_out, photo, reference_file, sentences

_CALIBRATION = 20_000  # the words, or the seeds of images, from the timed rows to NNCF's


def _sentences(skip: int) -> Columns:
    return {"text": held_out(256 if skip else 1000, 3, 15, skip)}


def _paragraphs(skip: int) -> Columns:
    return {"text": held_out(128, 10, 40, skip)}


def _pairs(skip: int) -> Columns:
    texts = held_out(96, 60, 140, skip)
    queries = [" ".join(texts[at - at % 8].split()[10:18]) for at in range(len(texts))]
    return {"query": queries, "text": texts}


def _documents(skip: int) -> Columns:
    return {"text": held_out(24, 60, 140, skip)}


def _photos(skip: int) -> Columns:
    return {"image": [photo(HELD_OUT + skip + seed) for seed in range(16)]}


class Case(NamedTuple):
    name: str
    task: str
    work: str
    rows: Callable[[int], Columns]
    targets: Mapping[str, float]
    sts: bool = False  # whether it was trained to embed sentences

    @property
    def encoder(self) -> Encoder:
        return Encoder(self.name, self.task)


_EMBED = "feature-extraction"
_LEVEL, _AHEAD = {"bfloat16": 1.0, "int8": 1.0}, {"bfloat16": 1.0, "int8": 1.1}
_MPNET, _RANKER = "sentence-transformers/all-mpnet-base-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
_SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_CASES = [
    Case(MINILM_L12, _EMBED, "1,000 phrases", _sentences, {"bfloat16": 1.5, "int8": 1.6}, sts=True),
    Case(_MPNET, _EMBED, "24 passages", _documents, _AHEAD, sts=True),
    Case("answerdotai/ModernBERT-base", _EMBED, "24 passages", _documents, _AHEAD),
    Case(_RANKER, "text-ranking", "96 pairs", _pairs, {"bfloat16": 1.5, "int8": 1.7}),
    Case(_SENTIMENT, "text-classification", "128 sentences", _paragraphs, _LEVEL),
    Case("google/vit-base-patch16-224", "image-classification", "16 JPEGs", _photos, _LEVEL),
]


def stoker(encoder: Encoder, **settings: Any) -> Probed:
    """Its outputs are embeddings, or else each row's score."""
    import pandas as pd

    model = contenders.load(*encoder, on_error="raise", **settings)

    def outputs(rows: Columns) -> np.ndarray:
        results = model.predict(pd.DataFrame(rows))
        if encoder.task == _EMBED:
            return np.stack(results.embedding)
        return results.score.to_numpy(float)[:, None]

    return remembering(outputs)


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


def _peers(bench: Run, case: Case) -> dict[str, Contender]:
    folder = bench.cached(
        f"{case.name}-openvino", convert_encoder, case.encoder, case.rows(_CALIBRATION)
    )
    forms = dict.fromkeys(own if bits_of(own) > 8 else "int8" for own in raced(bench))
    return {
        f"OpenVINO, {form}": partial(
            openvino_encoder,
            case.encoder,
            folder / ("int8.xml" if form == "int8" else "float.xml"),
            form == "float32",
        )
        for form in forms
    }


def _race(bench: Run, case: Case) -> None:
    encoder, rows = case.encoder, case.rows(0)
    exact = _exact(bench, encoder, rows)
    field_of = ours_at_each_precision(bench, partial(stoker, encoder)) | _peers(bench, case)
    with loaded(field_of, rows) as field:  # OpenVINO compiles for each shape that it meets
        times = field.race([rows] * bench.rounds)
        losses = {name: _loss(case.task, exact, field.outputs(name, rows)) for name in times}
        sts = _sts(bench, encoder, field, [n for n in times if case.sts and bits_of(n) == 8])
    cells = {
        name: f"cosine {loss:.4f}" if case.task == _EMBED else f"error {loss:.4f}"
        for name, loss in losses.items()
    }
    cells |= {name: f"{cells[name]}, STS {change:+.2f}" for name, change in sts.items()}
    judge(bench, case.name, {case.work: times}, cells, {case.work: case.targets})
    floor = encoder_floor(case.name, count_tokens(encoder, rows))
    print_shares({case.work: times}, {case.work: floor})
    if (ours := our_name("int8")) in times and case.task == _EMBED:
        bench.target(f"{case.name}: int8's mean cosine", losses[ours], 0.999)
    if ours in sts:
        bench.target(f"{case.name}: int8's change in STS", sts[ours], -0.2, 0.2)


def prepare(bench: Run) -> None:
    for case in (case for case in _CASES if bench.includes(case.name)):
        _peers(bench, case)
        _exact(bench, case.encoder, case.rows(0))
        if case.sts and (path := reference_file(STS)):
            _exact(bench, case.encoder, {"text": sentences(path)})


def run(bench: Run) -> None:
    for case in (case for case in _CASES if bench.includes(case.name)):
        with bench.attempt(case.name):
            _race(bench, case)
