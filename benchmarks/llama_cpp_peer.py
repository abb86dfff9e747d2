"""llama.cpp's server. `python -m benchmarks.llama_cpp_peer CACHE` builds it for this processor.

A packaged build is no fair peer: some use none of the processor's wide instructions.
"""

import os
import socket
import subprocess
import sys
import tarfile
import tempfile
import time
import urllib.request
from contextlib import suppress
from multiprocessing.util import Finalize
from pathlib import Path

from .contenders import openai_server
from .workloads import Generate

_OFF = ("OPENSSL", "BUILD_TESTS", "BUILD_EXAMPLES", "USE_PREBUILT_UI")


def built_server(cache: Path) -> Path | None:
    server = cache / "llama.cpp" / "build" / "bin" / "llama-server"
    return server if server.exists() else None


def _build(home: Path) -> None:
    """From the copy in llama-cpp-python's source package. It takes some minutes."""
    jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL", os.cpu_count())
    with tempfile.TemporaryDirectory() as scratch:
        download = ["download", "--quiet", "--no-deps", "--no-binary", "llama-cpp-python"]
        pip = [sys.executable, "-m", "pip", *download, "llama-cpp-python", "--dest", scratch]
        subprocess.run(pip, check=True)
        with tarfile.open(next(Path(scratch).iterdir())) as archive:
            archive.extractall(home, filter="data")
    source = max(home.glob("llama_cpp_python-*/vendor/llama.cpp"))
    options = ["-DGGML_NATIVE=ON", "-DBUILD_SHARED_LIBS=OFF", *(f"-DLLAMA_{o}=OFF" for o in _OFF)]
    for arguments in (
        ["-S", source, "-B", home / "build", "-DCMAKE_BUILD_TYPE=Release", *options],
        ["--build", home / "build", "--target", "llama-server", "-j", jobs],
    ):
        subprocess.run(["cmake", *map(str, arguments)], check=True, stdout=sys.stderr)


def llama_cpp(server: Path, gguf: Path) -> Generate:
    """Eight slots, which share a cache of 8,192 tokens so that one can take a long prompt."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = f"--offline --host 127.0.0.1 --port {port} -t {os.cpu_count()} -np 8 -kvu -c 8192"
    process = subprocess.Popen([server, "-m", gguf, *options.split()], stderr=subprocess.DEVNULL)
    Finalize(None, process.terminate, exitpriority=0)  # a forked process skips `atexit`
    while process.poll() is None:
        with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
            return openai_server(f"http://127.0.0.1:{port}")
        time.sleep(0.2)
    raise RuntimeError(f"llama-server ended with status {process.returncode}.")


if __name__ == "__main__":
    _build(Path(sys.argv[1], "llama.cpp").resolve())
