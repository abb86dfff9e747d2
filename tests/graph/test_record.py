"""What becomes of a model that does something a graph cannot say, or whose graph is wrong."""

import numpy as np
import pytest
import torch
import transformers
from transformers.models.llama.modeling_llama import LlamaMLP
from transformers.models.mistral import modeling_mistral as mistral

from mlflow_stoker.graph import fuse
from mlflow_stoker.planning.footprint import Footprint
from tests.support.engine import (
    Reference,
    answers,
    greedy,
    random_prompts,
    report_of,
    runner_of,
    running,
)
from tests.support.families import write_family
from tests.support.tiny import byte_tokenizer

PROMPTS = random_prompts([3, 40, 17])
TEXTS = ["a", "Some more words", "and so on, " * 12]


def after_each_mlp(monkeypatch, change):
    forward = LlamaMLP.forward
    monkeypatch.setattr(LlamaMLP, "forward", lambda self, x: change(forward(self, x)))


def check_decoder(folder):
    with running(folder) as scorer:
        Reference(folder).check(PROMPTS, greedy(scorer, PROMPTS, 8))
        return report_of(scorer), getattr(runner_of(scorer), "graph", None)


def check_embedder(folder):
    stock = transformers.AutoModel.from_pretrained(folder)
    stock.save_pretrained(folder)
    with running(folder, "feature-extraction") as scorer, torch.inference_mode():
        ours = [row["embedding"] for row in answers(scorer, [{"text": text} for text in TEXTS])]
        rows = byte_tokenizer()(TEXTS).input_ids
        means = torch.cat([stock(torch.tensor([row]))[0].mean(1) for row in rows])
        np.testing.assert_allclose(ours, means, atol=1e-4)
        return report_of(scorer)


def test_an_unknown_operator_runs_in_torch_between_two_segments(tiny, monkeypatch, logs):
    after_each_mlp(monkeypatch, torch.atan)
    report, graph = check_decoder(tiny(num_hidden_layers=1))
    assert (report.compiled, report.in_torch, graph.segments) == (True, ("aten.atan.default",), 2)
    assert any("a compiled graph, with aten.atan.default in torch" in line for line in logs)


def test_a_wrong_graph_is_not_used(tiny, monkeypatch, logs):
    def drop_residual(uses, node):
        fused = rewrite(uses, node)
        return fused and [fused[0]._replace(inputs=fused[0].inputs[:1])]

    rewrite = fuse._residual_into_linear
    monkeypatch.setattr(fuse, "_residual_into_linear", drop_residual)
    report, graph = check_decoder(tiny())
    assert (report.path, report.compiled, graph) == ("continuous", False, None)
    assert "its results differ" in report.rejected["a graph"]
    assert any("Not using a graph" in line for line in logs)


@pytest.mark.parametrize(
    "largest",
    [
        lambda x: x.max().item(),
        lambda x: max(x.flatten().tolist()),
        lambda x: x.detach().numpy().max(),
        lambda x: 1e9 * len(x[x > 1e6]),
        lambda x: 1e9 * len(x.masked_select(x > 1e6)),
    ],
    ids=["item", "tolist", "numpy", "mask", "masked_select"],
)
def test_a_model_that_branches_on_its_input_has_no_graph(tiny, monkeypatch, largest):
    """No row of the check at load takes the other branch."""
    after_each_mlp(monkeypatch, lambda x: x / 2 if largest(x) > 1e6 else x)
    report, _ = check_decoder(tiny())
    assert not report.compiled and "depends on its input" in report.rejected["a graph"]


def test_an_embedder_whose_angles_depend_on_its_length_has_no_graph(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    write_family(tmp_path, "phi3", rope_parameters=rope, original_max_position_embeddings=64)
    with running(tmp_path, "feature-extraction") as scorer:
        assert "depends on its input" in report_of(scorer).rejected["a graph"]


@pytest.mark.parametrize("told", [False, True], ids=["only in the mask", "not in the mask"])
def test_a_window_on_which_mask_and_attention_disagree(tmp_path, monkeypatch, told):
    """It is wider than any row of the check at load."""
    write_family(tmp_path, "mistral", sliding_window=64)
    if told:
        monkeypatch.setattr(
            mistral, "create_sliding_window_causal_mask", mistral.create_causal_mask
        )
    else:
        hide_window(monkeypatch)
    assert "its masks are not" in check_embedder(tmp_path).rejected["a graph"]


def test_a_decoder_whose_window_is_only_in_its_mask(tiny, monkeypatch):
    hide_window(monkeypatch)
    report, _ = check_decoder(tiny("mistral", sliding_window=32))
    assert "sliding window" in report.rejected["continuous batching"]


def hide_window(monkeypatch):
    class Hiding:
        def get_interface(self, *names):
            attend = functions.get_interface(*names)
            return lambda *given, sliding_window, **more: attend(*given, **more)

    functions = mistral.ALL_ATTENTION_FUNCTIONS
    monkeypatch.setattr(mistral, "ALL_ATTENTION_FUNCTIONS", Hiding())


@pytest.mark.parametrize("quantization", ["none", "int8"])
def test_a_subclass_that_only_multiplies_is_packed_and_planned(tiny, quantization):
    """bitsandbytes does not quantize Falcon's."""
    with running(tiny("falcon"), quantization=quantization, dtype="float32") as scorer:
        layer = runner_of(scorer).model.transformer.h[0].mlp.dense_h_to_4h
        assert layer.matrix.unpacked().format == "float32" and report_of(scorer).compiled
        block = next(u for u in scorer.engine_config.spec.footprint.units if u.kv)
        assert (block.linear, block.copied) == (0, 0) and block.unquantized > 20 * block.other


@pytest.mark.parametrize("kind", ["deepseek_v3", "gpt_oss", "phimoe", "llama4_text"])
def test_the_plan_counts_the_matrices_that_a_graph_copies(tmp_path, monkeypatch, kind):
    def limit(spare):
        most = property(lambda self: sum(unit.copied for unit in self.units) + spare)
        monkeypatch.setattr(Footprint, "most_copied", most)

    write_family(tmp_path, kind)
    for spare in (0, -1):
        limit(spare)
        with running(tmp_path) as scorer:
            assert report_of(scorer).compiled == (spare == 0), report_of(scorer).rejected
