"""Embeddings beside three peers, and seq2seq beside `generate` row by row."""

from collections.abc import Callable
from functools import partial

from . import contenders, onnx_peers
from .harness import BFLOAT16, Contender, Run, in_fresh_process, loaded, ratio, times_table
from .openvino_peer import computes_in_bfloat16
from .workloads import MINILM, generation_workloads, sentences

FLAN_T5 = "google/flan-t5-small"


def _stoker(uri: str, **settings: str) -> Callable[[list[str]], int]:
    import mlflow
    import pandas as pd

    model = mlflow.pyfunc.load_model(uri, model_config=settings)
    return lambda texts: int(model.predict(pd.DataFrame({"text": texts})).embedding.count())


def _sentence_transformers() -> Callable[[list[str]], int]:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(MINILM)
    return lambda texts: len(model.encode(texts))


def run(bench: Run) -> None:
    texts = sentences(bench.sentences)
    embedders: dict[str, Contender] = {
        "stoker": partial(_stoker, bench.saved(MINILM)),
        "sentence-transformers": _sentence_transformers,
        "ONNX Runtime": onnx_peers.onnx_runtime,
        "OpenVINO": onnx_peers.openvino,
    }
    if in_fresh_process(computes_in_bfloat16):
        embedders[BFLOAT16] = partial(_stoker, bench.saved(MINILM), dtype="bfloat16")
    with loaded(embedders, texts[:64]) as field:
        times = field.race([texts] * (bench.rounds + 5), once=["sentence-transformers"])
    times_table({f"{len(texts)} sentences": times})
    speed_up = ratio(times["sentence-transformers"], times["stoker"])
    bench.target("embeddings, times as fast as sentence-transformers", speed_up, 2)
    bench.target_lead("embeddings", times, 1.2)

    rows = generation_workloads(bench.workloads)["mixed"]
    generators = {
        "stoker": partial(contenders.stoker, bench.saved(FLAN_T5)),
        "generate, row by row": partial(contenders.generate_row_by_row, FLAN_T5),
    }
    with loaded(generators, rows[:1]) as field:
        times = field.race([rows] * bench.rounds, once=["generate, row by row"])
    times_table({"flan-t5-small, mixed": times})
    speed_up = ratio(times["generate, row by row"], times["stoker"])
    bench.target("flan-t5-small, times as fast as row by row", speed_up, 3)
