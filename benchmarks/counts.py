"""The launches, host reads and bytes of each kind of step, for real shapes on fake GPUs."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from .gpu_models import Model, cache_bytes
from .harness import Run, Verdict, in_fresh_process, table

MOST_LAUNCHES = 25  # for each layer, with those of the head and the sampler among them
MOST_READS = 1
MOST_BYTES = 1.2  # times those that a decoding step needs
_LENGTH = 600  # of a row that decodes
_ROWS = (1, 64, 256)
_FORMATS = ("int8", "nf4", "w4a16", "fp8")


@dataclass(frozen=True)
class Case:
    model: Model
    gpus: str
    ranks: int = 1

    def __str__(self) -> str:
        split = f", {self.ranks} ranks" if self.ranks > 1 else ""
        return f"{self.model}, on {self.gpus}{split}"


def _in_formats(shape: str, plain: str, gpus: str, ranks: int = 1) -> list[Case]:
    return [Case(Model(shape, format), gpus, ranks) for format in (plain, *_FORMATS)]


CASES = [
    *_in_formats("Qwen2.5-14B", "float16", "4xT4"),
    *_in_formats("Qwen2.5-14B", "float16", "4xT4", 4),
    *_in_formats("Qwen3-30B-A3B", "bfloat16", "H100"),
    *_in_formats("Qwen3.5-9B", "bfloat16", "H100"),
    *_in_formats("Llama-3.1-8B", "bfloat16", "A10G"),
    *_in_formats("BERT-base", "bfloat16", "A10G"),
]


@dataclass(frozen=True)
class Step:
    launches: int
    reads: int  # and other waits for the device
    bytes: int
    needed: float  # by a step that only decodes, or else 0
    replayed: bool  # as a CUDA graph


def _count_all(cases: Iterable[Case]) -> list[dict[str, Step]]:
    from tests.support.fake_gpu import FakeGpu

    logging.getLogger("mlflow.stoker").setLevel(logging.WARNING)
    gpu = FakeGpu()
    return [count(gpu, case) for case in cases]


def count(gpu: Any, case: Case) -> dict[str, Step]:
    """Equal layers on one card cost the same, so there it is enough to count a model that has each
    kind once, and one that has each twice."""
    model = case.model
    if "x" in case.gpus and case.ranks == 1:
        return count_whole(gpu, case)
    once, twice = (
        count_whole(gpu, replace(case, model=replace(model, layers=times * model.period)))
        for times in (1, 2)
    )

    def whole(name: str, field: str) -> Any:
        first, second = (getattr(each[name], field) for each in (once, twice))
        return first + (second - first) * (model.depth // model.period - 1)

    fields = "launches", "bytes", "needed"
    return {name: replace(twice[name], **{f: whole(name, f) for f in fields}) for name in twice}


def count_whole(gpu: Any, case: Case) -> dict[str, Step]:
    from mlflow_stoker.model_info.checkpoint import Head

    model = case.model
    head = Head.EMBED if model.is_encoder else Head.GENERATE
    settings = {"tensor_parallel": case.ranks} if case.ranks > 1 else {"device_map": "balanced"}
    config, replica = gpu.load(model.config(), case.gpus, model.format, head, **settings)
    if not replica.report.compiled:
        raise RuntimeError(f"{case} has no graph: {replica.report.rejected}")
    found = {}
    for name, step in _steps(model, replica.runner).items():
        seen, needed = gpu.count(replica.runner, step), 0.0
        if name.startswith("decode"):
            rows = len(step.tokens)
            needed = model.weight_bytes(rows) + rows * cache_bytes(config.spec.layers, _LENGTH)
            needed /= case.ranks
        reads = seen["host reads"] + seen["blocking copies"]
        launches = seen["launches"] + seen["copies between cards"]
        found[name] = Step(launches, reads, seen["bytes"], needed, seen["replayed"] > 0)
    return found


def _steps(model: Model, runner: Any) -> dict[str, Any]:
    from mlflow_stoker.engine.step import EncodeBatch
    from mlflow_stoker.loader.probes import step_of

    from .gpu_timing import spans_of

    if model.is_encoder:
        mixed = [[5] * length for length in range(10, 250, 2)]
        return {"prefill": EncodeBatch.of([[5] * 512] * 8), "mixed": EncodeBatch.of(mixed)}
    decoding, prompt = (_LENGTH - 1, [5] * _LENGTH), (0, [5] * 1024)
    rows = {f"decode {count}": [decoding] * count for count in _ROWS}
    rows |= {"prefill": [prompt] * 4, "mixed": [decoding] * 128 + [prompt] * 3}
    return {name: step_of(spans_of(runner.cache.config, own)) for name, own in rows.items()}


def judge(verdict: Verdict, found: dict[Case, dict[str, Step]]) -> None:
    """Prints each step that misses a target, or else the one that comes nearest."""
    launches, reads, moved = (dict[str, float]() for _ in range(3))
    for case, steps in found.items():
        for kind, step in steps.items():
            name = f"{case}, {kind}"
            launches[name], reads[name] = step.launches / case.model.depth, step.reads
            moved |= {name: step.bytes / step.needed} if step.needed else {}
    for what, most, values in (
        ("launches a layer", MOST_LAUNCHES, launches),
        ("host reads", MOST_READS, reads),
        ("times the bytes needed", MOST_BYTES, moved),
    ):
        over = [name for name in values if values[name] > most]
        for name in over or sorted(values, key=values.__getitem__)[-1:]:
            verdict.target(f"{what}, for {name}", values[name], 0, most)


def _rows(found: dict[Case, dict[str, Step]]) -> Iterable[list[str]]:
    """A model's quantized formats share a row, which has the worst figures among them."""

    def label(case: Case) -> str:
        return str(case).replace(case.model.format, "quantized", case.model.format in _FORMATS)

    for name, own in groupby(found, label):
        cases = list(own)
        steps = [step for case in cases for step in found[case].values()]
        decoding = [[found[case].get(f"decode {rows}") for case in cases] for rows in _ROWS]
        ratios = ([step.bytes / step.needed for step in each if step] for each in decoding)
        yield [
            name,
            f"{max(step.launches for step in steps) / cases[0].model.depth:.1f}",
            str(max(step.reads for step in steps)),
            *(f"{max(each):.2f}" if each else "" for each in ratios),
        ]


def run(bench: Run) -> None:
    cases = [case for case in CASES if bench.includes(str(case))]
    found = dict(zip(cases, in_fresh_process(_count_all, cases), strict=True))
    header = ["model", "most launches a layer", "host reads"]
    table([*header, "bytes over those needed: 1 row", "64", "256"], list(_rows(found)))
    judge(bench, found)
