"""What `stoker doctor` says of GPUs, and its `--check`."""

from importlib import import_module

import pytest
import torch
from click.testing import CliRunner

from mlflow_stoker.cli import main
from mlflow_stoker.runners.decoder import DecoderRunner

doctor = import_module("mlflow_stoker.cli.doctor")
CU130 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]


def test_the_check_passes_here_and_catches_wrong_tokens(monkeypatch):
    monkeypatch.setattr(doctor, "_java", list)
    result = CliRunner().invoke(main, ["doctor", "--check"])
    assert result.exit_code == 0, result.stdout
    assert "equal the reference" in result.stdout
    assert result.stdout.count("transformers' tokens, with continuous batching") == 2

    def forgetful(runner, step, *others, logits=DecoderRunner.logits, **options):
        """Wrong only for rows that are too long for the check at load."""
        table, long = step.block_tables["full"], step.seq_lens > 512
        table[long, 1:] = table[long, :1]
        return logits(runner, step, *others, **options)

    monkeypatch.setattr(DecoderRunner, "logits", forgetful)
    failures = [finding for finding in doctor._trials() if finding.fatal]
    assert [finding.subject for finding in failures] == ["float32", "int8"]
    assert all("other tokens than transformers'" in finding.state for finding in failures)


@pytest.mark.parametrize(
    ("capability", "built", "remedy"),
    [
        ((7, 0), CU130, "cu126"),
        ((7, 0), ["sm_50", "sm_70", "sm_75"], None),
        ((8, 9), CU130, None),
        ((12, 0), ["sm_80", "sm_90a"], "newer CUDA"),
        ((12, 0), ["sm_90", "compute_90"], None),
    ],
)
def test_a_card_that_torch_was_not_built_for_is_named(monkeypatch, capability, built, remedy):
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: built)
    findings = list(doctor._check_torch_build(capability))
    assert [remedy in each.remedy and each.fatal for each in findings] == [True] * bool(remedy)


def test_what_triton_lacks_is_named(monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", "")
    assert "Install gcc" in doctor._check_triton().remedy
    monkeypatch.setattr(doctor, "find_spec", lambda name: None)
    assert "Triton is missing" in doctor._check_triton().state
