"""llama.cpp. `python -m benchmarks.llama_cpp_peer CACHE` builds its library for this processor.

A packaged build is no fair peer: some use none of the processor's wide instructions.
"""

import os
import subprocess
import sys
import tarfile
import tempfile
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from .harness import Probed
from .workloads import Rows

_PACKAGE = "llama_cpp_python-*"  # it has a copy of llama.cpp, and bindings for that version
_OFF = ("COMMON", "TESTS", "EXAMPLES", "TOOLS", "SERVER", "APP")


def built_in(cache: Path) -> Path | None:
    home = cache / "llama.cpp"
    return home if any(home.glob("build/bin/libllama.*")) else None


def _build(home: Path) -> None:
    """It takes some minutes."""
    if not any(home.glob(_PACKAGE)):
        with tempfile.TemporaryDirectory() as scratch:
            download = ["download", "--quiet", "--no-deps", "--no-binary", "llama-cpp-python"]
            pip = [sys.executable, "-m", "pip", *download, "llama-cpp-python", "--dest", scratch]
            subprocess.run(pip, check=True)
            with tarfile.open(next(Path(scratch).iterdir())) as archive:
                archive.extractall(home, filter="data")
    source = max(home.glob(_PACKAGE)) / "vendor" / "llama.cpp"
    options = ["-DGGML_NATIVE=ON", *(f"-DLLAMA_BUILD_{part}=OFF" for part in _OFF)]
    for arguments in (
        ["-S", source, "-B", home / "build", "-DCMAKE_BUILD_TYPE=Release", *options],
        ["--build", home / "build", "--target", "llama", "-j", os.cpu_count()],
    ):
        subprocess.run(["cmake", *map(str, arguments)], check=True)


def llama_cpp(home: Path, gguf: Path) -> Probed:
    """It takes rows one at a time. Its outputs are the logits after each of some tokens."""
    os.environ["LLAMA_CPP_LIB_PATH"] = str(home / "build" / "bin")
    sys.path.append(str(max(home.glob(_PACKAGE))))
    from llama_cpp import Llama

    threads = dict.fromkeys(("n_threads", "n_threads_batch"), os.cpu_count())
    load = partial(Llama, str(gguf), n_ctx=1024, flash_attn=True, verbose=False, **threads)
    model = load()

    def generate(rows: Rows) -> int:
        made = 0
        for row in rows:
            prompt = model.tokenize(row["prompt"].encode(), add_bos=False)
            tokens = [*islice(model.generate(prompt, temp=0), row["max_tokens"])]
            model.detokenize(tokens)  # the others give text, so it must too
            made += len(tokens)
        return made

    def logits(tokens: list[int]) -> np.ndarray:
        scorer = load(logits_all=True)
        scorer.eval(tokens)
        return scorer.scores[: len(tokens)].copy()

    return Probed(generate, logits)


if __name__ == "__main__":
    _build(Path(sys.argv[1], "llama.cpp").resolve())
