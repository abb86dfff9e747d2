import random

from hypothesis import given
from hypothesis import strategies as st

from mlflow_stoker.engine.micro_batcher import MicroBatcher, Padding
from mlflow_stoker.engine.request import Request, Sequence


def batches(rows, padding, max_rows, max_tokens):
    """`rows` are (length, max_tokens, caller)."""
    batcher = MicroBatcher(padding)
    sequences = [Sequence(id, c, Request((0,) * n, limit)) for id, (n, limit, c) in enumerate(rows)]
    for sequence in sequences:
        batcher.add(sequence)
    while batch := batcher.next_batch(max_rows, max_tokens):
        yield batch
        for span in batch:
            batcher.remove(sequences[span.id])


@given(
    st.lists(st.tuples(st.integers(1, 40), st.integers(0, 20), st.integers(0, 3)), max_size=60),
    st.integers(1, 8),
    st.integers(1, 120),
    st.booleans(),
)
def test_each_row_runs_once_within_the_limits(rows, max_rows, max_tokens, equal):
    padding = Padding(max_length=60, max_cached=150, equal_prompts=equal, equal_limits=equal)
    seen = []
    for batch in batches(rows, padding, max_rows, max_tokens):
        seen += [span.id for span in batch]
        width, steps = max(s.size for s in batch), max(s.request.max_tokens for s in batch)
        assert len(batch) <= max_rows
        assert len(batch) == 1 or len(batch) * width <= max_tokens
        assert width + steps <= 60
        assert len(batch) * (width + steps) <= 150
        assert not equal or len({rows[span.id][:2] for span in batch}) == 1
    assert sorted(seen) == list(range(len(rows)))


def test_padding_is_next_to_nothing():
    choose = random.Random(0)
    rows = [(3 + int(choose.lognormvariate(2.4, 0.5)), 0, 0) for _ in range(3000)]
    padded = sum(len(b) * max(s.size for s in b) for b in batches(rows, Padding(), 256, 1024))
    assert padded < 1.03 * sum(row[0] for row in rows)


def test_a_lone_caller_waits_for_one_batch_at_most():
    rows = [(10, 0, 0)] * 5000 + [(90, 0, 1)]
    run = batches(rows, Padding(), 64, 1024)
    assert 5000 in [span.id for span in next(run) + next(run)]
