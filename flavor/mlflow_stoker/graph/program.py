"""A graph that the CPU's kernels run, in one call unless some of its nodes are torch's."""

from collections import Counter
from collections.abc import Sequence
from ctypes import POINTER, Array, byref, cast, sizeof
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from ..backends.cpu import structs
from ..backends.cpu.arguments import (
    address,
    arithmetic,
    mapping_of,
    mapping_pointer,
    packed_bytes,
    require,
    segments_struct,
    spans_of,
)
from ..backends.cpu.backend import CpuBackend
from ..backends.kv_cache import PagedCache
from ..devices.threads import usable_threads
from . import ops
from .buffers import Access, Buffers
from .lowering import Lowered, Lowering, temporary
from .ops import Graph, Step, Value

_BY_ROW = structs.KINDS[: structs.KINDS.index("linear")]
_GROUP_TOKENS = 192  # for each thread: what one phase writes is then in its cache for the next
_UNEVEN = 1.12  # the largest share of tokens over the mean, beyond which threads share each group


class Program:
    """With `prefiltered`, it keeps an int8 copy of its last matrix for greedy steps."""

    def __init__(self, graph: Graph, backend: CpuBackend, *, prefiltered: bool = False) -> None:
        self.graph, self._backend = graph, backend
        linear = (node for node in graph.nodes if isinstance(node.op, ops.Linear))
        self._bfloat16 = next(linear, graph.nodes[-1]).outputs[0].dtype == torch.bfloat16
        self._lower = Lowering(backend, self._bfloat16)
        constants, nodes = graph.split_constants()
        self._nodes = self._lower.lower_all(graph, nodes, constants)
        self._selects = self._nodes[-1].selected
        self._prefilter = self._add_prefilter(constants) if prefiltered else None
        self._constants, fixed = self._fixed_operands(constants)
        self._buffers = Buffers(self._accesses(constants), fixed)
        self._structs = self._make_structs()
        self._lora = mapping_of(matrix for node in self._nodes for matrix in node.matrices)
        self._products = {
            (node.inputs[1].width if node.kind == "routed_linear" else 1, node.matrices[0].inputs)
            for node in self._nodes
            if node.matrices
        }
        self._in_torch = [at for at, node in enumerate(self._nodes) if node.function]
        self._needs_cache = any(node.bind for node in self._nodes)
        self._crosses = any(isinstance(op, ops.Attention) and op.is_cross for op, _, _ in nodes)
        self._cache: PagedCache | None = None
        self._slots: dict[bool, int] = {}  # in the cache, for layers with a window and without
        self._scratch = torch.empty(0, dtype=torch.float32)

    @property
    def segments(self) -> int:
        """How many calls of the library a step is, at most."""
        return len(self._in_torch) + 1

    def __call__(self, inputs: Sequence[Tensor], step: Step) -> Tensor:
        metadata, threads = step.metadata, usable_threads()
        if step.cache is not self._cache:
            self._bind(step.cache)
        paged = self._needs_cache
        require(metadata.paged == paged == bool(step.cache), "a cache if the graph has one")
        spans = spans_of(metadata, self._slots.get(False))
        windowed = spans_of(metadata.of_layer(window=1), self._slots.get(True))
        require(spans.longest <= self._lower.reach, "a bias for each distance")
        tokens, selected = spans.tokens, self._selected(step, spans.tokens)
        groups, capacity, apart = self._groups(step, selected, threads)
        rows = len(selected) if self._selects else tokens
        output = torch.empty(rows, self.graph.output.width, dtype=torch.float32)
        local, scratch = self._reserve(threads, capacity * (threads if apart else 1))
        given = [x.to(torch.float32).contiguous() for x in inputs]
        widths = (value.width for value in self.graph.inputs)
        addresses = [address(x, (tokens, width)) for x, width in zip(given, widths, strict=True)]
        own = [local, self._constants, scratch, output]  # as in `structs.SPACES`
        call = structs.GraphCall(
            spans=spans.pointer,
            window_spans=windowed.pointer,
            groups=spans.kept(groups),
            selected=spans.kept(selected),
            spaces=(*(space.data_ptr() for space in own), *addresses),
            group_count=len(groups) // 2 - 1,
            capacity=capacity,
            local_width=self._buffers.local_width,
            own_scratch=apart * capacity * self._buffers.scratch_width,
            selects=self._selects,
            greedy=step.greedy,
            lora=mapping_pointer(self._lora, tokens),
        )
        if step.banned is not None:
            call.banned, call.banned_count = spans.kept(step.banned.tobytes()), step.banned.shape[1]
        if self._crosses:
            require(cross := metadata.cross, "a source for each span")
            call.cross_spans = spans_of(cross or metadata, self._slots[False]).pointer
        if step.cache and (states := step.cache.states):
            call.state_segments = segments_struct(metadata, tokens, min(map(len, states)))
        for before, end in pairwise([-1, *self._in_torch, len(self._nodes)]):
            self._run_compiled(call, range(before + 1, end), threads)
            for node in self._nodes[end : end + 1]:
                self._run_in_torch(node, own + given, capacity, rows if node.selected else tokens)
        return output

    def _reserve(self, threads: int, capacity: int) -> tuple[Tensor, Tensor]:
        """The threads' own memory, and the scratch memory. Both are kept from step to step."""
        local = threads * self._buffers.local_width
        if len(self._scratch) < (size := local + capacity * self._buffers.scratch_width + 1):
            self._scratch = torch.empty(size, dtype=torch.float32)
        return self._scratch, self._scratch[local:]

    def _run_compiled(self, call: structs.GraphCall, nodes: range, threads: int) -> None:
        first = byref(self._structs, nodes.start * sizeof(structs.Node))
        call.nodes, call.count = cast(first, POINTER(structs.Node)), len(nodes)
        # Each time, since a node of torch's may call a kernel that replaces this memory.
        products = [(call.capacity * rows, inputs) for rows, inputs in self._products]
        copies = threads if call.own_scratch else 1
        call.arithmetic = arithmetic(self._bfloat16, *products, copies=copies)
        call.own_packed = call.own_scratch and packed_bytes(*products)
        self._backend.run("graph", call, threads=threads)

    def _run_in_torch(self, node: Lowered, spaces: list[Tensor], capacity: int, rows: int) -> None:
        def view(value: Value) -> Tensor:
            own = self._buffers.operands[value]
            start = own.offset * (capacity if structs.SPACES[min(own.space, 4)] == "scratch" else 1)
            return spaces[own.space].view(-1)[start:].as_strided((rows, own.width), (own.stride, 1))

        assert node.function
        if rows:
            view(node.outputs[0]).copy_(node.function(*map(view, node.inputs)))

    def _selected(self, step: Step, tokens: int) -> list[int]:
        if not self._selects:
            return []
        selected = [*range(tokens)] if step.selected is None else step.selected.tolist()
        require(
            all(a < b for a, b in pairwise([-1, *selected, tokens])),
            "selected tokens that exist, in order",
        )
        return selected

    def _groups(self, step: Step, selected: list[int], threads: int) -> tuple[list[int], int, bool]:
        """As `GraphCall` has them, the tokens of the largest, and whether each is left to one
        thread. Whole sequences go in even groups."""
        starts = step.metadata.query_start_loc
        tokens = int(starts[-1])
        count = -(-tokens // (threads * _GROUP_TOKENS))
        if 3 * tokens < 2 * threads * _GROUP_TOKENS or step.cache or self._in_torch or self._lora:
            return [0, 0, len(starts) - 1, len(selected)], tokens, False
        middles = (starts[:-1] + starts[1:]) / 2
        spans = middles.searchsorted(np.linspace(0, tokens, count * threads + 1))
        largest = np.diff(starts[spans[::count]]).max()
        apart = bool(threads > 1 and largest * threads <= _UNEVEN * tokens)
        spans = spans if apart else np.unique(spans[::threads])
        bounds = np.stack([spans, np.searchsorted(selected, starts[spans])], 1)
        return bounds.ravel().tolist(), int(np.diff(starts[spans]).max()), apart

    def _bind(self, cache: PagedCache | None) -> None:
        self._cache, self._slots = None, {}
        for own, node in zip(self._structs, self._nodes, strict=True):
            for name, value in node.bind(cache).items() if node.bind and cache else ():
                setattr(own, name, value)
        for op, _, _ in self.graph.nodes:
            if cache and isinstance(op, ops.Store | ops.Attention) and op.layer is not None:
                window = bool(op.window if isinstance(op, ops.Store) else op.options.window)
                self._slots[window] = min(
                    len(cache.layers[op.layer].keys), self._slots.get(window, 2**62)
                )
        self._cache = cache

    def _add_prefilter(self, constants: dict[Value, Tensor]) -> object:
        """The head's logits may then go through a scale or a soft cap, which keep their order."""
        logits = self.graph.output
        for op, inputs, outputs in reversed(self.graph.nodes):
            if outputs == (logits,) and isinstance(op, ops.Pointwise):
                own = [constants.get(value, torch.empty(0)) for value in inputs[1:]]
                positive = all(x.numel() == 1 and x.item() > 0 for x in own)
                if op.function in ("mul", "div", "tanh") and positive:
                    logits = inputs[0]
        for node in self._nodes:
            plain = len(node.inputs) == len(node.matrices) == 1 and not node.fields["function"]
            if plain and node.outputs[0] is logits and not node.matrices[0].lora:
                prefilter = self._backend.prefilter(node.matrices[0])
                node.fields["prefilter"], node.outputs = prefilter.pointer, [logits, temporary(2)]
                return prefilter
        return None

    def _fixed_operands(
        self, constants: dict[Value, Tensor]
    ) -> tuple[Tensor, dict[Value, structs.Operand]]:
        space, graph = structs.SPACES.index, self.graph
        require(len(graph.inputs) <= structs.MOST_INPUTS, "fewer inputs")
        fixed = {
            v: structs.Operand(space("inputs") + at, 0, v.width, v.width)
            for at, v in enumerate(graph.inputs)
        }
        width = graph.output.width
        fixed[graph.output] = structs.Operand(space("output"), 0, width, width)
        offset = 0
        for value, numbers in constants.items():
            require(numbers.numel() == value.width, "constants of their values' widths")
            fixed[value] = structs.Operand(space("constants"), offset, 0, value.width)
            offset += value.width
        parts = [numbers.flatten().float() for numbers in constants.values()]
        return torch.cat([*parts, torch.zeros(1)]), fixed  # never empty, so that it has an address

    def _accesses(self, constants: dict[Value, Tensor]) -> list[Access]:
        """The phases are those that csrc/graph.h makes."""
        accesses: list[Access] = []
        for before, node in pairwise([None, *self._nodes]):
            assert node
            by_row = node.kind in _BY_ROW
            goes_on = (
                by_row and before and before.kind in _BY_ROW and before.selected == node.selected
            )
            # Elsewhere a kernel takes rows that lie end to end, and a constant has only one.
            dense = {
                "routed_linear": node.inputs[:1],
                "attention": node.inputs[:3],
                "torch": (),
            }.get(node.kind, node.inputs)
            require(by_row or constants.keys().isdisjoint(dense), "tokens, and not constants")
            overwrites = {
                "pointwise": node.inputs,
                "norm": node.inputs,
                "rotary": node.inputs[:1],
                "linear": [v for v in node.inputs[1:] if v is not node.inputs[0]],
            }
            phase = accesses[-1].phase + (not goes_on) if accesses else 0
            accesses.append(
                Access(phase, by_row, node.inputs, node.outputs, overwrites.get(node.kind, ()))
            )
        return accesses

    def _make_structs(self) -> "Array[structs.Node]":
        reads = Counter([self.graph.output, *(v for node in self._nodes for v in node.inputs)])
        made = (structs.Node * len(self._nodes))()
        for at, node in enumerate(self._nodes):
            if node.function:
                continue
            inputs, outputs = (
                tuple(map(self._buffers.operands.__getitem__, own))
                for own in (node.inputs, node.outputs)
            )
            made[at] = structs.Node(
                kind=structs.KINDS.index(node.kind),
                selected=node.selected,
                inputs=inputs,
                outputs=outputs,
                **node.fields,
            )
            for then in self._nodes[at + 1 : at + 2]:
                alone = (
                    len(node.outputs)
                    == len(node.inputs)
                    == len(then.matrices)
                    == reads[then.inputs[0]]
                    == 1
                )
                made[at].feeds = (
                    alone
                    and node.kind == then.kind == "linear"
                    and then.inputs[0] is node.outputs[0]
                )
        return made
