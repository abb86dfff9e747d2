"""A runner needs nothing but a step's arrays, so it can be in another process."""

import multiprocessing

import numpy as np
import pytest

from tests.support.engine import answers, engines_of, running
from tests.support.processes import Forked
from tests.support.remote import Remote, serve


@pytest.mark.parametrize(
    ("kind", "task"),
    [("llama", "text-generation"), ("t5", "text-generation"), ("bert", "feature-extraction")],
)
def test_an_engine_drives_a_runner_in_another_process(tiny, tmp_path, kind, task):
    rows = [{"text": text, "prompt": text} for text in ("abcabcabc", "a longer row", "abcabcabc")]
    calls = [{}]
    if task == "text-generation":
        sampled = {"temperature": 0.8, "top_p": 0.9, "seed": 1, "repetition_penalty": 1.3}
        calls = [{"max_tokens": 9} | more for more in ({}, sampled, {"json_schema": {"enum": [1]}})]
    ours, theirs = multiprocessing.Pipe()
    with running(tiny(kind), task) as scorer:
        child = Forked(serve, tiny(kind), scorer.task.head, theirs, log=tmp_path / "log")
        expected = [answers(scorer, rows, **params) for params in calls]
    with running(tiny(kind), task) as scorer:
        engines_of(scorer)[0]._runner = remote = Remote(ours)
        np.testing.assert_equal([answers(scorer, rows, **params) for params in calls], expected)
    ours.send_bytes(b"")
    assert remote.steps and child.wait() == 0
