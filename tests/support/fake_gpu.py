"""Loads a model on fake GPUs, by the loader's own passes, and counts what a step asks of them.

A fake tensor has a shape and a device and no values. Read on the host it is all ones, so that every
comparison at load passes. This changes torch for the whole process: run it in one of its own.
"""

import ctypes
import math
import subprocess
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from unittest.mock import Mock, patch

import torch
from accelerate.hooks import attach_align_device_hook_on_blocks
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import JITFunction

from mlflow_stoker.backends.cuda import card
from mlflow_stoker.backends.cuda.backend import CudaBackend
from mlflow_stoker.backends.cuda.capture import OnTheDevice, Recorder
from mlflow_stoker.backends.operands import NF4_GROUP, Weight
from mlflow_stoker.devices import memory
from mlflow_stoker.devices.peers import Peers
from mlflow_stoker.engine.batch import Span, StateSegment
from mlflow_stoker.engine.request import Request
from mlflow_stoker.graph.trace import Tracer
from mlflow_stoker.layers.linear import Linear
from mlflow_stoker.loader import backend_check, cache_passes, decoder_passes, stock
from mlflow_stoker.loader.load import run_passes
from mlflow_stoker.loader.packing import pack_weights
from mlflow_stoker.loader.passes import Load, Replica
from mlflow_stoker.loader.tensor_parallel import worker
from mlflow_stoker.loader.tensor_parallel.sharding import Sharder
from mlflow_stoker.model_info.checkpoint import Checkpoint, Head
from mlflow_stoker.model_info.engine_config import create_engine_config
from mlflow_stoker.model_info.meta_model import build_meta_model
from mlflow_stoker.model_info.moe import Expert, hold_experts
from mlflow_stoker.planning.footprint import is_within
from mlflow_stoker.planning.hardware import Hardware, parse_gpus
from mlflow_stoker.runners.cuda_graph import DecodeGraphs
from mlflow_stoker.settings import Settings
from tests.support.tiny import byte_tokenizer

# A CPU build has no device guard for CUDA, and indexing needs one.
_GUARD = """#include <c10/core/impl/DeviceGuardImplInterface.h>
using Guard = c10::impl::NoOpDeviceGuardImpl<c10::DeviceType::CUDA>;
C10_REGISTER_GUARD_IMPL(CUDA, Guard);
"""
_MULTIPROCESSORS = {"T4": 40, "A10G": 80, "A100-80GB": 108, "H100": 132}
# Passes that take long, and have nothing to find where there are no values.
_IDLE = (decoder_passes.check_continuous_batching, cache_passes.warm_up)
# Operators that touch only part of their first operand, or that do not read it.
_GATHERS = {"embedding", "index", "index_select", "gather"}
_SCATTERS = {"index_put_", "index_copy_", "index_add_", "scatter_", "scatter_add_"}
_WRITES = {"copy_", "fill_", "zero_"}
_READS = {"_local_scalar_dense", "equal"}  # they give the host a number


def decoding(rows, sampling):
    """A batch of rows that have read 500 tokens and written 100."""
    request, history = Request((5,) * 500, 200, sampling), [5] * 600
    return [
        Span(row, request, history, 599, 600, {"full": [row] * 38}, (StateSegment(1, row, row),))
        for row in range(rows)
    ]


def _tensors(*values):
    return [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]


def _storage(tensor):
    return tensor.untyped_storage()._cdata


def _address(tensor):
    return (_storage(tensor) << 12) + tensor.storage_offset() * tensor.itemsize


def _size(tensor):
    """Its bytes, of which those that it repeats count once."""
    sides = (side for side, step in zip(tensor.shape, tensor.stride(), strict=True) if step)
    return math.prod(sides) * tensor.itemsize


def _is_masking(operator, given):
    return operator is torch.ops.aten.index.Tensor and given[1].dtype == torch.bool


class _OnlyCudaIsFake(FakeTensorMode):
    def dispatch(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operator.overloadpacket.__name__ in ("to", "item", "is_nonzero"):
            with self:
                return operator.decompose(*args, **kwargs)
        given, target = _tensors(args, kwargs), kwargs.get("device")
        fakes = [each for each in given if isinstance(each, FakeTensor)]
        if not fakes and getattr(target, "type", None) != "cuda":
            return operator(
                *args, **kwargs | ({"pin_memory": False} if "pin_memory" in kwargs else {})
            )
        if _is_masking(operator, given):
            with self:
                return args[0].flatten(0, given[1].dim() - 1).clone()
        if operator is torch.ops.aten.equal.default:
            return args[0].shape == args[1].shape
        if operator is torch.ops.aten._local_scalar_dense.default:
            return torch.ones((), dtype=args[0].dtype).item()
        if operator is torch.ops.aten.copy_.default and not isinstance(args[0], FakeTensor):
            return args[0].fill_(1)
        if fakes and getattr(target, "type", None) == "cpu":
            return torch.ones(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
        return super().dispatch(operator, types, args, kwargs)


class Counts(TorchDispatchMode):
    """An operator moves each of its operands and results once, and so does a Triton kernel. Of the
    cache and embeddings that moves only the step's rows, and of experts those that are chosen."""

    def __init__(self):
        super().__init__()
        self.seen = Counter()
        self.made = {}  # the step's own tensors, which are kept so that no address is used again
        self.tables, self.tokens = set(), 0  # with a row for each token, and how many are used
        self.states, self.rows = set(), 0
        self.experts = 1

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "prim":
            return operator(*args)
        kwargs = kwargs or {}
        with self:  # in inference mode, one operator may stand for several
            if (result := operator.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        result = operator(*args, **kwargs)
        given, made = _tensors(args, kwargs), _tensors(result)
        name = operator.overloadpacket.__name__
        places = {str(tensor.device) for tensor in given + made if tensor.is_cuda or tensor.dim()}
        if (name in _READS or _is_masking(operator, given)) and given[0].is_cuda:
            self.seen["host reads"] += 1
        if not made or places <= {"cpu"}:
            return result
        if fresh := _storage(made[0]) not in map(_storage, given):
            self.made |= {_storage(each): each for each in made}
        if "empty" in name:
            return result
        if len(places - {"cpu"}) > 1:
            self.seen["copies between cards"] += 1
        elif len(places) > 1 and not made[0].is_cuda:
            self.seen["host reads"] += 1
        elif len(places) > 1:
            queued = kwargs.get("non_blocking") or any(each is True for each in args)
            self.seen["queued copies" if queued else "blocking copies"] += 1
        elif fresh or (operator._schema.is_mutable and torch.Tag.inplace_view not in operator.tags):
            if name in _GATHERS:
                given = given[1:] + made
            elif name in _SCATTERS:
                given, made = given[1:], given[-1:]
            elif name in _WRITES or name.startswith("new_") or name.endswith("_like"):
                given = given[1:]
            self.add(name, sum(map(_size, given + made)))
        return result

    def add(self, name, size):
        self.seen.update({"launches": 1, "bytes": size})
        self.seen.update({f"launches of {name}": 1, f"bytes of {name}": size})

    def launch(self, kernel, *given, **named):
        tensors = {(own.data_ptr(), own.shape): own for own in _tensors(given, named)}.values()
        assert len({each.device for each in tensors}) == 1
        self.add(kernel.__name__, sum(map(self._moved, tensors)))

    def _moved(self, tensor):
        if _storage(tensor) in self.tables:
            return _size(tensor) // len(tensor) * self.tokens
        if _storage(tensor) in self.states:
            return 2 * _size(tensor) // len(tensor) * self.rows
        # A kernel is shown one expert's weights, and finds the others from there.
        return round(_size(tensor) * (1 if _storage(tensor) in self.made else self.experts))


def _register_guard():
    root = Path(torch.__file__).parent
    if torch.backends.cuda.is_built():
        return
    with tempfile.TemporaryDirectory() as folder:
        command = ["c++", "-std=c++20", "-shared", "-fPIC", "-xc++", "-", f"-I{root}/include"]
        command += [f"-L{root}/lib", "-lc10", "-o", f"{folder}/guard.so"]
        subprocess.run(command, input=_GUARD.encode(), check=True)
        ctypes.CDLL(f"{folder}/guard.so")


class FakeGpu:
    def __init__(self):
        _register_guard()
        self._mode, self.counts = _OnlyCudaIsFake(allow_non_fake_inputs=True), Counts()
        self._card, self._attended = None, 0
        self.on_launch = lambda kernel, *given, **named: None

    @contextmanager
    def active(self):
        counts = self.counts

        def trace(tracer, operator, types, args=(), kwargs=None, own=Tracer.__torch_dispatch__):
            """Only a fake tensor's device is asked for by an operator."""
            asks = operator.namespace == "prim"
            return operator(*args) if asks else own(tracer, operator, types, args, kwargs)

        def attention(*given, own=CudaBackend.attention):
            with patch.object(counts, "tokens", self._attended):
                return own(*given)

        def routed_linear(backend, x, grouped, choices, own=CudaBackend.routed_linear):
            count, (tokens, chosen) = len(grouped.matrices), choices.shape
            with patch.object(counts, "experts", count * (1 - (1 - chosen / count) ** tokens)):
                return own(backend, x, grouped, choices)

        def exchange(*tensors):
            counts.add("collective", sum(map(_size, _tensors(tensors))) + _size(tensors[-1]))

        def launch(*given, **named):
            counts.launch(*given, **named)
            self.on_launch(*given, **named)

        replaced = [
            (Tracer, "__torch_dispatch__", trace),
            (CudaBackend, "attention", attention),
            (CudaBackend, "routed_linear", routed_linear),
            (JITFunction, "run", launch),
            (Recorder, "__init__", lambda recorder, device: None),
            (Recorder, "__call__", lambda recorder, work: self._record(recorder, work)),
            (DecodeGraphs, "probe", lambda *_: ()),
            (stock, "_CONTINUOUS", [each for each in stock._CONTINUOUS if each not in _IDLE]),
            (backend_check, "failure_of", lambda check: None),
            (card, "card_of", lambda device: self._card),
            (memory, "_LIBC", None),  # it must not be given these addresses
            (FakeTensor, "data_ptr", _address),
            (FakeTensor, "tolist", lambda tensor: tensor.cpu().tolist()),
            (FakeTensor, "as_subclass", lambda tensor, kind: tensor),
            (ThreadPoolExecutor, "map", lambda pool, *given: map(*given)),  # modes are a thread's
            (torch.Tensor, "pin_memory", lambda tensor: tensor),
            (torch.cuda, "device", lambda device: nullcontext()),
            (torch.distributed, "all_reduce", exchange),
            (torch.distributed, "all_gather", exchange),
            *((torch.cuda, name, Mock()) for name in ("Event", "current_stream", "synchronize")),
        ]
        with ExitStack() as stack:
            for each in replaced:
                stack.enter_context(patch.object(*each))
            with self._mode, torch.inference_mode():
                yield

    def count(self, runner, step):
        """Those launches that a CUDA graph makes are among them, and also under "replayed"."""
        self.counts = counts = Counts()
        counts.tokens = len(step.tokens)
        tables = [m.weight for m in runner.model.modules() if isinstance(m, torch.nn.Embedding)]
        if cache := getattr(runner, "cache", None):
            tables += [part for layer in cache.layers for part in (layer.keys, layer.values)]
            counts.states, counts.rows = {*map(_storage, cache.states)}, len(step.state_segments)
            self._attended = int(step.seq_lens.sum())
        counts.tables = {*map(_storage, tables)}
        with self.active(), counts:
            runner.execute(step)
        self.counts = Counts()  # the addresses that it knows may be used again
        return counts.seen

    def _record(self, recorder, work):
        def replay():
            before = self.counts.seen["launches"]
            work()
            self.counts.seen["replayed"] += self.counts.seen["launches"] - before

        if not vars(recorder):  # its other graphs differ only in size
            with OnTheDevice():
                work()
            recorder.checked = True
        return replay

    def load(self, config, gpus="T4", format="float16", head=Head.GENERATE, **settings):
        """The engine config, and its replica or that one's first rank."""
        hardware = Hardware(2**40, parse_gpus(gpus))
        named = hardware.gpus[0].card
        self._card = card.Card(named.capability[0], _MULTIPROCESSORS[named.name])
        # The planner need only leave room for the weights.
        planned = {"fp8": "int8", "w4a16": "nf4"}.get(format, format)
        settings |= {"dtype" if "float" in format else "quantization": planned}
        with tempfile.TemporaryDirectory() as folder:
            config.dtype, config.tie_word_embeddings = torch.bfloat16, False
            config.save_pretrained(folder)
            byte_tokenizer().save_pretrained(folder)
            given = Checkpoint(Path(folder)), head, Settings.of(settings), hardware
            own = create_engine_config(*given, this_host=False)
            assert own.plan.fits, own.plan
            model = build_meta_model(own.checkpoint, head, getattr(torch, own.plan.dtype))
            read = partial(_read_weights, model=model.eval(), format=format)
            with self.active(), patch.object(worker, "shard_weights", read):
                if (ranks := own.plan.tensor_parallel) > 1:
                    replica = worker.start_rank(own, Peers(0, ranks, "cuda:0"))
                else:
                    load = Load(own, own.plan.device_map)
                    passes = (read, pack_weights), stock.passes_for(load)
                    replica = run_passes(load, *passes) or load.replica()
        assert isinstance(replica, Replica), replica.cause
        return own, replica


def _read_weights(load, model, format, groups=None, peers=None):
    """In place of the pass of that name, or of `shard_weights`."""
    places, load.model = load.device_map, model

    def place(name):
        return places[
            max((key for key in places if is_within(name, key)), key=len, default=min(places))
        ]

    for name, module in model.named_modules():
        fake = partial(torch.empty_like, device=place(name))
        for key, own in module.named_parameters(recurse=False):
            setattr(module, key, torch.nn.Parameter(fake(own), requires_grad=False))
        for key, own in module.named_buffers(recurse=False):
            setattr(module, key, fake(own))
    if peers:
        sharder = Sharder(peers, load.backend, load.dtype, "none")
        sharder.shard(model, groups, quantizes_experts=False)
    if "float" not in format:
        _quantize(load, format)
    if len(set(places.values())) > 1:
        with patch("accelerate.hooks.set_module_tensor_to_device"):
            cards = {"": min(places.values())} | places
            attach_align_device_hook_on_blocks(model, cards, dict.fromkeys(places, False))


def _quantize(load, format):
    """Every linear layer but the head, and every expert."""
    for name, module in list(load.model.named_modules()):
        if type(module) is torch.nn.Linear and not name.startswith("lm_head"):
            weight = _quantized(Weight(module.weight, module.bias), format)
            load.model.set_submodule(name, Linear(load.backend, weight, load.dtype))
    for held in hold_experts(load.model).values():
        expert = Expert(*(own and _quantized(own, format) for own in held.expert(0)))
        held.expert = lambda index, expert=expert: expert


def _quantized(plain, format):
    """With the types and groups that checkpoints of the format commonly have."""
    new, (outputs, inputs) = plain.values.new_empty, plain.values.shape
    if format in ("int8", "fp8"):
        codes = new(outputs, inputs, dtype=torch.int8 if format == "int8" else torch.float8_e4m3fn)
        return Weight(codes, plain.bias, new(outputs, 1, dtype=torch.float32))
    codes = new(outputs, inputs // 2, dtype=torch.uint8)
    if format == "w4a16":
        return Weight(codes, plain.bias, new(outputs, inputs // 128))
    scales = new(outputs, inputs // NF4_GROUP, dtype=torch.float32)
    return Weight(codes, plain.bias, scales, new(16, dtype=torch.float32))
