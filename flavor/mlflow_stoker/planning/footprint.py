"""A model's size, in counts of numbers rather than bytes."""

from dataclasses import dataclass
from typing import Literal

# continuous: continuous batching. generate: micro-batches through `generate`. encode: one pass.
Path = Literal["continuous", "generate", "encode"]


def is_within(name: str, module: str) -> bool:
    """Whether one dotted name is another, or lies inside it. All lie inside the empty name."""
    return not module or f"{name}.".startswith(f"{module}.")


@dataclass(frozen=True)
class Unit:
    """A module that must stay on one device. A tied weight is counted by its first owner."""

    name: str
    linear: int = 0  # weights of linear layers and experts that can be quantized
    linear_rows: int = 0  # their output rows, each of which has a scale in int8
    packed: int = 0  # their bytes in a checkpoint that comes quantized
    unquantized: int = 0  # weights of linear layers that quantization leaves alone
    fragile: int = 0  # those of them that stay float32 in a float16 model
    embedding: int = 0  # the table of tokens
    other: int = 0  # norms, biases, buffers, and other tables
    copied: int = 0  # those of them that are matrices, such as a router's, which a backend packs
    adapters: int = 0  # weights of the LoRA adapters of its linear layers
    tied: int = 0  # weights of a linear layer that another unit owns, and cannot read packed
    tied_to: str | None = None
    kv: int = 0  # cached numbers for each token
    window: int = 0  # it needs those of only so many of a row's tokens, or with 0 of all
    state: int = 0  # numbers for each row, in recurrent and convolutional layers
    logits: int = 0  # outputs for each row, if this is the language-model head
    optional: bool = False  # has no parameters, so that a device map may leave it out


@dataclass(frozen=True)
class Divisible:
    """The fractions of a unit's weights that ranks divide among them. Each holds the rest whole."""

    unit: str
    evenly: float
    by_key_head: float
    heads: int  # of its attention, or 0 if that stays whole
    key_heads: int


@dataclass(frozen=True)
class Sharding:
    """How a model's layers can be sharded among processes, in tensor parallelism."""

    units: tuple[Divisible, ...] = ()
    whole_nf4_groups: bool = True  # no group of nf4 weights spans two rows of a matrix
    groups_are_runs: bool = True  # the inputs that share a scale are neighbours
    obstacle: str | None = None


@dataclass(frozen=True)
class Footprint:
    units: tuple[Unit, ...]  # in the order of the forward pass
    path: Path
    dtype: str  # of the checkpoint
    hidden: int
    intermediate: int  # the widest output of a linear layer inside a block
    heads: int
    largest_matrix: int
    context: int  # the length that the checkpoint declares
    context_limit: int | None  # a length that it cannot exceed
    shared_context: int | None = None  # beyond this length, rows cannot share steps
    step_limit: int | None = None  # beyond this many tokens in a step, its rows affect each other
    explicit_scores: bool = False  # attention builds its whole matrix of scores
    overflows: bool = False  # its numbers were seen to pass the range of float16
    quantization: str = "none"  # of the checkpoint
    has_experts: bool = False
    has_source: bool = False  # an encoder reads a row's input, which has a context of its own
    source_size: int = 0  # the positions of every source, if it is a window of audio
    tower: int = 0  # numbers that a vision tower works on, and the features kept of images
    overrun: int = 0  # tokens of an image that attend both ways, by which a step may run over
    held_by_row: int = 0  # numbers that a CTC model keeps for each chunk
    sharding: Sharding | None = None  # of a decoder
    ranks: int = 1  # this is the shard of one of so many processes
    draft: "Footprint | None" = None  # of its draft model

    def longest_source(self, context: int) -> int:
        return (self.source_size or context) if self.has_source else 0

    @property
    def prefiltered(self) -> bool:
        """Whether the CPU's kernels keep an int8 copy of the head, through which greedy rows read
        half as much of it. That pays where the head is an eighth of what a step reads."""
        head = self.hidden * sum(unit.logits for unit in self.units)
        whole = self.path == "continuous" and self.ranks == 1
        return whole and 7 * head >= sum(unit.linear for unit in self.units)

    @property
    def most_copied(self) -> int:
        """Numbers in the matrices that a graph may pack. A few that no weight foretells, such as
        the keys of relative positions, come out of the plan's overhead."""
        spare = 2**25 if self.path == "encode" else 2**20
        return spare + sum(unit.copied for unit in self.units)

    @property
    def kv(self) -> int:
        return sum(unit.kv for unit in self.units)

    @property
    def sliding_kv(self) -> int:
        return sum(unit.kv for unit in self.units if unit.window)

    @property
    def window(self) -> int:
        return max(unit.window for unit in self.units)

    @property
    def state(self) -> int:
        return sum(unit.state for unit in self.units)
