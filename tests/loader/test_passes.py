"""What a load reports, and what becomes of a change or a plan that fails its check."""

from types import SimpleNamespace

import pytest

from mlflow_stoker.loader import weights
from mlflow_stoker.loader.passes import Load, assign
from mlflow_stoker.loader.probes import Disagreement, probe
from mlflow_stoker.model_info import compat
from mlflow_stoker.model_info.checkpoint import Checkpoint, Head, Kind
from mlflow_stoker.model_info.engine_config import create_engine_config
from mlflow_stoker.settings import Settings
from tests.support.engine import report_of, running
from tests.support.families import write_far_logits


def require_same_size(actual, expected):
    if abs(actual) != abs(expected):
        raise Disagreement("it differs")


@pytest.mark.parametrize(("value", "left", "kept"), [(-1, -1, True), (2, 1, False)])
def test_a_change_is_kept_only_if_its_probe_agrees(tiny, value, left, kept):
    load = Load(create_engine_config(Checkpoint(tiny()), Head.GENERATE, Settings.of({})), {})
    model = SimpleNamespace(value=1)
    check = probe(lambda: model.value, require_same_size)
    assert not load.verify("one that does not apply", lambda: None, pytest.fail)
    assert load.verify("a change", lambda: assign(model, "value", value), check) == kept
    assert model.value == left
    assert load.rejected == ({} if kept else {"a change": "it differs"})


@pytest.mark.parametrize(
    ("family", "kind", "line"),
    [
        ("llama", Kind.DECODER, "continuous batching; plain torch"),
        ("t5", Kind.ENCODER_DECODER, "continuous batching; plain torch; a compiled graph"),
    ],
)
def test_the_ready_line_is_the_report(tiny, logs, family, kind, line):
    with running(tiny(family), backend="reference") as scorer:
        assert (report_of(scorer).kind, report_of(scorer).rejected) == (kind, {})
        assert any(each.startswith(f"Ready, with {line}. It takes ") for each in logs)


@pytest.mark.parametrize(
    "settings",
    [
        {"dtype": "bfloat16"},
        {"quantization": "int8"},
        {"dtype": "bfloat16", "backend": "reference"},
    ],
)
def test_logits_far_from_zero_pass_the_checks_in_bfloat16(tmp_path, settings):
    write_far_logits(tmp_path)
    with running(tmp_path, **{"backend": "cpu"} | settings) as scorer:
        assert (report_of(scorer).path, report_of(scorer).rejected) == ("continuous", {})


def test_planning_again_does_not_read_the_weights_again(tiny, monkeypatch):
    read, reads = weights.from_pretrained, []
    monkeypatch.setattr(compat, "looks_up_attention", lambda block: True)
    monkeypatch.setattr(
        weights, "from_pretrained", lambda *form, **how: reads.append(form) or read(*form, **how)
    )
    with running(tiny("bloom")) as scorer:
        assert (report_of(scorer).path, len(reads)) == ("generate", 1)
