"""The `backend` setting, and the compiled backend's threads, through the public interface."""

import multiprocessing

import numpy as np
import pytest
import torch

import mlflow_stoker as stoker
from mlflow_stoker.backends.cpu.backend import CpuBackend
from mlflow_stoker.devices import threads
from tests.support.engine import runner_of
from tests.support.processes import Forked, score_before_and_after_a_fork

CLASSIFIER = {"auto": "AutoModelForSequenceClassification"}
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 5}


@pytest.mark.parametrize(
    ("kind", "options", "task", "data", "read"),
    [
        ("llama", {}, "text-generation", ["a", "b c"], lambda r: r.text),
        ("t5", {}, "text-generation", {"prompt": "a", "max_tokens": 5}, lambda r: r.text),
        ("llama", {}, "llm/v1/chat", CHAT, lambda r: [r["choices"][0]["message"]["content"]]),
        ("llama", {}, "llm/v1/completions", "a", lambda r: [r["choices"][0]["text"]]),
        ("bert", {}, "feature-extraction", ["a", "b c"], lambda r: np.concatenate(r.embedding)),
        ("bert", {}, "llm/v1/embeddings", "a", lambda r: r["data"][0]["embedding"]),
        ("bert", CLASSIFIER, "text-classification", ["a", "b c"], lambda r: r.score),
        (
            "bert",
            CLASSIFIER | {"num_labels": 1},
            "text-ranking",
            {"query": "a", "text": "b"},
            lambda r: r.score,
        ),
    ],
)
def test_the_reference_serves_every_task(tiny, saved, kind, options, task, data, read):
    results = {}
    for backend in ("auto", "reference"):
        with stoker.load_model(saved(tiny(kind, **options), task=task), backend=backend) as model:
            results[model.plan.backend] = list(read(model.predict(data)))
    assert results["reference"] == pytest.approx(results["cpu"], abs=1e-4)


def test_kernels_and_torch_stay_within_a_containers_cpu_limit(tiny, saved, monkeypatch):
    seen, before = set(), torch.get_num_threads()
    monkeypatch.setattr(threads, "cpu_limit", lambda: 2)
    torch.set_num_threads(4)
    try:
        with stoker.load_model(saved(tiny())) as model:
            runner = runner_of(model)
            execute = runner.execute
            runner.execute = lambda step: seen.add(torch.get_num_threads()) or execute(step)
            model.predict("Hello", {"max_tokens": 2})
        assert (seen, threads.usable_threads(), torch.get_num_threads()) == ({2}, 2, 4)
    finally:
        torch.set_num_threads(before)


def test_a_load_stays_within_a_containers_cpu_limit(tiny, saved, monkeypatch):
    counts, before, uri = (
        {"pack": set(), "attention": set()},
        torch.get_num_threads(),
        saved(tiny()),
    )

    def note(name, stock):
        return lambda *given: counts[name].add(torch.get_num_threads()) or stock(*given)

    for name in counts:
        monkeypatch.setattr(CpuBackend, name, note(name, getattr(CpuBackend, name)))
    monkeypatch.setattr(threads, "cpu_limit", lambda: 2)
    torch.set_num_threads(16)
    try:
        stoker.load_model(uri, backend="cpu").close()
        assert torch.get_num_threads() == 16
    finally:
        torch.set_num_threads(before)
    assert 1 in counts["pack"]  # each of two workers
    assert max(counts["pack"] | counts["attention"]) == 2


def test_the_kernels_survive_a_fork(tiny, saved, tmp_path):
    answers = multiprocessing.get_context("forkserver").SimpleQueue()
    process = Forked(score_before_and_after_a_fork, saved(tiny()), answers, log=tmp_path / "log")
    assert process.wait(120) == 0, (tmp_path / "log").read_text()
    assert answers.get() == answers.get()
