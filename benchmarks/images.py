"""Many questions about one image, and frames of images beside `mlflow.transformers`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from .harness import Run, loaded, ratio, times_table
from .workloads import photo

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
ENCODERS = {
    "google/vit-base-patch16-224": "image-classification",
    "facebook/dinov2-small": "image-feature-extraction",
}
QUESTIONS = [
    "What is in this image?",
    "Which colour covers most of it?",
    "Is there any text in it?",
    "Was it taken indoors or outdoors?",
    "How many people can you see?",
    "Is it a photograph or a drawing?",
    "Describe the top left corner.",
    "What title would you give it?",
]


def _asking(uri: str, questions: list[str]) -> Callable[[int], int]:
    import mlflow
    import pandas as pd

    model, params = mlflow.pyfunc.load_model(uri), {"max_tokens": 24, "ignore_eos": True}

    def ask(seed: int) -> int:
        frame = pd.DataFrame({"prompt": questions, "image": photo(seed)})
        return int(model.predict(frame, params).completion_tokens.min())

    return ask


def _stoker(uri: str) -> Callable[[list[str]], int]:
    import mlflow
    import pandas as pd

    model = mlflow.pyfunc.load_model(uri)
    return lambda images: int(model.predict(pd.DataFrame({"image": images})).error.isna().sum())


def _mlflow_transformers(name: str, task: str, path: Path) -> Callable[[list[str]], int]:
    """It has no pyfunc form of a pipeline that embeds images, so that one is called directly."""
    import mlflow
    import pandas as pd
    import transformers

    mlflow.transformers.save_model(transformers.pipeline(task, name), path, pip_requirements=[])
    if task == "image-feature-extraction":
        pipeline = mlflow.transformers.load_model(str(path))
        return lambda images: len(pipeline(images, pool=True))
    model = mlflow.pyfunc.load_model(str(path))
    return lambda images: len(model.predict(pd.DataFrame({"image": images})))


def run(bench: Run) -> None:
    frame = [photo(seed) for seed in range(32)]
    for name, task in ENCODERS.items():
        contenders = {
            "stoker": partial(_stoker, bench.saved(name)),
            "mlflow.transformers": partial(_mlflow_transformers, name, task, bench.scratch / task),
        }
        with loaded(contenders, frame[:2]) as field:
            times = field.race([frame] * bench.rounds)
        times_table({f"{name}, {len(frame)} images": times})
        speed_up = ratio(times["mlflow.transformers"], times["stoker"])
        bench.target(f"{name}, times as fast as mlflow.transformers", speed_up, 1.3)

    # One tile, and not the default's thirteen, beside which the questions would hardly count.
    uri = bench.saved(SMOLVLM, image_options='{"do_image_splitting": false}')
    askers = {
        "one question": partial(_asking, uri, QUESTIONS[:1]),
        "eight questions": partial(_asking, uri, QUESTIONS),
    }
    with loaded(askers, 0) as field:
        times = field.race(list(range(1, bench.rounds + 1)))
    times_table({"SmolVLM-256M, one image, 24 tokens an answer": times})
    cost = ratio(times["eight questions"], times["one question"])
    bench.target("eight questions about an image, times the cost of one", cost, 0, 2)
