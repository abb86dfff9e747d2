"""Tells which of a backend's operators a stock module computes, by trying them on numbers."""

import copy
import inspect
import itertools
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from ..backends.backend import Backend
from ..backends.operands import Activation, Norm
from ..backends.reference import ACTIVATIONS, ReferenceBackend
from ..model_info import compat

_REFERENCE = ReferenceBackend()


def _same(module: Callable[[Tensor], Tensor], twin: Callable[[Tensor], Tensor], x: Tensor) -> bool:
    try:
        torch.testing.assert_close(module(x.clone()), twin(x), rtol=1e-5, atol=1e-5)
    except (AssertionError, RuntimeError, ValueError, TypeError):
        return False
    return True


def activation_of(module: Callable[[Tensor], Tensor]) -> Activation | None:
    # Some are clipped, far from 0.
    x = torch.cat([torch.linspace(-8, 8, 60), torch.tensor([-1e4, -50, 50, 1e4])]).view(1, 2, -1)
    return next((name for name, twin in ACTIVATIONS.items() if _same(module, twin, x)), None)


def norm_of(module: nn.Module) -> Norm | None:
    tensors = dict(module.named_parameters())
    weight = tensors.get("weight")
    epsilon = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if (
        weight is None
        or weight.dim() != 1
        or weight.is_meta  # it is offloaded
        or not isinstance(epsilon, float)
        or tensors.keys() - {"weight", "bias"}
        or len(inspect.signature(type(module).forward).parameters) != 2
    ):
        return None
    x = torch.randn(1, 3, len(weight), generator=torch.Generator().manual_seed(0)) + 0.5
    x[0, 0] *= epsilon**0.5  # so that epsilon counts
    exact = {name: tensor.data.to("cpu", torch.float32) for name, tensor in tensors.items()}
    twin = copy.copy(module)  # in float32 on the host, wherever the module is
    vars(twin).update(exact)
    for shift, centred in itertools.product((0, 1), (False, True)):
        norm = Norm(exact["weight"] + shift, epsilon, exact.get("bias"), centred)
        if _same(partial(type(module).forward, twin), partial(_REFERENCE.norm, norm=norm), x):
            gain = 1 + weight.data.float() if shift else weight.data
            return Norm(gain, epsilon, tensors.get("bias"), centred)
    return None


def fuse_norms(model: nn.Module, backend: Backend) -> None:
    """For steps that no graph runs. torch's own layer norm is one call already, and accelerate's
    hooks must stay."""
    for module in model.modules():
        if type(module) is nn.LayerNorm or compat.is_dispatched(module):
            continue
        if norm := norm_of(module):
            module.forward = partial(backend.norm, norm=norm)
