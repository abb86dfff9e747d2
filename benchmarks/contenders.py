"""Ways to generate. Each is greedy, takes prompts raw, ignores end of text, and counts tokens."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from .workloads import Rows

Generate = Callable[[Rows], int]


def stoker(uri: str) -> Generate:
    import mlflow
    import pandas as pd

    model = mlflow.pyfunc.load_model(uri)
    params = {"raw": True, "ignore_eos": True}
    return lambda rows: int(model.predict(pd.DataFrame(rows), params).completion_tokens.sum())


def save_stock_flavor(name: str, path: Path, **arguments: Any) -> None:
    import mlflow
    import torch
    import transformers

    kind = "feature-extraction" if "task" in arguments else "text-generation"
    pipeline = transformers.pipeline(kind, name, dtype=torch.float32)
    if kind == "text-generation":
        params = {"max_new_tokens": 1, "min_new_tokens": 1, "do_sample": False}
        arguments["signature"] = mlflow.models.infer_signature(["a"], ["b"], params)
    mlflow.transformers.save_model(pipeline, path, pip_requirements=[], **arguments)


def mlflow_transformers(name: str, path: Path) -> Generate:
    """It gives all the rows of a call one limit, and runs them one by one, so each is a call."""
    import mlflow

    save_stock_flavor(name, path)
    model = mlflow.pyfunc.load_model(str(path))
    network = model.get_raw_model().model
    passes: list[None] = []
    network.register_forward_hook(lambda *_: passes.append(None))

    def generate(rows: Rows) -> int:
        passes.clear()
        for row in rows:
            limit = row["max_tokens"]
            model.predict([row["prompt"]], {"max_new_tokens": limit, "min_new_tokens": limit})
        return len(passes)

    return generate


def generate_row_by_row(name: str) -> Generate:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)

    def length(prompt: str, max_tokens: int) -> int:
        inputs = tokenizer(prompt, return_tensors="pt")
        return model.generate(**inputs, max_new_tokens=max_tokens, eos_token_id=None).shape[1] - 1

    return lambda rows: sum(length(**row) for row in rows)
