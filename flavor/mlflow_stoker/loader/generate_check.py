"""Shows, on the user's own model, that in `generate` a row beside others gives what it gives
alone. Some recurrent models, for one, cannot ignore padding."""

import numpy as np
import torch
from torch import Tensor

from ..engine.batch import Span
from ..engine.request import Request, Sampling
from ..model_info.spec import Inputs
from ..runners.hf_generate import GenerateRunner
from .verify import Batching, random_rows, require_close_logits, step_of, widest_batching

_LENGTHS = (5, 5, 13, 2)
_STEPS = 3  # the prompt, and two that read the cache


def generate_batching(
    runner: GenerateRunner, inputs: Inputs, special: list[int], dtype: torch.dtype
) -> Batching:
    rows = random_rows(inputs, [length + _STEPS for length in _LENGTHS], avoid=special)
    sampling = Sampling(logprobs=2**31)
    requests = [Request(tuple(row[:-_STEPS]), _STEPS + 1, sampling) for row in rows]

    def logprobs(chosen: list[int]) -> Tensor:
        """[steps, rows, vocabulary]. Each row is fed its own made-up tokens."""
        steps = []
        for step in range(_STEPS):
            ends = {id: _LENGTHS[id] + step for id in chosen}
            output = runner.execute(
                step_of(
                    Span(id, requests[id], rows[id][:end], end - 1 if step else 0, end, [])
                    for id, end in ends.items()
                )
            )
            steps.append(np.take_along_axis(output.top_logprobs, output.top_tokens.argsort(1), 1))
        return torch.from_numpy(np.stack(steps)).nan_to_num(torch.nan, neginf=0)  # banned tokens

    alone = [logprobs([id]) for id in range(len(rows))]

    def compare(chosen: list[int]) -> None:
        expected = torch.cat([alone[id] for id in chosen], 1)
        together = logprobs(chosen)
        require_close_logits(together.flatten(0, 1), expected.flatten(0, 1), runner.model, dtype)

    return widest_batching(compare)
