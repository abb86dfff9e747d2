"""Graphs as data: JSON, and views of stored tensors. docs/format.md gives the format.

Reading builds only the types that are listed here, and so runs no code of the model's. Whether the
sizes of the operators agree is checked as they are lowered for the kernels.
"""

import hashlib
import threading
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..backends.cpu.matrix import PanelMatrix
from ..backends.kv_cache import CacheShape, StateShape
from ..backends.operands import AttentionOptions, GroupedLinear, Matrix, Norm, Recurrence, Weight
from ..devices.memory import discard
from ..devices.threads import create_packing_pool
from ..layers.attention import AttentionLayer, StateLayer
from ..logs import progress
from . import ops
from .views import View, ViewFinder, dtype_named, name_of

OWN = "graph:"  # begins the keys of the tensors that the checkpoint does not have
_CPU = torch.device("cpu")
_OPERATORS = (
    *(ops.Constant, ops.Gather, ops.Pointwise, ops.Sum, ops.Maximum, ops.TopK, ops.Take),
    *(ops.Scatter, ops.Embedding, ops.TiedEmbedding, ops.Normalize, ops.Linear, ops.RoutedLinear),
    *(ops.Store, ops.Attention, ops.Convolution, ops.Scan, ops.SpanSum),
)
_OPERANDS = AttentionOptions, GroupedLinear, Norm, Recurrence, ops.BiasColumns
_CACHED = AttentionLayer, CacheShape, StateLayer, StateShape
_TYPES: dict[str, Any] = {kind.__name__: kind for kind in (*_OPERATORS, *_OPERANDS, *_CACHED)}


class NotStorable(Exception):
    pass


class GraphWriter:
    """`constants` gathers the tensors that are no view of the checkpoint's, each once. They may
    grow by `room` bytes."""

    def __init__(self, finder: ViewFinder, constants: dict[str, Tensor], room: int) -> None:
        self._finder, self._constants, self._room = finder, constants, room
        self._tensors: dict[View, int] = {}
        self._matrices: dict[Matrix, int] = {}
        self._parts: list[dict[str, View]] = []

    def write(self, contents: Mapping[str, object]) -> dict[str, object]:
        written = {name: self._encode(each) for name, each in contents.items()}
        return {"contents": written, "tensors": [*self._tensors], "matrices": self._parts}

    def _encode(self, x: Any) -> object:
        kind = type(x).__name__
        if _TYPES.get(kind) is type(x):
            names = [field.name for field in fields(x)] if is_dataclass(x) else x._fields
            return {kind: {name: self._encode(getattr(x, name)) for name in names}}
        match x:
            case None | bool() | int() | float() | str():
                return x
            case np.generic():
                return x.item()
            case tuple() | list():
                return [*map(self._encode, x)]
            case torch.dtype():
                return {"dtype": name_of(x)}
            case torch.device():
                return {"device": None}
            case Tensor() | np.ndarray():
                view = self._view(x if isinstance(x, Tensor) else torch.tensor(x))
                at = self._tensors.setdefault(view, len(self._tensors))
                return {"tensor" if isinstance(x, Tensor) else "array": at}
            case Weight() | PanelMatrix():
                if x not in self._matrices:
                    self._matrices[x], parts = len(self._parts), vars(x.unpacked()).items()
                    self._parts.append({n: self._view(t) for n, t in parts if t is not None})
                return {"matrix": self._matrices[x]}
            case ops.Graph():
                return {"graph": self._encode_graph(x)}
        raise NotStorable(f"{getattr(x, 'name', kind)} runs in torch")

    def _encode_graph(self, graph: ops.Graph) -> object:
        """Values are numbered as they are made."""
        made = [*graph.inputs, *(value for node in graph.nodes for value in node.outputs)]
        number = {value: at for at, value in enumerate(made)}
        return {
            "values": [(int(value.width), name_of(value.dtype)) for value in made],
            "inputs": len(graph.inputs),
            "nodes": [(self._encode(op), [number[v] for v in read]) for op, read, _ in graph.nodes],
            "output": number[graph.output],
            "token": graph.token,
        }

    def _view(self, tensor: Tensor) -> View:
        if tensor.dim() == 2 and (found := self._finder.find(tensor)):
            return found
        own = tensor.detach().clone(memory_format=torch.contiguous_format)
        digest = hashlib.sha256(own.view(-1).view(torch.uint8).numpy().data)
        digest.update(f"{own.dtype} {own.shape}".encode())
        key = OWN + digest.hexdigest()[:16]
        self._room -= 0 if key in self._constants else own.nbytes
        if self._room < 0:
            raise NotStorable("its weights are converted as they are read")
        return View.of(key, own := self._constants.setdefault(key, own), own, own.dtype)


class GraphReader:
    """No tensor that it gives is a view of a file. What is out of range raises."""

    def __init__(self, tensors: Mapping[str, Tensor], pack: Callable[[Weight], Matrix]) -> None:
        self._stored, self._pack = tensors, pack
        self._unread, self._lock = Counter[str](), threading.Lock()

    def read(self, data: Mapping[str, Any]) -> dict[str, Any]:
        copies = [{"values": View(*view)} for view in data["tensors"]]
        matrices = [{name: View(*view) for name, view in own.items()} for own in data["matrices"]]
        self._unread.update(view.key for parts in copies + matrices for view in parts.values())
        with (
            progress(len(matrices), "Packing weights", "layer", leave=False) as bar,
            create_packing_pool() as pool,
        ):
            tensors = pool.map(partial(self._take, lambda values: values.clone()), copies)
            self._matrices = []
            for matrix in pool.map(partial(self._take, self._pack_parts), matrices):
                self._matrices.append(matrix)
                bar.update()
            self._tensors = [*tensors]
        return {name: self._decode(each) for name, each in data["contents"].items()}

    def _pack_parts(self, **parts: Tensor) -> Matrix:
        return self._pack(Weight(**parts))

    def _take(self, make: Callable[..., Any], parts: Mapping[str, View]) -> Any:
        """A stored tensor is let go after its last use, so that the model is never held twice."""
        made = make(**{name: view.read(self._stored) for name, view in parts.items()})
        for view in parts.values():
            with self._lock:
                self._unread[view.key] -= 1
                is_last = not self._unread[view.key]
            if is_last:
                discard(self._stored[view.key])
        return made

    def _decode(self, x: Any) -> Any:
        if isinstance(x, list):
            return tuple(map(self._decode, x))
        if not isinstance(x, dict):
            return _count(x) if type(x) is int else x
        ((kind, own),) = x.items()
        match kind:
            case "dtype":
                return dtype_named(own)
            case "device":
                return _CPU
            case "tensor":
                return self._tensors[_count(own)]
            case "array":
                return self._tensors[_count(own)].numpy()
            case "matrix":
                return self._matrices[_count(own)]
            case "graph":
                return self._decode_graph(**own)
        return _TYPES[kind](**{name: self._decode(each) for name, each in own.items()})

    def _decode_graph(
        self, values: list, inputs: int, nodes: list, output: int, token: Any
    ) -> ops.Graph:
        """A node reads only values that were made before it, and makes the next, or none."""
        made = [ops.Value(_count(width, 1), dtype_named(dtype), _CPU) for width, dtype in values]
        known, decoded = _count(inputs, 1), []
        for stored, read in nodes:
            if not isinstance(op := self._decode(stored), _OPERATORS):
                raise ValueError(f"{type(op).__name__} is not an operator")
            given = tuple(made[_count(at, 0, known)] for at in read)
            decoded.append(ops.Node(op, given, () if type(op) is ops.Store else (made[known],)))
            known += len(decoded[-1].outputs)
        if known != len(made) or token not in ("each", "first", "last"):
            raise ValueError("its values are not those of its nodes")
        return ops.Graph(tuple(made[:inputs]), tuple(decoded), made[_count(output)], token)


def _count(number: object, least: int = 0, limit: int = 2**31) -> int:
    if type(number) is not int or not least <= number < limit:
        raise ValueError(f"{number!r} is out of range")
    return number
