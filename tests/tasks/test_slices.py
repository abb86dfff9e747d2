"""A table's plain rows and a request's inputs reach an encoder in slices."""

import numpy as np
import pytest

from mlflow_stoker import EngineError, InputError
from tests.support import faults
from tests.support.engine import answers, running
from tests.support.internals import begin_request


def test_a_row_of_a_slice_gets_what_it_gets_by_itself(tiny):
    texts = [f"row {number} {'ab' * (number % 7)}" for number in range(600)]
    texts[3], texts[70], texts[520], texts[599] = "long " * 30, " ", 7, "long " * 3000
    rows = [{"text": text} for text in texts]
    with running(tiny("bert"), "feature-extraction", max_context=40) as scorer:
        together = answers(scorer, rows)
        chosen = [0, 3, 64, 511, 512, 598, 599]
        alone = answers(scorer, [{"cell": texts[at]} for at in chosen], template="{cell}")
    assert [at for at, own in enumerate(together) if isinstance(own, InputError)] == [70, 520]
    assert [together[at]["truncated"] for at in chosen] == [at in (3, 599) for at in chosen]
    for at, own in zip(chosen, alone, strict=True):
        assert together[at].keys() == own.keys()
        np.testing.assert_allclose(together[at]["embedding"], own["embedding"], atol=1e-5)


def test_a_request_goes_in_slices_and_fails_with_any_of_its_inputs(tiny, monkeypatch):
    faults.inject(monkeypatch.setattr)
    texts = [f"row {number} {'ab' * (number % 7)}" for number in range(150)]
    with running(tiny("bert"), "llm/v1/embeddings", max_context=40) as scorer:
        jobs = begin_request(scorer, "/v1/embeddings", {"input": texts}).jobs
        whole, spoiled, *alone = answers(
            scorer, [{"input": each} for each in (texts, [*texts, faults.RAISES], *texts[::49])]
        )
    assert [job.rows for job in jobs] == [64, 64, 22]
    assert isinstance(spoiled, EngineError) and "injected" in str(spoiled)
    for item, own in zip(whole["data"][::49], alone, strict=True):
        assert item["embedding"] == pytest.approx(own["data"][0]["embedding"], abs=1e-5)
