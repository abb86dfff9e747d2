"""Shows, on the user's own encoder, that a row beside others gives what it gives alone."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ..backends.backend import Backend
from ..engine.batch import Span
from ..engine.request import Request
from ..layers.fusing import fuse_encoder
from ..model_info.spec import ModelSpec
from ..runners.encoder import EncoderRunner
from .verify import (
    Batching,
    passes,
    random_rows,
    require_close,
    step_of,
    tolerance_for,
    widest_batching,
)

_LENGTHS = (7, 7, 23, 2)  # without special tokens


def framed(tokenizer: PreTrainedTokenizerBase, tokens: Sequence[int], limit: int) -> list[int]:
    """With the special tokens that a text has around it, for which some heads look."""
    encoded = tokenizer("a", return_special_tokens_mask=True)
    ids, special = encoded.input_ids, encoded.special_tokens_mask
    start = special.index(0) if 0 in special else len(ids) // 2
    after = [id for id, is_special in zip(ids[start:], special[start:], strict=True) if is_special]
    return [*ids[:start], *tokens[: max(1, limit - start - len(after))], *after]


class EncoderCheck:
    def __init__(
        self,
        runner: EncoderRunner,
        spec: ModelSpec,
        tokenizer: PreTrainedTokenizerBase,
        max_context: int,
        dtype: torch.dtype,
    ) -> None:
        self._runner, self._spec = runner, spec
        rows = random_rows(spec.inputs, _LENGTHS, avoid=tokenizer.all_special_ids)
        self._rows = [framed(tokenizer, row, max_context) for row in rows]
        self._tolerance = tolerance_for(runner.model, dtype, in_float32=1e-4)
        self._alone = [self._run([row]) for row in range(len(rows))]

    def fuse(self, backend: Backend) -> bool:
        if undo := fuse_encoder(self._runner.model, self._spec, backend):
            self._runner.fused = True
            if not passes("fused blocks", lambda: self._compare([0, 1, 2, 3])):
                undo()
                self._runner.fused = False
        return self._runner.fused

    def batching(self) -> Batching:
        return Batching.PADDED if self._runner.fused else widest_batching(self._compare)

    def _compare(self, rows: list[int]) -> None:
        outputs, hidden_states = self._run(rows)
        expected = torch.cat([self._alone[row][0] for row in rows])
        require_close(outputs.view(1, -1), expected.view(1, -1), self._tolerance)
        alone = [own for row in rows if (own := self._alone[row][1]) is not None]
        if hidden_states is not None and len(alone) == len(rows):
            require_close(hidden_states, torch.cat(alone), self._tolerance)

    def _run(self, rows: list[int]) -> tuple[Tensor, Tensor | None]:
        """The results, and the states of the real tokens. A head that is sure of itself hides a
        difference that the states show."""
        own = [self._rows[row] for row in rows]
        step = step_of(
            Span(id, Request(tuple(row)), row, 0, len(row), []) for id, row in enumerate(own)
        )
        seen: list[Tensor] = []
        body = self._runner.model.base_model
        with body.register_forward_hook(lambda _, __, output: seen.append(output[0])):
            outputs = torch.from_numpy(self._runner.execute(step).values)
        if not seen or seen[0].shape[:2] != (len(step.seq_lens), step.seq_lens.max()):
            return outputs, None
        return outputs, torch.cat([row[:n] for row, n in zip(seen[0], step.seq_lens, strict=True)])
