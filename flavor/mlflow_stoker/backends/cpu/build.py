"""Compiles csrc/ into one shared library. setup.py runs this, so it imports nothing of ours."""

import hashlib
import os
import platform
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCES = Path(__file__).with_name("csrc")
# Left to itself the compiler would fuse products and sums in some copies of a loop and not in
# others, and a row's bits would depend on which copy it met.
_FLAGS = ("-std=gnu11", "-O2", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden")
_AVX2, _AVX512 = "-mavx2 -mfma -mf16c", "-mavx512f -mfma -mavx512bw"
_DOTS = f"{_AVX512} -mavx512bf16 -mavx512vnni -DDOTS"
_SDOT = "-march=armv8.2-a+dotprod"
_ARM = {"neoni8mm": f"{_SDOT}+i8mm", "neondot": _SDOT, "neon": ""}
_REQUIRED = ("avx512", "avx2", "neon")  # the others are left out if the compiler is too old
INSTRUCTION_SETS = {  # fastest first, each with its flags
    "x86_64": {
        "amx": f"{_DOTS} -DAMX",
        "avx512bf16": _DOTS,
        "avx512vnni": f"{_AVX512} -mavx512vnni",
        "avx512": _AVX512,
        "avxvnni": f"{_AVX2} -mavxvnni",
        "avx2": _AVX2,
    },
    "aarch64": _ARM,
    "arm64": _ARM,
}


class BuildError(Exception):
    pass


def library_name() -> str:
    """It names the platform and the sources, so that a stale or foreign library is never loaded."""
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(SOURCES.glob("*.[ch]"))))
    return f"kernels-{sys.platform}-{platform.machine()}-{digest.hexdigest()[:12]}.so"


def build(
    target: Path,
    *,
    compiler: str | None = None,
    machine: str | None = None,
    flags: Sequence[str] = ("-shared",),
) -> None:
    """`flags` are given both when compiling and when linking."""
    machine = machine or platform.machine()
    if machine not in INSTRUCTION_SETS or os.name != "posix":
        raise BuildError(f"there are no kernels for {sys.platform} on {machine}")
    command = [*shlex.split(compiler or os.environ.get("CC") or "cc"), *_FLAGS, "-fPIC", *flags]
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with (
            tempfile.TemporaryDirectory(dir=target.parent) as scratch,
            ThreadPoolExecutor() as pool,
        ):
            sets = INSTRUCTION_SETS[machine]
            built = pool.map(lambda name: _compile(command, name, sets[name], scratch), sets)
            objects = [argument for arguments in built for argument in arguments]
            _run([*command, f"{SOURCES}/library.c", *objects, "-lm", "-o", f"{scratch}/library"])
            Path(scratch, "library").replace(target)  # at once, as several workers may be building
    except OSError as error:
        raise BuildError(f"{error.strerror}: {error.filename}") from None


def _compile(command: list[str], name: str, flags: str, folder: str) -> list[str]:
    """The arguments that link one instruction set into the library."""
    own = [*flags.split(), f"-DKERNELS={name}_kernels", "-c", f"{SOURCES}/kernels.c"]
    try:
        _run([*command, *own, "-o", f"{folder}/{name}.o"])
    except BuildError:
        if name not in _REQUIRED and "-Werror" not in command:
            return []
        raise
    return [f"-DHAS_{name}", f"{folder}/{name}.o"]


def _run(command: list[str]) -> None:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        raise BuildError(f"{command[0]}: {done.stderr.strip()[-600:] or 'it failed'}")
