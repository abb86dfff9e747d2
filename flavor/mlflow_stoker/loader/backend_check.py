"""Checks a backend's operators against the reference, on this host and on random numbers."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from ..backends import catalog
from ..backends.backend import Backend
from ..backends.cpu.backend import CpuBackend
from ..backends.cpu.integers import multiply_integers
from ..backends.cpu.matrix import PanelMatrix
from ..backends.kv_cache import CacheShape, LayerCache
from ..backends.lora import LoraMapping, LoraUpdates
from ..backends.metadata import AttentionMetadata
from ..backends.operands import NF4_GROUP, AttentionOptions, GroupedLinear, Norm, Weight
from ..backends.reference import ReferenceBackend
from ..errors import describe
from ..graph import ops
from ..layers.attention import AttentionLayer
from ..logs import logger
from ..model_info.quantization.prequantized import formats_of
from ..planning.backends import BACKENDS
from ..planning.placement import is_gpu
from .passes import Finding, Load
from .probes import Disagreement, failure_of, require_close

# Each span's tokens and its sequence's length: decode and chunked prefill, both far into a
# sequence and near its start. Then decode alone, for which a kernel may split a row's keys.
_STEPS = (
    ((1, 700), (1, 3), (1, 530), (40, 600), (17, 17), (33, 33)),
    ((1, 700), (1, 3), (1, 530)),
)
_WHOLE = (1, 300, 17)  # the lengths of an encoder's rows
_REFERENCE = ReferenceBackend()


def choose_kernels(load: Load[Any]) -> Finding | None:
    """Checks linear layers in each format that the backend may be given, on each of its devices."""
    plan, formats = load.plan, BACKENDS[load.plan.backend].formats
    if not plan.prepacked:
        formats &= formats_of(load.config.checkpoint, plan.quantization)

    def check(backend: Backend) -> None:
        for device in sorted(set(filter(is_gpu, load.device_map.values()))) or ["cpu"]:
            experts = load.spec.footprint.has_experts
            check_products(backend, formats, torch.device(device), load.dtype, experts=experts)
        if load.config.adapters and plan.prepacked:
            check_updates(backend)

    return choose_backend(load, check)


def choose_backend(load: Load[Any], check: Callable[[Backend], None]) -> Finding | None:
    """Gives the load the fastest form of the planned backend that passes `check`, of those that
    have failed no other."""
    if isinstance(found := first_that_passes(load.plan.backend, check, load.rejected), str):
        return Finding(f"the {load.plan.backend} backend", found)
    load.backend = found
    return None


def first_that_passes(
    name: str, check: Callable[[Backend], None], rejected: dict[str, str]
) -> Backend | str:
    """Or why none does. Those in `rejected` are passed over, and those that fail are added."""
    try:
        variants = [each for each in catalog.variants(name) if each.description not in rejected]
    except ImportError as error:
        return f"it needs a package that is missing ({describe(error)})"
    for backend in variants:
        if type(backend) is ReferenceBackend or not (cause := failure_of(partial(check, backend))):
            if backend is not variants[0]:
                slower = "The slower %s are used, as the faster failed their check at load: %s"
                logger.warning(slower, backend.description, rejected[variants[0].description])
            return backend
        logger.debug("Not using %s: %s", backend.description, cause)
        rejected[backend.description] = cause
    return f"it failed its check at load ({cause})"


@dataclass(frozen=True)
class _Operands:
    """Seeded random operands, the same for the reference as for the backend."""

    device: torch.device
    dtype: torch.dtype
    generator: torch.Generator

    @classmethod
    def on(cls, device: torch.device, dtype: torch.dtype) -> "_Operands":
        return cls(device, dtype, torch.Generator().manual_seed(0))

    def randn(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator).to(self.device, self.dtype)

    def weight(self, inputs: int, outputs: int, format: str, *, bias: bool = True) -> Weight:
        """Its outputs are about as large as its inputs."""
        own, scale = self.randn(outputs) if bias else None, inputs**-0.5
        if format not in ("int8", "fp8", "nf4", "int4"):
            return Weight((self.randn(outputs, inputs) * scale).to(getattr(torch, format)), own)
        codes = torch.randint(256, (outputs, inputs), generator=self.generator, dtype=torch.uint8)
        codes, scales = codes.to(self.device), self.randn(outputs, inputs // NF4_GROUP).float()
        if format == "int8":
            return Weight(codes.view(torch.int8), own, scales[:, :1] * scale / 74)
        if format == "fp8":  # the largest code of either sign is not a number
            codes = torch.where(codes & 127 == 127, 0, codes)
            return Weight(codes.view(torch.float8_e4m3fn), own, scales * scale / 100)
        pairs, zeros = codes[:, ::2].contiguous(), codes[:, 1::NF4_GROUP] & 15
        if format == "int4":
            return Weight(pairs, own, scales * scale / 6, zeros=zeros)
        return Weight(pairs, own, scales * scale, self.randn(16).float())

    def norm(self, width: int, *, centred: bool = False) -> Norm:
        return Norm(
            1 + self.randn(width) / 4, 1e-5, self.randn(width) if centred else None, centred
        )

    def step(
        self, spans: Sequence, shape: CacheShape, block_size: int
    ) -> tuple[AttentionMetadata, LayerCache]:
        sizes, lengths = np.array(spans).T
        width = -(-lengths.max() // block_size)
        table = np.random.default_rng(0).permutation(len(sizes) * width).reshape(len(sizes), width)
        cache = LayerCache.allocate(shape, table.size * block_size)
        for part in (cache.keys, cache.values):
            part.copy_(self.randn(*part.shape))
        return AttentionMetadata(np.cumsum([0, *sizes]), lengths, table, block_size), cache

    def require_equal(self, actual: Tensor, expected: Tensor, what: str) -> None:
        """Each token is a row of its own, so that one left unwritten is not lost among the rest."""
        if actual.shape != expected.shape:
            raise Disagreement(f"its {what} has the shape {tuple(actual.shape)}")
        tolerance = 1e-5 if self.dtype == torch.float32 else 0.01
        try:
            require_close(actual.flatten(1), expected.flatten(1), tolerance)
        except Disagreement as error:
            raise Disagreement(f"in its {what}: {error}") from None


def check_products(
    backend: Backend,
    formats: Iterable[str],
    device: torch.device,
    dtype: torch.dtype,
    *,
    experts: bool = False,
) -> None:
    random = _Operands.on(device, dtype)
    rounds = isinstance(backend, CpuBackend) and dtype == torch.bfloat16
    if takes_layers := "take_layers" in backend.passes:
        formats = {*formats, str(dtype).removeprefix("torch.")}
    for format in sorted(formats):
        if rounds and format in ("int8", "nf4"):
            _check_integers(backend, format, random)
            continue
        weight = random.weight(256, 80, format)
        matrix = backend.pack(weight)
        for x in (random.randn(rows, weight.inputs) for rows in (1, 7, 50, 300)):
            expected = _REFERENCE.linear(x.float(), weight)
            random.require_equal(backend.linear(x, matrix), expected, f"{format} linear layer")
        if takes_layers and experts:
            _check_experts(backend, random.weight(128, 40, format), random)


def _check_experts(backend: Backend, weight: Weight, random: _Operands) -> None:
    """One token is not sorted by expert, and more are."""
    own = tuple(replace(weight, values=weight.values[torch.arange(40).roll(by)]) for by in range(6))
    exact, packed = (
        GroupedLinear(each[:3], each[3:], "silu") for each in (own, tuple(map(backend.pack, own)))
    )
    for tokens in (1, 12):
        x = random.randn(tokens, 1, weight.inputs)
        choices = (torch.arange(2 * tokens, device=x.device) * 3 % 4 - 1).view(tokens, 2)
        expected = _REFERENCE.routed_linear(x.float(), exact, choices)
        actual = backend.routed_linear(x, packed, choices)
        random.require_equal(actual, expected, f"{weight.format} experts")


def _check_integers(backend: Backend, format: str, random: _Operands) -> None:
    """Sums of integers have no rounding to allow for, so every bit must be the same."""
    weight = random.weight(576, 80, format)
    if format == "int8":
        weight = replace(weight, outliers=torch.tensor([3, 570]), remainders=random.randn(80, 2))
    matrix = backend.pack(weight)
    for x in (random.randn(rows, weight.inputs) ** 3 for rows in (1, 7, 50, 300)):  # with outliers
        expected = multiply_integers(x.float(), weight).to(x.dtype)
        if not torch.equal(backend.linear(x, matrix), expected):
            raise Disagreement(f"its {format} linear layer has other sums of integers")


def check_updates(backend: Backend) -> None:
    """For a backend whose linear kernel adds the adapters' updates."""
    random, ranks = _Operands.on(torch.device("cpu"), torch.float32), (16, 0, 70, 3)
    weight, lora = random.weight(256, 80, "float32"), LoraMapping(len(ranks), max(ranks))
    pairs = [(random.randn(rank, 256) / 16, random.randn(80, rank) / 4) for rank in ranks]
    matrix, x = cast(PanelMatrix, backend.pack(weight)), random.randn(60, 256)
    matrix.adapt(pairs, lora)
    lora.choose(torch.arange(60).square() // 300 % 5 - 1)  # in runs of many lengths
    expected = LoraUpdates(pairs, lora, x.dtype).add_updates(x, _REFERENCE.linear(x, weight))
    random.require_equal(backend.linear(x, matrix), expected, "adapters")


def check_decoder(backend: Backend, layers: Sequence[AttentionLayer], block_size: int) -> None:
    """Once for each kind of attention that the model asks for, in its own shapes."""
    kinds = {
        (layer.heads, layer.shape, asked.window, asked.softcap, asked.sinks is None): layer
        for layer in layers
        for asked in [layer.options]
    }
    for layer in kinds.values():
        check_attention(backend, layer.heads, layer.shape, layer.options, block_size)
    if "check_blocks" in backend.passes:
        for device, dtype in {(layer.shape.device, layer.shape.dtype) for layer in layers}:
            check_blocks(backend, device, dtype)


def check_attention(
    backend: Backend, heads: int, shape: CacheShape, options: AttentionOptions, block_size: int
) -> None:
    random = _Operands.on(shape.device, shape.dtype)
    options = replace(options, scale=2 * shape.key_width**-0.5)
    for spans in _STEPS:
        metadata, cache = random.step(spans, shape, block_size)
        queries = random.randn(int(metadata.query_start_loc[-1]), heads, shape.key_width)
        expected = _REFERENCE.attention(queries.float(), _exact(cache), metadata, options)
        actual = backend.attention(queries, cache, metadata, options)
        random.require_equal(actual, expected, "attention")


def check_whole_attention(backend: Backend, graph: ops.Graph) -> None:
    """Once for each kind that an encoder's graph has, in its own shapes."""
    kinds = {
        (op.heads, op.options.window, op.options.causal, *(v.width for v in inputs)): (op, inputs)
        for op, inputs, _ in graph.nodes
        if isinstance(op, ops.Attention)
    }
    for op, inputs in kinds.values():
        longest = min((len(bias.columns) // 2 + 1 for bias in op.biases), default=max(_WHOLE))
        sizes, random = np.minimum(_WHOLE, longest), _Operands.on(inputs[1].device, inputs[1].dtype)
        step = ops.Step(AttentionMetadata(np.cumsum([0, *sizes]), sizes))
        given = [random.randn(sizes.sum(), value.width) for value in inputs]
        expected = op.run(_REFERENCE, step, *(x.float() for x in given))
        random.require_equal(op.run(backend, step, *given), expected, "attention")


def check_blocks(backend: Backend, device: torch.device, dtype: torch.dtype) -> None:
    """The norm and the gate, on small made-up operands. A graph's own kernels are checked in it."""
    random, format = _Operands.on(device, dtype), str(dtype).removeprefix("torch.")
    hidden, inner = 96, 160
    x, centred = random.randn(40, hidden), random.norm(hidden, centred=True)
    random.require_equal(backend.norm(x, centred), _REFERENCE.norm(x.float(), centred), "norm")
    gate, up = (random.weight(hidden, inner, format) for _ in range(2))
    expected = _REFERENCE.linear(x.float(), up, gate=gate, activation="silu")
    random.require_equal(backend.linear(x, up, gate=gate, activation="silu"), expected, "gate")


def _exact(cache: LayerCache) -> LayerCache:
    keys, values = (part.to(torch.float32, copy=True) for part in (cache.keys, cache.values))
    return replace(cache, keys=keys, values=values)
