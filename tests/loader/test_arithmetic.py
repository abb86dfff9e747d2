"""A model that overflows float16 is planned again or refused, and each is held to the rounding of
the type in which it really computes."""

import math
from dataclasses import replace

import pytest
import transformers

from mlflow_stoker import CheckpointError, DoesNotFitError, SettingsError
from mlflow_stoker.loader import decoder_passes
from mlflow_stoker.model_info import engine_config
from mlflow_stoker.planning import planner
from tests.support import planning
from tests.support.audio import write_ctc, write_whisper
from tests.support.engine import Reference, answers, greedy, random_prompts, report_of, running
from tests.support.images import write_encoder
from tests.support.ranks import ForkedRanks
from tests.support.tiny import enlarged
from tests.support.vision_language import write_vision_language

PROMPTS = random_prompts([3, 9])
REFUSAL = "pass the largest float16.*Leave `dtype` out, or set it to 'float32'"


@pytest.fixture
def as_on_a_t4(monkeypatch):
    """The CPU computes, in the type that would be chosen for a card without bfloat16."""
    choose, t4 = planner.choose_precision, planning.host(15, bfloat16=False)

    def precision(footprint, hardware, settings, **options):
        own = settings.model_copy(update={"backend": "reference"})
        return choose(footprint, t4, own, **options)

    monkeypatch.setattr(planner, "choose_precision", precision)


@pytest.fixture
def gemma(tiny, tmp_path):
    return enlarged(tiny("gemma3_text", hidden_size=64), tmp_path / "model", "mlp.down_proj")


@pytest.mark.parametrize(
    ("kind", "name"), [("gemma3_text", "down_proj"), ("bloom", "4h_to_h"), ("bart", "fc2")]
)
def test_a_model_that_overflows_is_planned_again(tiny, tmp_path, as_on_a_t4, kind, name):
    with running(tiny(kind, dtype="bfloat16")) as scorer:
        assert scorer.plan.dtype == "float16"
        path = report_of(scorer).path
    with running(folder := enlarged(tiny(kind), tmp_path / "model", name)) as scorer:
        assert (scorer.plan.dtype, report_of(scorer).path) == ("float32", path)
        assert "overflows float16, so float32 is used" in str(scorer.plan)
        assert name in report_of(scorer).rejected["float16"]
        Reference(folder).check(PROMPTS, greedy(scorer, PROMPTS, 4))


def test_an_encoder_that_overflows_is_planned_again(tiny, tmp_path, as_on_a_t4):
    folder, vectors = enlarged(tiny("bert"), tmp_path / "model", "output.dense"), []
    for dtype in ("auto", "float32"):
        with running(folder, "feature-extraction", dtype=dtype) as scorer:
            vectors.append(answers(scorer, [{"text": "cat"}])[0]["embedding"].tolist())
    assert vectors[0] == vectors[1]


@pytest.mark.parametrize("quantization", ["int8", "nf4"])
def test_quantized_weights_are_kept(gemma, as_on_a_t4, quantization):
    tokens = []
    for dtype in ("auto", "float32"):
        with running(gemma, dtype=dtype, quantization=quantization) as scorer:
            assert (scorer.plan.dtype, scorer.plan.quantization) == ("float32", quantization)
            tokens.append(greedy(scorer, PROMPTS, 4))
    assert tokens[0] == tokens[1]


def test_ranks_are_planned_again_and_stay_ranks(gemma, as_on_a_t4, monkeypatch, tmp_path):
    ForkedRanks(monkeypatch, tmp_path)
    with running(gemma, tensor_parallel=2) as scorer:
        assert (scorer.plan.dtype, report_of(scorer).ranks) == ("float32", 2)
        Reference(gemma).check(PROMPTS, greedy(scorer, PROMPTS, 4))


@pytest.mark.parametrize(
    ("write", "task", "name"),
    [
        (write_encoder, "image-classification", "dense"),
        (write_ctc, "automatic-speech-recognition", "output_dense"),
        (write_whisper, "automatic-speech-recognition", "encoder.layers.0.fc2"),
        (write_whisper, "automatic-speech-recognition", "decoder.layers.0.fc2"),
        (lambda folder: write_vision_language(folder, "llava"), "text-generation", "mlp.fc2"),
    ],
    ids=["image", "ctc", "whisper's encoder", "whisper's decoder", "vision tower"],
)
def test_float16_is_refused_if_it_was_asked_for(tmp_path, write, task, name):
    (source := tmp_path / "source").mkdir()
    write(source)
    with running(source, task, dtype="float16") as scorer:
        assert scorer.plan.dtype == "float16"
    folder = enlarged(source, tmp_path / "model", name, 1e7)
    with pytest.raises(SettingsError, match=REFUSAL), running(folder, task, dtype="float16"):
        pass


def test_a_draft_model_that_overflows_is_refused(tiny, gemma):
    with (
        pytest.raises(SettingsError, match=r"`draft_model` cannot be used: .*largest float16"),
        running(tiny(), dtype="float16", draft_model=str(gemma)),
    ):
        pass


def test_damaged_weights_are_not_taken_for_an_overflow(tiny, tmp_path, as_on_a_t4):
    folder = enlarged(tiny(), tmp_path / "model", "down_proj", math.nan)
    with pytest.raises(CheckpointError, match=r"may be damaged.*down_proj"), running(folder):
        pass


def test_a_model_that_no_longer_fits_says_why(gemma, as_on_a_t4, monkeypatch):
    make = engine_config.make_plan

    def cramped(footprint, hardware, settings):
        return make(
            footprint, replace(hardware, cpu_free=2**30 >> 9 * footprint.overflows), settings
        )

    monkeypatch.setattr(engine_config, "make_plan", cramped)
    with pytest.raises(DoesNotFitError, match="ruled out float16, as its numbers"), running(gemma):
        pass


def test_the_wider_type_is_bfloat16_on_cards_that_have_it_and_float16_is_not_advised():
    model = replace(planning.model(), dtype="float16", overflows=True)
    assert planning.plan(model, planning.host(15)).dtype == "bfloat16"
    for overflows in (False, True):
        card = planning.host(3.5, bfloat16=False)
        plan = planning.plan(replace(model, overflows=overflows), card, dtype="float32")
        assert any("dtype" in each.settings for each in plan.suggestions) != overflows


@pytest.mark.parametrize(("kept", "path"), [(False, "continuous"), (True, "generate")])
def test_a_model_that_keeps_to_float32_is_held_to_its_rounding(tiny, monkeypatch, kept, path):
    """An error of 1% is rounding in bfloat16, and a fault in float32."""
    logits = decoder_passes.probe_logits

    def faulty(*given, **options):
        exact = logits(*given, **options).float()
        return exact + 0.01 * exact.roll(1, -1)

    monkeypatch.setattr(decoder_passes, "probe_logits", faulty)
    if kept:
        names = ["model", "lm_head"]
        monkeypatch.setattr(transformers.LlamaForCausalLM, "_keep_in_fp32_modules_strict", names)
    with running(tiny(), dtype="bfloat16", backend="reference") as scorer:
        assert report_of(scorer).path == path
        assert scorer.plan.dtype == "bfloat16"
