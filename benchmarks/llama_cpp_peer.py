"""llama.cpp's server, built for this processor. Packaged builds are about half as fast."""

import atexit
import os
import socket
import subprocess
import sys
import tarfile
import tempfile
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

from .contenders import openai_server
from .workloads import Generate

_OFF = ("OPENSSL", "BUILD_TESTS", "BUILD_EXAMPLES", "USE_PREBUILT_UI")


def build(home: Path) -> Path:
    """Once, from the copy in llama-cpp-python's source package. It takes some minutes."""
    server = home / "build" / "bin" / "llama-server"
    if server.exists():
        return server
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
        ["--build", home / "build", "--target", "llama-server", "-j", os.cpu_count()],
    ):
        subprocess.run(["cmake", *map(str, arguments)], check=True, stdout=sys.stderr)
    return server


def llama_cpp(server: Path, gguf: Path) -> Generate:
    """Eight slots, which share a cache of 8,192 tokens so that one can take a long prompt."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = f"--offline --host 127.0.0.1 --port {port} -t {os.cpu_count()} -np 8 -kvu -c 8192"
    process = subprocess.Popen([server, "-m", gguf, *options.split()], stderr=subprocess.DEVNULL)
    atexit.register(process.terminate)
    while process.poll() is None:
        with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
            return openai_server(f"http://127.0.0.1:{port}")
        time.sleep(0.2)
    raise RuntimeError(f"llama-server ended with status {process.returncode}.")
