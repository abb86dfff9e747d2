"""With the compiled backend and a graph, a row's result is the same to the bit."""

import random

import numpy as np
import pytest
import torch

from tests.support.engine import (
    answers,
    cramped,
    logprobs,
    random_prompts,
    report_of,
    running,
    usage_of,
)
from tests.support.names import MINILM, SMOL


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def check_every_schedule(folder, prompts, limit, threads, **settings):
    threads(1)
    with running(folder, prefix_cache=False, max_draft_tokens=0, **settings) as scorer:
        assert report_of(scorer).compiled
        alone = [logprobs(scorer, [prompt], limit)[0] for prompt in prompts]
    threads(3)
    with running(folder, **settings) as scorer:
        assert logprobs(scorer, prompts, limit) == alone
        assert logprobs(scorer, prompts[::-1], limit) == alone[::-1]
        assert logprobs(scorer, prompts[-1:], limit) == alone[-1:]
        usage = usage_of(scorer)
        assert usage["prefix_hit_tokens"] and usage["draft_tokens"]
    threads(2)
    with cramped(folder, max(map(len, prompts)) + limit + 8, **settings) as scorer:
        assert logprobs(scorer, prompts, limit) == alone
        assert usage_of(scorer)["preemptions"]


@pytest.mark.parametrize(
    ("kind", "dtype", "quantization"),
    [
        ("llama", "float32", "none"),
        ("qwen2", "float16", "none"),
        ("qwen3", "bfloat16", "none"),
        ("mistral", "bfloat16", "int8"),
        ("llama", "float16", "nf4"),
    ],
)
def test_log_probabilities(tiny, threads, kind, dtype, quantization):
    prompts = [*random_prompts([1, 3, 9, 70], shared=60), *random_prompts([2], seed=1), [7, 8] * 9]
    check_every_schedule(tiny(kind, dtype=dtype), prompts, 30, threads, quantization=quantization)


@pytest.mark.parametrize(("kind", "quantization"), [("qwen3", "none"), ("mistral", "int8")])
def test_bfloat16_arithmetic(tiny, threads, kind, quantization):
    prompts = [*random_prompts([1, 3, 9, 70], shared=60), *random_prompts([2], seed=1), [7, 8] * 9]
    settings = {"dtype": "bfloat16", "quantization": quantization}
    check_every_schedule(tiny(kind), prompts, 30, threads, **settings)


def test_a_real_decoder(saved, threads):
    prompts = [*random_prompts([2, 5, 11], shared=9), [33, 28, 216] * 4]
    check_every_schedule(f"{saved(SMOL)}/artifacts/checkpoint", prompts, 12, threads)


@pytest.mark.parametrize("settings", [{}, {"quantization": "int8"}, {"dtype": "bfloat16"}], ids=str)
def test_embeddings(saved, threads, settings):
    choose = random.Random(0)
    words = ["the", "tide", "came", "in", "over", "a", "long", "grey", "shore"]
    rows = [{"text": " ".join(choose.choices(words, k=k))} for k in (1, 2, 7, 7, 30, 90, 14)]
    folder = f"{saved(MINILM)}/artifacts/checkpoint"
    threads(1)
    with running(folder, "feature-extraction", **settings) as scorer:
        assert report_of(scorer).compiled
        alone = [answers(scorer, [row])[0] for row in rows]
    for count, tokens in ((2, 1024), (3, 40)):
        threads(count)
        with running(folder, "feature-extraction", max_batch_tokens=tokens, **settings) as scorer:
            np.testing.assert_equal(answers(scorer, rows[::-1]), alone[::-1])


def test_class_scores(tiny, threads):
    folder = tiny("bert", auto="AutoModelForSequenceClassification", num_labels=3, dtype="float16")
    rows = [{"text": "tide " * n} for n in (1, 2, 3, 9, 20)]
    threads(2)
    with running(folder, "text-classification") as scorer:
        assert answers(scorer, rows, top_k=3) == [answers(scorer, [r], top_k=3)[0] for r in rows]
