"""Every family in docs/models.md takes the path that the page says, and answers as transformers."""

import re
from itertools import count

import pytest
import torch

import mlflow_stoker as stoker
from tests.support.engine import (
    Reference,
    answers,
    engines_of,
    greedy,
    logprobs,
    random_prompts,
    report_of,
    running,
    usage_of,
)
from tests.support.families import (
    CONTINUOUS,
    ENCODER,
    FAMILIES,
    GENERATE,
    assert_as_alone,
    write_family,
)
from tests.support.manual import DOCS
from tests.support.tiny import byte_tokenizer

PROMPTS = random_prompts([3, 20], shared=18) + random_prompts([1], seed=1)


def on(path):
    return [kind for kind, family in FAMILIES.items() if family.path == path]


def preempt_at(scorer, step):
    """That step has room for one row."""
    scheduler, steps = engines_of(scorer)[0]._scheduler, count(1)
    next_batch = scheduler.next_batch
    scheduler.next_batch = lambda rows, tokens: next_batch(
        1 if next(steps) == step else rows, tokens
    )


@pytest.mark.parametrize("kind", on(CONTINUOUS))
def test_unequal_rows_in_chunks_with_preemption(tmp_path, kind):
    model, limits = write_family(tmp_path, kind), {"max_batch_tokens": 15, "max_sequences": 3}
    planned = stoker.plan(tmp_path, **limits).devices[0]
    with running(tmp_path, **limits) as scorer:
        kinds = ", ".join(sorted({layer.kind for layer in scorer.engine_config.spec.layers}))
        assert (report_of(scorer).path, kinds) == ("continuous", FAMILIES[kind].caches)
        (held,) = scorer.plan.devices
        assert (held.kv_cache, held.state) == (planned.kv_cache, planned.state)
        assert bool(scorer.plan.window_tokens) == ("sliding" in kinds)
        preempt_at(scorer, 6)
        assert_as_alone(model, PROMPTS, logprobs(scorer, PROMPTS, 7))
        usage = usage_of(scorer)
        assert usage["preemptions"] and usage["prefix_hit_tokens"] and not usage["retries"]


@pytest.mark.parametrize("kind", on(GENERATE))
def test_unequal_rows_through_generate(tmp_path, kind):
    write_family(tmp_path, kind)
    with running(tmp_path) as scorer:
        assert report_of(scorer).path == "generate"
        Reference(tmp_path).check(PROMPTS, greedy(scorer, PROMPTS, [4, 2, 3]))


@pytest.mark.parametrize("kind", on(ENCODER))
def test_unequal_rows_through_an_encoder(tmp_path, kind):
    model, texts = write_family(tmp_path, kind), ["a", "Some more words", "and so on, " * 4]
    with running(tmp_path, "text-classification") as scorer, torch.inference_mode():
        assert report_of(scorer).path == "encode"
        together = answers(scorer, [{"text": text} for text in texts])
        rows = (torch.tensor([ids]) for ids in byte_tokenizer()(texts).input_ids)
        alone = [float(model(row).logits.softmax(-1).max()) for row in rows]
    assert [row["score"] for row in together] == pytest.approx(alone, abs=1e-4)


def test_the_manuals_table_is_this_list():
    lines = ["| Family | `model_type` | Path | Kinds of layer |", "| --- | --- | --- | --- |"]
    lines += (
        f"| {family.title} | `{kind}` | {family.path} | {family.caches} |"
        for kind, family in FAMILIES.items()
    )
    page = DOCS / "models.md"
    text = page.read_text()
    wanted = re.sub(r"^\| Family \|.*\n(\|.*\n)*", "\n".join([*lines, ""]), text, flags=re.M)
    assert "\n".join(lines) in wanted
    if text != wanted:
        page.write_text(wanted)
        pytest.fail("The table in docs/models.md was out of date, and has been rewritten.")
