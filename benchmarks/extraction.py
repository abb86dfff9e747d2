"""Frames for entities, masks and zero-shot labels, beside `mlflow.transformers`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from .harness import Run, loaded, ratio, times_table
from .workloads import distinct_sentences

_ZERO_SHOT, _CHOICES = "zero-shot-classification", ["sport", "politics", "cooking"]
# Each with its model, its number of rows, and what is made of a sentence. The old flavor fails on
# a text with no entity.
_TASKS = {
    "token-classification": ("dslim/bert-base-NER", 128, "Anna Smith said in Paris: {}"),
    "fill-mask": ("google-bert/bert-base-uncased", 128, "{} It is [MASK]."),
    _ZERO_SHOT: ("facebook/bart-large-mnli", 16, "{}"),
}
Score = Callable[[list[str]], int]


def _stoker(uri: str, task: str) -> Score:
    import mlflow

    model = mlflow.pyfunc.load_model(uri)
    params = {"choices": _CHOICES} if task == _ZERO_SHOT else {}
    return lambda texts: int(model.predict({"text": texts}, params).error.isna().sum())


def _mlflow_transformers(name: str, task: str, path: Path) -> Score:
    import mlflow
    import transformers

    mlflow.transformers.save_model(transformers.pipeline(task, name), path, pip_requirements=[])
    model = mlflow.pyfunc.load_model(str(path))
    if task != _ZERO_SHOT:
        return lambda texts: len(model.predict(texts))
    asked = {"candidate_labels": _CHOICES, "hypothesis_template": "This example is {}."}
    return lambda texts: sum(len(model.predict({"sequences": t, **asked})) > 0 for t in texts)


def run(bench: Run) -> None:
    for task, (name, count, form) in _TASKS.items():
        texts = [form.format(text) for text in distinct_sentences(bench.sentences, count)]
        contenders = {
            "stoker": partial(_stoker, bench.saved(name, task=task), task),
            "mlflow.transformers": partial(_mlflow_transformers, name, task, bench.scratch / task),
        }
        with loaded(contenders, texts[:2]) as field:
            times = field.race([texts] * bench.rounds, once=["mlflow.transformers"])
        times_table({f"{name}, {count} rows": times})
        speed_up = ratio(times["mlflow.transformers"], times["stoker"])
        bench.target(f"{task}, times as fast as mlflow.transformers", speed_up, 2)
