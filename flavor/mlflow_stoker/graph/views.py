"""Finds a graph's weights among a checkpoint's tensors, by their numbers.

transformers renames, ties, joins and transposes what it reads. A stored graph needs none of those
rules, since each of its large tensors is a view of one in the checkpoint.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

_COMPARED = 16  # numbers, by which most views are told apart


class View(NamedTuple):
    """Some of a stored tensor's numbers, in a type."""

    key: str
    dtype: str
    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, key: str, part: Tensor, whole: Tensor, dtype: torch.dtype) -> "View":
        offset = int(part.storage_offset() - whole.storage_offset())
        return cls(key, name_of(dtype), tuple(part.shape), part.stride(), offset)

    def read(self, tensors: Mapping[str, Tensor]) -> Tensor:
        """Nothing is copied, unless the type is another."""
        whole = tensors[self.key]
        steps = zip(self.size, self.stride, strict=True)
        last = self.offset + sum((size - 1) * stride for size, stride in steps)
        if min(*self.size, *self.stride, self.offset, 0) < 0 or last >= whole.numel():
            raise ValueError(f"it reads beyond {self.key}")
        part = whole.as_strided(self.size, self.stride, whole.storage_offset() + self.offset)
        return part.to(dtype_named(self.dtype))


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise ValueError(f"{name!r} is not a type")
    return dtype


class ViewFinder:
    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors
        self._by_form: dict[tuple, dict[bytes, list[tuple[str, Tensor]]]] = {}

    def find(self, wanted: Tensor) -> View | None:
        """`wanted` is a matrix."""
        if (form := (wanted.shape, wanted.dtype)) not in self._by_form:
            own = self._by_form[form] = defaultdict(list)
            for key, tensor in self._tensors.items():
                both_float = tensor.is_floating_point() and wanted.is_floating_point()
                if both_float or tensor.dtype == wanted.dtype:
                    for part in _parts(tensor, *wanted.shape):
                        own[_sample(part, wanted.dtype)].append((key, part))
        for key, part in self._by_form[form][_sample(wanted, wanted.dtype)]:
            if torch.equal(part.to(wanted.dtype), wanted):
                return View.of(key, part, self._tensors[key], wanted.dtype)
        return None


def _parts(tensor: Tensor, rows: int, columns: int) -> Iterator[Tensor]:
    """Of that shape: each of its matrices either way up, and those of which one is joined.
    Codes of four bits and their scales are stored flat."""
    if tensor.numel() % (rows * columns) or not tensor.numel():
        return
    if tensor.dim() < 2 or tensor.shape[-1] == 1 < columns:
        flat = tensor.numel() == rows * columns or tensor.dim() > 1
        yield from tensor.view(-1, rows, columns) if flat else ()
        return
    for matrix in tensor.view(-1, *tensor.shape[-2:]):
        for own in (matrix, matrix.T):
            if own.shape[1] == columns and len(own) in (rows, 2 * rows, 3 * rows):
                yield from own.split(rows)
                yield from (own[::2], own[1::2]) if len(own) == 2 * rows else ()


def _sample(matrix: Tensor, dtype: torch.dtype) -> bytes:
    return matrix.diagonal()[:_COMPARED].to(dtype).double().numpy().tobytes()
