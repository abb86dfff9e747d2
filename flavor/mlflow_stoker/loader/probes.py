"""Probes for the checks at load: made-up rows, and how closely their results must agree."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import Tensor, nn

from ..devices.context import require_context
from ..devices.memory import memory_errors
from ..engine.batch import Span
from ..engine.flatten import FlatBatch
from ..engine.request import Sampling
from ..engine.step import StepInput
from ..errors import describe
from ..layers.linear import Linear, answer_in_float32
from ..model_info import compat
from ..model_info.moe import expert_matrices
from ..model_info.spec import Inputs

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_COARSE = 0.04  # rounding to such steps would take a fifth of what a check allows
ANY_TOKEN = 5  # an ordinary id
WARM_UP_SAMPLING = Sampling(temperature=1.0, top_k=8)

Check = Callable[[], object]  # it raises if the model is wrong
_Result = TypeVar("_Result")


class Disagreement(Exception):
    pass


class Overflow(Exception):
    """The model cannot be computed in float16."""


def probe(run: Callable[[], _Result], compare: Callable[[_Result, _Result], None]) -> Check:
    """Runs the model as it is now. The check runs it again, and compares new with old."""
    expected = run()
    return lambda: compare(run(), expected)


def failure_of(check: Check, fatal: type[Exception] = MemoryError) -> str | None:
    """Why a check fails, or None if it passes. A lack of memory, an overflow and a lost device are
    no verdicts, and are raised."""
    try:
        with memory_errors():
            check()
    except (MemoryError, Overflow, fatal):
        raise
    except Exception as error:
        require_context()
        return cause_of(error)
    return None


def cause_of(error: Exception) -> str:
    return str(error) if isinstance(error, Disagreement) else describe(error)


def require_recordable(model: nn.Module) -> None:
    if "meta" in {weight.device.type for weight in model.parameters()}:
        raise Disagreement("some of its weights are offloaded")
    # For a few tokens it copies each one's experts, which a graph would then do for thousands.
    if any(map(expert_matrices, model.modules())):
        raise Disagreement("transformers chooses how to run its experts at each step")


def random_rows(
    inputs: Inputs, lengths: Iterable[int], *, avoid: Sequence[int] = ()
) -> list[list[int]]:
    choose, vocabulary = random.Random(0), range(min(inputs.vocabulary, 5000))
    tokens = [token for token in vocabulary if token not in avoid] or vocabulary
    return [[choose.choice(tokens) for _ in range(length)] for length in lengths]


def step_of(spans: Iterable[Span]) -> StepInput:
    return FlatBatch(list(spans)).input


@contextmanager
def unrounded_logits(model: PreTrainedModel) -> Iterator[None]:
    """Meanwhile a packed head answers in float32, as it does in a graph. GPT-2's logits lie near
    -100, where bfloat16's steps of 0.5 would be most of the difference between two runs."""
    with ExitStack() as hooks:
        if isinstance(head := model.get_output_embeddings(), Linear):
            hooks.enter_context(head.register_forward_pre_hook(lambda _, given: given[0].float()))
        yield


def widen_coarse_logits(model: PreTrainedModel, logits: Tensor) -> bool:
    """If their steps are wide beside their spread, a head that is not packed answers in float32
    from now on. Says whether it does."""
    head, exact = model.get_output_embeddings(), logits.float()
    if type(head) is not nn.Linear or compat.is_dispatched(head) or logits.dtype == torch.float32:
        return False
    step = torch.finfo(logits.dtype).eps * exact.mean(-1).abs()
    if coarse := bool((step > _COARSE * exact.std(-1)).any()):
        answer_in_float32(head)
    return coarse


def tolerance_for(model: nn.Module, dtype: torch.dtype, *, in_float32: float) -> float:
    """The rounding of the model's arithmetic, as a fraction of its outputs."""
    layers = {type(module).__name__ for module in model.modules()}
    if "Linear8bitLt" in layers:  # it rounds activations, which magnifies any difference
        return 0.2
    quantized = getattr(model, "is_quantized", False)
    if dtype == torch.float32:
        return 10 * in_float32 if quantized else in_float32
    return 0.16 if quantized else 0.08


def require_close(actual: Tensor, expected: Tensor, tolerance: float) -> None:
    """Both are [rows, width]. Half of the rows must be within the tolerance, and all near it."""
    actual, expected = actual.float().cpu(), expected.float().cpu()
    if not expected.isfinite().all():
        raise Disagreement("it computes NaN or infinity, so its weights may be damaged")
    errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-20)
    if not (errors.median() <= tolerance and errors.max() <= 10 * tolerance):
        raise Disagreement(f"run this way, its results differ by {errors.max():.2%}")


def require_close_logits(
    actual: Tensor, expected: Tensor, model: nn.Module, dtype: torch.dtype | None = None
) -> None:
    """Adding a number to all of a row's logits changes nothing, so each is taken from its mean."""
    tolerance = tolerance_for(model, dtype or actual.dtype, in_float32=1e-3)
    centred = (part.float() - part.float().mean(-1, keepdim=True) for part in (actual, expected))
    require_close(next(centred), next(centred), tolerance)
