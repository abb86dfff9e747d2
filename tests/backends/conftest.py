import platform
import shutil

import pytest
import torch

from mlflow_stoker.backends import catalog
from mlflow_stoker.backends.cpu.backend import CpuBackend
from tests.support.replay import Replayed
from tests.support.replayers import built

NATIVE = {backend.description.split()[1]: backend for backend in catalog.variants("cpu")}
COMPILED = [*NATIVE, *(f"{name}-sanitized" for name in NATIVE)]
if platform.machine() == "x86_64":
    COMPILED += ["neon-emulated", "neondot-emulated"]
    COMPILED += [pytest.param("neoni8mm-emulated", marks=pytest.mark.slow)]


def replayer(how):
    if how == "sanitized":
        return ["env", "ASAN_OPTIONS=detect_leaks=0", built(how)]
    if not (shutil.which("aarch64-linux-gnu-gcc") and shutil.which("qemu-aarch64")):
        pytest.skip("it needs Debian's gcc-aarch64-linux-gnu, libc6-dev-arm64-cross, qemu-user")
    return ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", built(how)]


@pytest.fixture(params=COMPILED)
def backend(request, monkeypatch):
    """Each form of the CPU's backend. CUDA's has test_triton.py, and tests/gpu."""
    name, _, how = request.param.partition("-")
    torch.manual_seed(0)
    if how:
        kernels = Replayed(replayer(how), name, monkeypatch)
        yield CpuBackend(kernels)
        kernels.close()
    else:
        yield NATIVE[name]


@pytest.fixture(params=NATIVE)
def compiled(request):
    torch.manual_seed(0)
    return NATIVE[request.param]


@pytest.fixture
def fastest():
    return next(iter(NATIVE.values()))
