"""Every family in docs/models.md takes the path that the page says, and answers as transformers.
Those that compile are one graph, which is batch invariant."""

import re
from itertools import count

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download

import mlflow_stoker as stoker
from mlflow_stoker.backends.cpu import library
from mlflow_stoker.engine.step import EncodeBatch
from mlflow_stoker.graph import program
from tests.support.engine import (
    Reference,
    answers,
    engines_of,
    greedy,
    logprobs,
    random_prompts,
    report_of,
    runner_of,
    running,
    usage_of,
)
from tests.support.families import (
    CONTINUOUS,
    CROSS,
    ENCODER,
    FAMILIES,
    GENERATE,
    IMAGES,
    assert_as_alone,
    write_family,
)
from tests.support.images import picture, write_encoder
from tests.support.manual import DOCS
from tests.support.names import SST2
from tests.support.tiny import byte_tokenizer

PROMPTS = random_prompts([3, 20], shared=18) + random_prompts([1], seed=1)
LIMITS = {"max_batch_tokens": 15, "max_sequences": 3}


def on(path):
    return [kind for kind, family in FAMILIES.items() if family.path == path]


def preempt_at(scorer, step):
    """That step has room for one row."""
    scheduler, steps = engines_of(scorer)[0]._scheduler, count(1)
    next_batch = scheduler.next_batch
    scheduler.next_batch = lambda rows, tokens: next_batch(
        1 if next(steps) == step else rows, tokens
    )


@pytest.fixture
def threads(monkeypatch):
    """Sets how many the kernels use, in any engine and on any number of cores."""

    def use(count):
        for module in (library, program):
            monkeypatch.setattr(module, "usable_threads", lambda: count)

    return use


def assert_one_graph(scorer):
    report = report_of(scorer)
    assert (report.compiled, report.in_torch, report.rejected) == (True, (), {})
    graph = runner_of(scorer).graph
    assert getattr(graph, "_executor", graph).segments == 1


def assert_batch_invariant(scorer, threads, together):
    threads(1)
    engines_of(scorer)[0]._scheduler._cache._prefix_cache = False
    assert [logprobs(scorer, [prompt], 7)[0] for prompt in PROMPTS] == together


SEQ2SEQ = [kind for kind in on(CONTINUOUS) if FAMILIES[kind].caches == CROSS]


@pytest.mark.parametrize("kind", SEQ2SEQ)
def test_an_encoder_decoder_with_preemption_and_a_shared_source(tmp_path, threads, kind):
    model = type(write_family(tmp_path, kind)).from_pretrained(tmp_path)  # sinusoids are not saved
    prompts = [*PROMPTS, PROMPTS[1], *random_prompts([200])]
    planned = stoker.plan(tmp_path, **LIMITS).devices[0]
    with running(tmp_path, **LIMITS) as scorer:
        assert_one_graph(scorer)
        assert scorer.plan.devices[0].kv_cache == planned.kv_cache
        preempt_at(scorer, 6)
        threads(3)
        assert_as_alone(model, prompts, together := logprobs(scorer, prompts, 7))
        assert usage_of(scorer)["preemptions"] and not usage_of(scorer)["retries"]
        assert_batch_invariant(scorer, threads, together[:3])


@pytest.mark.parametrize("kind", ["bart", "t5"])
def test_guards_against_overflow_in_float16_do_not_cost_the_graph(tmp_path, kind):
    write_family(tmp_path, kind)
    with running(tmp_path, dtype="float16") as scorer:
        assert (report_of(scorer).path, report_of(scorer).rejected) == ("continuous", {})
        Reference(tmp_path).check(PROMPTS, greedy(scorer, PROMPTS, 5), tie=0.1)


@pytest.mark.parametrize("kind", [kind for kind in on(CONTINUOUS) if kind not in SEQ2SEQ])
def test_unequal_rows_in_chunks_with_preemption(tmp_path, threads, kind):
    model = write_family(tmp_path, kind)
    planned = stoker.plan(tmp_path, **LIMITS).devices[0]
    with running(tmp_path, **LIMITS) as scorer:
        assert_one_graph(scorer)
        kinds = ", ".join(sorted({layer.kind for layer in scorer.engine_config.spec.layers}))
        assert (report_of(scorer).path, kinds) == ("continuous", FAMILIES[kind].caches)
        (held,) = scorer.plan.devices
        assert (held.kv_cache, held.state) == (planned.kv_cache, planned.state)
        assert bool(scorer.plan.window_tokens) == ("sliding" in kinds)
        preempt_at(scorer, 6)
        threads(3)
        assert_as_alone(model, PROMPTS, together := logprobs(scorer, PROMPTS, 7))
        usage = usage_of(scorer)
        assert usage["preemptions"] and usage["prefix_hit_tokens"] and not usage["retries"]
        assert_batch_invariant(scorer, threads, together)
        scratch = runner_of(scorer).graph._buffers.scratch_width * scorer.plan.max_batch_tokens
        assert 4 * scratch <= held.activations


@pytest.mark.parametrize("kind", ["deepseek_v3", "gemma3_text", "gpt_oss", "qwen3_next"])
def test_a_row_is_batch_invariant_in_bfloat16(tmp_path, threads, kind):
    write_family(tmp_path, kind)
    with running(tmp_path, dtype="bfloat16", **LIMITS) as scorer:
        assert_one_graph(scorer)
        threads(3)
        assert_batch_invariant(scorer, threads, logprobs(scorer, PROMPTS, 7))


@pytest.mark.parametrize("kind", on(GENERATE))
def test_unequal_rows_through_generate(tmp_path, kind):
    write_family(tmp_path, kind)
    with running(tmp_path) as scorer:
        assert report_of(scorer).path == "generate"
        Reference(tmp_path).check(PROMPTS, greedy(scorer, PROMPTS, [4, 2, 3]))


def run_encoder(scorer, threads, rows):
    """The rows' results, which are the same to the bit together and alone."""
    assert_one_graph(scorer)
    execute = runner_of(scorer).execute
    threads(3)
    together = execute(EncodeBatch.of(rows)).values
    threads(1)
    np.testing.assert_array_equal([execute(EncodeBatch.of([r])).values[0] for r in rows], together)
    return together


def rows_up_to(context):
    """One has the padding token inside it, and one at its end."""
    rows = random_prompts([2, 15, 41, context, 130])
    rows[2][20] = rows[1][-1] = 0
    return rows


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, {}) for kind in on(ENCODER)),
        ("modernbert", {"classifier_pooling": "mean"}),
        ("qwen3", {}),  # a decoder reads the last token that is not padding
        ("gpt2", {}),  # it would add an embedding for a token type of 0
        ("mixtral", {"pad_token_id": None}),
    ],
    ids=str,
)
def test_unequal_rows_through_an_encoder(tmp_path, threads, kind, options):
    model = write_family(tmp_path, kind, classifies=True, **options)
    texts = ["a", "Some more words", "and so on, " * 4]
    with running(tmp_path, "text-classification") as scorer, torch.inference_mode():
        assert report_of(scorer).path == "encode"
        together = answers(scorer, [{"text": text} for text in texts])
        rows = (torch.tensor([ids]) for ids in byte_tokenizer()(texts).input_ids)
        alone = [float(model(row).logits.softmax(-1).max()) for row in rows]
        assert [row["score"] for row in together] == pytest.approx(alone, abs=1e-4)
        rows = rows_up_to(scorer.plan.max_context)
        logits = torch.cat([model(torch.tensor([row])).logits for row in rows])
        np.testing.assert_allclose(run_encoder(scorer, threads, rows), logits, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        *((kind, "float32") for kind in ("deberta-v2", "modernbert", "mpnet", "roberta", "qwen3")),
        *((kind, "bfloat16") for kind in ("deberta-v2", "modernbert", "mpnet")),
    ],
)
def test_embeddings_of_rows_up_to_the_full_context(tmp_path, threads, kind, dtype):
    body = write_family(tmp_path, kind, classifies=True).base_model
    body.save_pretrained(tmp_path)
    with running(tmp_path, "feature-extraction", dtype=dtype) as scorer, torch.inference_mode():
        rows = rows_up_to(scorer.plan.max_context)
        means = torch.cat([body(torch.tensor([row]))[0].mean(1) for row in rows])
        tolerance = 1e-4 if dtype == "float32" else 0.1
        np.testing.assert_allclose(run_encoder(scorer, threads, rows), means, atol=tolerance)


@pytest.mark.parametrize(
    ("kind", "embeds", "dtype"),
    [
        *((kind, True, "float32") for kind in on(IMAGES)),
        *((kind, False, "float32") for kind in on(IMAGES)),
        ("vit", False, "bfloat16"),
    ],
)
def test_images_through_an_encoder(tmp_path, threads, kind, embeds, dtype):
    auto = "AutoModel" if embeds else "AutoModelForImageClassification"
    stock = getattr(transformers, auto).from_pretrained(write_encoder(tmp_path, kind, auto))
    processor = transformers.AutoImageProcessor.from_pretrained(tmp_path)
    pixels = processor([picture(seed) for seed in range(5)], return_tensors="pt").pixel_values
    images = [{"pixel_values": each.numpy()} for each in pixels.split(1)]
    task = "image-feature-extraction" if embeds else "image-classification"
    with running(tmp_path, task, dtype=dtype) as scorer, torch.inference_mode():
        assert_one_graph(scorer)
        threads(3)
        together = runner_of(scorer).forward(images)
        threads(1)
        assert torch.equal(torch.cat([runner_of(scorer).forward([x]) for x in images]), together)
        output = getattr(stock, "get_image_features", stock)(pixel_values=pixels)
    expected = output.pooler_output if embeds else output.logits
    torch.testing.assert_close(together, expected, atol=1e-4 if dtype == "float32" else 0.1, rtol=0)


def test_the_manuals_table_is_this_list():
    groups = {}
    for kind, family in FAMILIES.items():
        groups.setdefault((family.path, family.caches), []).append(f"{family.title} (`{kind}`)")
    lines = ["| Path | Kinds of layer | Families (`model_type`) |", "| --- " * 3 + "|"]
    lines += (f"| {path} | {caches} | {'; '.join(kin)} |" for (path, caches), kin in groups.items())
    page = DOCS / "models.md"
    text = page.read_text()
    wanted = re.sub(r"^\| Path \| Kinds.*\n(\|.*\n)*", "\n".join([*lines, ""]), text, flags=re.M)
    assert "\n".join(lines) in wanted
    if text != wanted:
        page.write_text(wanted)
        pytest.fail("The table in docs/models.md was out of date, and has been rewritten.")


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"dtype": "bfloat16"}, {"quantization": "int8"}], ids=str)
def test_a_classifier_that_is_undecided_on_a_probe_keeps_its_graph(settings):
    folder = snapshot_download(
        SST2, allow_patterns=["config.json", "*.safetensors", "vocab.txt", "tokenizer_config.json"]
    )
    with running(folder, "text-classification", **settings) as scorer:
        assert report_of(scorer).compiled
