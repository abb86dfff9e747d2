"""What each part of a running model costs, in bytes."""

from dataclasses import dataclass

from .footprint import Footprint, Unit
from .precision import BYTES, Precision

MIB = 1024**2
ATTENDED_PER_SLOT = 4  # the scheduler admits rows until their lengths sum to this many pools
QUERY_TILE = 256  # prompts attend in tiles of this many tokens
GATHER_TOKENS = 16384  # the most cached tokens that the reference backend copies at once

_DRAFT_ROWS = 8  # a step with more has little room for draft tokens
_DRAFT_ROW_TOKENS = 1024
_CUDA_CONTEXT = 640 * MIB  # with cuBLAS workspaces and CUDA graphs
_CUDA_FRAGMENTATION = 0.02
_NCCL = 512 * MIB  # its kernels, and its buffers for the other ranks
_CPU_RUNTIME = 224 * MIB  # thread pools, kernels' code and allocator slack
# A decoder's steps on the compiled kernels need little of that, unless it has stock mixers.
_COMPILED_RUNTIME, _MIXERS_RUNTIME = 40 * MIB, 48 * MIB
_RANK_IMPORTS = 384 * MIB  # torch and transformers, in a process that has yet to start
_TOKENIZER_PER_ENTRY = 1280  # a language model's tokenizer, our copy, and a grammar's


@dataclass(frozen=True)
class Costs:
    footprint: Footprint
    precision: Precision
    max_context: int
    max_batch_tokens: int
    max_sequences: int
    kv_tokens: int
    window_tokens: int = 0  # that sliding layers hold, if that is fewer
    states: int = 0  # that recurrent layers hold: one for each row, and snapshots

    @property
    def draft(self) -> "Costs | None":
        """Its cache holds one row of any length, or a few usual ones."""
        model, precision = self.footprint.draft, self.precision.draft
        if model is None or precision is None:
            return None
        context = min(self.max_context, model.context_limit or self.max_context)
        rows, block = min(self.max_sequences, _DRAFT_ROWS), precision.backend.block_size
        wanted = max(context, rows * min(context, _DRAFT_ROW_TOKENS))
        tokens = min(self.kv_tokens, -(-wanted // block) * block)
        return Costs(model, precision, context, self.max_batch_tokens, rows, tokens)

    def whole(self) -> dict[str, int]:
        """The parts of a model that lies on one device."""
        units = self.footprint.units
        return {
            "weights": sum(map(self.weights, units)),
            "kv_cache": sum(map(self.kv_cache, units)),
            "activations": sum(map(self.logits, units)) + self.activations(),
        }

    def weights(self, unit: Unit) -> int:
        precision = self.precision
        stored = BYTES[precision.weight_dtype]
        match precision.quantization:
            case "none":
                linear = unit.linear * stored
            case "int8":
                linear = unit.linear + 4 * unit.linear_rows
            case "nf4":
                linear = unit.linear // 2 + 4 * unit.linear // 64
            case _:
                linear = unit.packed
        plain = unit.unquantized + unit.embedding + (unit.tied if precision.backend.repacks else 0)
        widened = 2 * unit.fragile if precision.weight_dtype == "float16" else 0
        computed = (unit.other + unit.adapters) * BYTES[precision.dtype]
        prefiltered = unit.logits and precision.backend.repacks and self.footprint.prefiltered
        prefilter = unit.logits * (self.footprint.hidden + 8) if prefiltered else 0
        graphs = precision.backend.repacks * (2 if self.footprint.tower else 1)
        copied = unit.copied * graphs * BYTES["float32"]
        return linear + plain * stored + widened + computed + prefilter + copied

    def kv_cache(self, unit: Unit) -> int:
        tokens = self.window_tokens if unit.window and self.window_tokens else self.kv_tokens
        return unit.kv * tokens * BYTES[self.precision.dtype]

    def state(self, unit: Unit) -> int:
        """With the one of zeros, from which rows start."""
        return unit.state * (self.states and self.states + 1) * BYTES["float32"]

    def cache(self, unit: Unit) -> int:
        return self.kv_cache(unit) + self.state(unit)

    def logits(self, unit: Unit) -> int:
        """The head's output, and the float32 copies that sampling works on."""
        return unit.logits * min(self.max_sequences, self.max_batch_tokens) * 12

    def activations(self) -> int:
        """The peak inside one block, on each device that runs blocks."""
        model, size = self.footprint, BYTES[self.precision.dtype]
        layer_kv = max(unit.kv for unit in model.units) * size
        source = model.longest_source(self.max_context)  # a step's last one is encoded whole
        tokens = self.max_batch_tokens + model.overrun + source
        backend = self.precision.backend
        if model.path == "continuous" and backend.reads_cache_in_place:
            attention = scored = 0
        elif model.path == "continuous":
            attended = min(
                self.max_sequences * self.max_context, (ATTENDED_PER_SLOT + 1) * self.kv_tokens
            )
            # One tile's keys and values are gathered at a time, and then reordered.
            attention = 2 * min(attended, max(GATHER_TOKENS, self.max_context)) * layer_kv
            attention += tokens * self.max_context * size  # masks
            scored = min(tokens, QUERY_TILE)
        else:
            tokens = scored = max(tokens, self.max_context)  # a row cannot be cut into chunks
            attention = self.kv_tokens * layer_kv + tokens * self.max_context * size
        if model.explicit_scores:
            attention += scored * max(self.max_context, source) * model.heads * 12
        if model.state:  # a mixer's copies in float32, and one layer's states as they are advanced
            moved = 0 if backend.reads_cache_in_place else 2 * self.max_sequences
            layer_state = max(unit.state for unit in model.units)
            attention += (3 * tokens * model.intermediate + moved * layer_state) * BYTES["float32"]
        media = (model.tower + self.max_sequences * model.held_by_row) * size
        expands = self.precision.quantization != "none" and not backend.repacks
        dequantized = model.largest_matrix * 6 if expands else 0  # in float32, and then narrowed
        size = BYTES["float32"] if backend.repacks else size  # its kernels widen activations
        block = tokens * (8 * model.hidden + 3 * model.intermediate) * size
        return block + attention + dequantized + media

    def overhead(self, device: str, budget: int) -> int:
        if not device.startswith("cuda"):
            vocabulary = max(unit.logits for unit in self.footprint.units)
            ranks = self.footprint.ranks  # their parent holds the one tokenizer
            imports = _RANK_IMPORTS if ranks > 1 else 0
            return self._cpu_runtime() + imports + _TOKENIZER_PER_ENTRY * vocabulary // ranks
        collectives = _NCCL if self.footprint.ranks > 1 else 0
        return _CUDA_CONTEXT + collectives + int(_CUDA_FRAGMENTATION * budget)

    def _cpu_runtime(self) -> int:
        model, compiled = self.footprint, self.precision.backend.repacks
        if compiled and model.path == "continuous" and model.ranks == 1 and not model.tower:
            return _COMPILED_RUNTIME + (_MIXERS_RUNTIME if model.state else 0)
        return _CPU_RUNTIME
