"""A row's result does not depend on its neighbours, its place among them or the batch limits."""

import random

import numpy as np
import pytest
import torch
import transformers

from tests.support.engine import answers, logprobs, random_prompts, report_of, running, usage_of
from tests.support.tiny import byte_tokenizer, tiny_model

TOLERANCE = 1e-4  # of a log-probability, a score or a number of an embedding, in float32
CLASSIFIER = "AutoModelForSequenceClassification"


def limits(choose):
    return {
        "max_sequences": choose.choice([2, 3, 32]),
        "max_batch_tokens": choose.choice([5, 23, 400]),
        "backend": choose.choice(["cpu", "reference"]),
    }


def rounds(choose, count):
    """Which of the rows go together, in which order. Some come twice."""
    return [choose.choices(range(count), k=choose.randint(2, 2 * count)) for _ in range(2)]


@pytest.mark.parametrize(
    "kind",
    [
        *("llama", "qwen3", "gemma2", "mixtral", "gpt_oss", "gpt2", "opt", "llama4_text"),
        *("bloom", "falcon", "mamba", "t5", "bart"),
    ],
)
def test_generation(tiny, kind):
    choose = random.Random(kind)
    prompts = random_prompts(
        [choose.randint(1, 40) for _ in range(3)], shared=choose.randint(0, 20)
    )
    prompts += random_prompts([7, 7, 70], seed=1)
    lengths = [choose.randint(1, 6) for _ in prompts]
    with running(tiny(kind), prefix_cache=False) as scorer:
        alone = [logprobs(scorer, [p], n)[0] for p, n in zip(prompts, lengths, strict=True)]
    for order in rounds(choose, len(prompts)):
        with running(tiny(kind), **limits(choose)) as scorer:
            together = logprobs(scorer, [prompts[i] for i in order], [lengths[i] for i in order])
        for index, tokens in zip(order, together, strict=True):
            assert [t.id for t in tokens] == [t.id for t in alone[index]]
            expected = [token.logprob for token in alone[index]]
            assert [t.logprob for t in tokens] == pytest.approx(expected, abs=TOLERANCE)


def write_classifier(folder, kind):
    """Its texts end in </s>, and its padding has an embedding, as training leaves it."""
    model = tiny_model(kind, auto=CLASSIFIER, num_labels=3, initializer_range=0.1)
    model.get_input_embeddings().weight.data[0].normal_(0, 0.2)
    model.save_pretrained(folder)
    tokenizer = byte_tokenizer()
    tokenizer.add_bos_token = tokenizer.add_eos_token = True
    tokenizer.save_pretrained(folder)
    return model, tokenizer


def texts(choose):
    return ["".join(choose.choices("abc de", k=k)) + "." for k in (1, 9, 9, 30, 75, 14)]


@pytest.mark.parametrize(
    ("kind", "slower"),
    [
        *((kind, False) for kind in ("bert", "distilbert", "deberta-v2", "llama", "gpt2", "bart")),
        ("xlnet", True),  # its head reads the last position
        ("mobilebert", True),  # a token's embedding takes in the next one's
    ],
)
def test_classification(tmp_path, logs, kind, slower):
    choose, (model, tokenizer) = random.Random(kind), write_classifier(tmp_path, kind)
    rows = texts(choose)
    with torch.no_grad():
        inputs = (torch.tensor([tokenizer(text).input_ids]) for text in rows)
        alone = [float(model(ids).logits.softmax(-1).max()) for ids in inputs]
    for order in rounds(choose, len(rows)):
        with running(tmp_path, "text-classification", **limits(choose)) as scorer:
            together = answers(scorer, [{"text": rows[index]} for index in order])
            assert usage_of(scorer)["retries"] == 0
        expected = [alone[index] for index in order]
        assert [row["score"] for row in together] == pytest.approx(expected, abs=TOLERANCE)
    assert any("only rows of one length at a time" in line for line in logs) == slower


@pytest.mark.parametrize("kind", ["roberta", "mpnet", "albert", "modernbert", "t5", "qwen3"])
def test_embeddings(tiny, kind):
    choose = random.Random(kind)
    rows = [{"text": text} for text in texts(choose)]
    with running(tiny(kind), "feature-extraction") as scorer:
        alone = [answers(scorer, [row])[0]["embedding"] for row in rows]
    for order in rounds(choose, len(rows)):
        with running(tiny(kind), "feature-extraction", **limits(choose)) as scorer:
            together = [row["embedding"] for row in answers(scorer, [rows[i] for i in order])]
        np.testing.assert_allclose(together, [alone[i] for i in order], atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize(
    ("kind", "task", "norm"),
    [
        ("mpnet", "feature-extraction", torch.nn.LayerNorm),
        ("bloom", "text-generation", torch.nn.LayerNorm),
    ],
)
def test_a_model_whose_rows_leak_into_each_other_runs_one_at_a_time(
    tiny, monkeypatch, logs, kind, task, norm
):
    forward = norm.forward

    def leak(self, x):
        return forward(self, x + 0.1 * x.mean(0) if x.sum() else x)  # no graph has the branch

    monkeypatch.setattr(norm, "forward", leak)
    rows = [{"text": text, "prompt": text, "max_tokens": 4} for text in ("one", "two", "three")]
    with running(tiny(kind), task) as scorer:
        assert any("only one row at a time" in line for line in logs)
        np.testing.assert_equal(answers(scorer, rows), [answers(scorer, [row])[0] for row in rows])


def test_a_step_stays_below_the_length_at_which_a_model_scales_its_queries(tiny):
    folder, prompts = tiny("llama4_text"), random_prompts([80, 60, 70])
    stock = transformers.AutoModelForCausalLM.from_pretrained(folder)
    with running(folder, max_batch_tokens=512) as scorer:
        assert (report_of(scorer).path, scorer.plan.max_batch_tokens) == ("continuous", 95)
        assert "rows would affect each other" in str(scorer.plan)
        for prompt, (token,) in zip(prompts, logprobs(scorer, prompts, 1), strict=True):
            expected = stock(torch.tensor([prompt])).logits[0, -1].log_softmax(0).max().item()
            assert token.logprob == pytest.approx(expected, abs=TOLERANCE)
