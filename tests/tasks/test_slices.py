"""A table's plain rows reach an encoder in slices, and the others one by one."""

import numpy as np

from mlflow_stoker import InputError
from tests.support.engine import answers, running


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
