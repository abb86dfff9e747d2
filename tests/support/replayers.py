"""Builds replay.c with the kernels, once for each state of their sources.

It needs only Python and the compilers, so CI runs it as a script while pip installs.
"""

import fcntl
import hashlib
import runpy
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
SOURCE = Path(__file__).with_name("replay.c")
KERNELS = runpy.run_path(str(ROOT / "flavor/mlflow_stoker/backends/cpu/build.py"))
STRICT = ["-Wall", "-Wextra", "-Wshadow", "-Werror"]
WAYS = {
    "sanitized": ("cc", None, [*STRICT, "-O0", "-fsanitize=address"]),
    "emulated": ("aarch64-linux-gnu-gcc", "aarch64", STRICT),
}


def built(how):
    compiler, machine, flags = WAYS[how]
    sources = [SOURCE, Path(__file__), Path(KERNELS["__file__"])]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]
    folder = ROOT / "build" / "replay" / f"{how}-{digest}"
    library = folder / KERNELS["library_name"]()
    program = library.with_suffix(".replay")
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not program.exists():
            KERNELS["build"](library, compiler=compiler, machine=machine, flags=["-shared", *flags])
            command = [compiler, *flags, "-pthread", f"-I{KERNELS['SOURCES']}", SOURCE, library]
            subprocess.run([*command, "-o", folder / "linked"], check=True)
            (folder / "linked").rename(program)
    return program


if __name__ == "__main__":
    for way in WAYS:
        built(way)
