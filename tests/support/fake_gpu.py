"""Counts what a step asks of a GPU, on fake tensors that have a shape and a device and no values.

It changes torch for the whole process, so run it in a process of its own.
"""

import ctypes
import subprocess
import tempfile
from collections import Counter
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
import transformers
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import JITFunction

from mlflow_stoker.backends.cuda import card
from mlflow_stoker.backends.cuda.backend import CudaBackend
from mlflow_stoker.backends.cuda.capture import OnTheDevice
from mlflow_stoker.backends.operands import Weight
from mlflow_stoker.engine.batch import Span
from mlflow_stoker.engine.kv_cache.groups import CacheConfig
from mlflow_stoker.engine.request import Request
from mlflow_stoker.layers import fusing
from mlflow_stoker.layers.linear import Linear
from mlflow_stoker.model_info.checkpoint import Checkpoint, Head
from mlflow_stoker.model_info.meta_model import read_spec
from mlflow_stoker.runners import cuda_graph
from mlflow_stoker.runners.decoder import DecoderRunner, survey_layers
from tests.support.names import QWEN_14B_SHAPE
from tests.support.triton import T4

# A CPU build has no device guard for CUDA, and indexing needs one.
_GUARD = """#include <c10/core/impl/DeviceGuardImplInterface.h>
using Guard = c10::impl::NoOpDeviceGuardImpl<c10::DeviceType::CUDA>;
C10_REGISTER_GUARD_IMPL(CUDA, Guard);
"""
_QWEN_14B = transformers.Qwen2Config(**QWEN_14B_SHAPE)


def decoding(rows, sampling):
    """A batch of rows that have read 500 tokens and written 100."""
    request, history = Request((5,) * 500, 200, sampling), [5] * 600
    return [Span(row, request, history, 599, 600, {"full": [row] * 38}) for row in range(rows)]


class Counts(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result, kwargs = operator(*args, **(kwargs or {})), kwargs or {}
        given, made = (
            [each for each in tree_leaves(part) if isinstance(each, torch.Tensor)]
            for part in ((args, kwargs), result)
        )
        places = {tensor.device.type for tensor in given + made if tensor.is_cuda or tensor.dim()}
        if not made or "cuda" not in places or "empty" in operator.__name__:
            return result
        if len(places) > 1:
            queued = kwargs.get("non_blocking") or any(each is True for each in args)
            self.seen["queued copies" if queued else "blocking copies"] += 1
        elif operator._schema.is_mutable or not given or not _same_memory(made[0], given[0]):
            self.seen["launches"] += 1
        return result


def _same_memory(first, second):
    return first.untyped_storage()._cdata == second.untyped_storage()._cdata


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
    """Reading a value of a fake tensor raises, so a step that passes has no such wait."""

    def __init__(self):
        _register_guard()
        self._mode, self._counts = FakeTensorMode(allow_non_fake_inputs=True), Counts()

    @contextmanager
    def active(self):
        def zeros(tensor):
            assert not tensor.is_cuda
            return np.zeros(tensor.shape, str(tensor.dtype).removeprefix("torch."))

        with (
            patch.object(
                JITFunction, "run", lambda *_, **__: self._counts.seen.update(["launches"])
            ),
            patch.object(card, "card_of", lambda device: T4._replace(multiprocessors=40)),
            patch.object(torch.cuda, "device", lambda device: nullcontext()),
            patch.object(FakeTensor, "numpy", zeros),
            patch.object(FakeTensor, "as_subclass", lambda tensor, kind: tensor),
            patch.object(torch.Tensor, "pin_memory", lambda tensor: tensor),
            self._mode,
            torch.inference_mode(),
        ):
            yield

    def count(self, work):
        self._counts.seen.clear()
        with self.active(), self._counts:
            work()
        return dict(self._counts.seen)

    def can_record(self, work):
        with self.active(), OnTheDevice():
            work()

    def add_graph(self, runner):
        """One for 256 rows, whose replay does nothing. Returns the work that it would record."""
        graphs = runner.graphs = cuda_graph.DecodeGraphs.__new__(cuda_graph.DecodeGraphs)
        graphs._sizes, graphs._widest, recorded = [256], 64, []
        with self.active():
            graphs._output = runner.model.lm_head.weight.new_empty(256, _QWEN_14B.vocab_size)
            graph = graphs._capture(runner, lambda work: recorded.append(work) or int, 256)
        graphs._graphs = {256: graph}
        return recorded[0]

    def runner(self, *, int8):
        """Of Qwen2.5-14B's shape, with fused blocks."""
        with tempfile.TemporaryDirectory() as folder:
            _QWEN_14B.save_pretrained(folder)
            checkpoint, backend = Checkpoint(Path(folder)), CudaBackend(packs_prompts=True)
            spec = read_spec(checkpoint, Head.GENERATE)
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(checkpoint.config).half().eval()
        norms = {}
        for module in model.modules():  # they are told by their values, which fake ones lack
            if "Norm" in type(module).__name__:
                module.weight = torch.nn.Parameter(torch.ones(module.weight.shape), False)
                norms[module] = fusing.norm_of(module)
        activation = fusing.activation_of(model.model.layers[0].mlp.act_fn)
        with self.active():
            for module in model.modules():
                for held in (module._parameters, module._buffers):
                    held |= {name: _fake(t.shape) for name, t in held.items() if t is not None}
            for name, module in list(model.model.named_modules()) if int8 else ():
                if type(module) is torch.nn.Linear:
                    codes = _fake(module.weight.shape, torch.int8)
                    weight = Weight(codes, module.bias, _fake((len(codes), 1), torch.float32))
                    model.model.set_submodule(name, Linear(backend, weight, torch.float16))
            for module, norm in norms.items():
                object.__setattr__(norm, "gain", module.weight)
            found = survey_layers(model)
            with patch.multiple(fusing, norm_of=norms.get, activation_of=lambda _: activation):
                fusing.fuse_norms(model, backend)
                assert fusing.fuse_decoder(model, spec, found.layers, calls_layers=True)
            return DecoderRunner(model, found, backend, CacheConfig.of(10_000, 16))


def _fake(shape, dtype=torch.float16):
    return torch.empty(shape, dtype=dtype, device="cuda:0")
