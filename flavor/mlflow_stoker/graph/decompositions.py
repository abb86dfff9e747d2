"""torch's operators in terms of fewer. Each takes the arguments of the aten operator of its name,
and returns NotImplemented for a case that it does not cover."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Decomposition = Callable[..., object]
Axes = list[int] | None


def _softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    powers = (x.float() - x.float().amax(dim, True)).exp()
    return (powers / powers.sum(dim, True)).to(torch.float32 if half_to_float else x.dtype)


def _norm(
    x: Tensor, order: float = 2, dim: Axes = None, keepdim: bool = False, **_: object
) -> object:
    if order not in (1, 2):
        return NotImplemented
    return x.abs().sum(dim, keepdim) if order == 1 else (x * x).sum(dim, keepdim).sqrt()


def _variance(
    x: Tensor, dim: Axes = None, *, correction: float | None = None, keepdim: bool = False
) -> Tensor:
    centred = x - x.mean(dim, True)
    sums = (centred * centred).sum(dim, keepdim)
    return sums / (x.numel() // sums.numel() - (1 if correction is None else correction))


def _clamp(
    x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None
) -> Tensor:
    if min is not None:
        x = torch.maximum(x, torch.as_tensor(min, dtype=x.dtype))
    return x if max is None else torch.minimum(x, torch.as_tensor(max, dtype=x.dtype))


def _power(x: Tensor, exponent: Tensor | float) -> object:
    known: dict[object, Callable[[], Tensor]] = {
        2: lambda: x * x,
        3: lambda: x * x * x,
        0.5: lambda: x.sqrt(),
        -0.5: lambda: x.rsqrt(),
    }
    return (
        known[exponent]()
        if isinstance(exponent, int | float) and exponent in known
        else NotImplemented
    )


def _softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    return torch.where(x * beta > threshold, x, (x * beta).exp().log1p() / beta)


def _multiply(a: Tensor, b: Tensor | float) -> object:
    """Of complex numbers, as some models rotate their queries and keys."""
    if not a.is_complex():
        return NotImplemented
    if not isinstance(b, Tensor):
        return torch.view_as_complex(torch.view_as_real(a) * b)
    (p, q), (r, s) = (torch.view_as_real(each).unbind(-1) for each in (a, b))
    return torch.view_as_complex(torch.stack([p * r - q * s, p * s + q * r], -1))


def _extreme(x: Tensor, other: Tensor | int | None = None, keepdim: bool = False) -> object:
    if not isinstance(other, int):
        return NotImplemented
    values, indices = x.topk(1, other)
    return (values, indices) if keepdim else (values.squeeze(other), indices.squeeze(other))


def _pad(x: Tensor, padding: Sequence[int], value: float = 0) -> object:
    if len(padding) != 2 or min(padding) < 0:
        return NotImplemented
    before, after = (
        torch.full((*x.shape[:-1], n), value, dtype=x.dtype, device=x.device) for n in padding
    )
    return torch.cat([before, x, after], -1)


def _scaled_sum(plain: Callable[[Tensor, Tensor], Tensor]) -> Decomposition:
    return lambda a, b, alpha=1: NotImplemented if alpha == 1 else plain(a, b * alpha)


def _one_hot(x: Tensor, classes: int = -1) -> object:
    if classes < 0:
        return NotImplemented
    return (x.unsqueeze(-1) == torch.arange(classes, device=x.device)).long()


def _in_float32(decomposition: Decomposition) -> Decomposition:
    """As torch's own kernel computes it. In float16 its steps could overflow."""

    def widen(x: Tensor, *arguments: object, **options: Any) -> object:
        result = decomposition(x.float() if x.dtype == torch.float16 else x, *arguments, **options)
        return result.to(options.get("dtype") or x.dtype) if isinstance(result, Tensor) else result

    return widen


DECOMPOSITIONS: dict[str, Decomposition] = {
    "_softmax": _softmax,
    "add": _scaled_sum(torch.add),
    "addcmul": lambda x, a, b, value=1: x + (a * b if value == 1 else a * b * value),
    "addmm": lambda x, a, b, beta=1, alpha=1: x + a @ b if beta == alpha == 1 else NotImplemented,
    "any": lambda x, dim=(), keepdim=False: x.bool().float().amax(dim, keepdim).bool(),
    "argmax": lambda x, dim=None, keepdim=False: (
        NotImplemented if dim is None else x.max(dim, keepdim)[1]
    ),
    "bitwise_and": lambda a, b: torch.minimum(a, b) if a.dtype == torch.bool else NotImplemented,
    "bitwise_not": lambda x: x == 0 if x.dtype == torch.bool else NotImplemented,
    "bitwise_or": lambda a, b: torch.maximum(a, b) if a.dtype == torch.bool else NotImplemented,
    "clamp": _clamp,
    "clamp_max": lambda x, max: _clamp(x, max=max),
    "clamp_min": _clamp,
    "constant_pad_nd": _pad,
    "expm1": lambda x: (x / 2).tanh() * (x.exp() + 1),
    "floor_divide": lambda a, b: (a / b).floor().to(a.dtype),
    "linalg_vector_norm": _in_float32(_norm),
    "logical_and": lambda a, b: a.bool() & b.bool(),
    "logical_not": lambda x: x == 0,
    "masked_fill": lambda x, mask, value: torch.where(
        mask, torch.as_tensor(value, dtype=x.dtype), x
    ),
    "max": _extreme,
    "mean": lambda x, *arguments, **options: (
        _in_float32(torch.mean)(x, *arguments, **options)
        if x.dtype == torch.float16
        else NotImplemented
    ),
    "mul": _multiply,
    "one_hot": _one_hot,
    "polar": lambda r, angle: torch.view_as_complex(
        torch.stack([angle.cos() * r, angle.sin() * r], -1)
    ),
    "pow": _power,
    "reciprocal": lambda x: torch.div(torch.tensor(1.0, device="cpu"), x),
    "rsqrt": lambda x: x.sqrt().reciprocal(),
    "rsub": lambda x, other, alpha=1: -x * alpha + other,
    "softplus": _in_float32(_softplus),
    "std": _in_float32(lambda *arguments, **options: _variance(*arguments, **options).sqrt()),
    "sub": _scaled_sum(torch.sub),
    "var": _in_float32(_variance),
}
