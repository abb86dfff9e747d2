"""`stoker doctor`."""

import os
import platform
import re
import shutil
import subprocess
import sysconfig
import tempfile
from collections.abc import Iterator
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import click

from ..errors import CompanionError, SettingsError, describe, diagnose_companions
from ..settings import Settings
from ..version import __version__

_COLOURS = {"FAIL": "red", "note": "yellow", "ok": "green"}


class Finding(NamedTuple):
    subject: str
    state: str
    remedy: str | None = None
    fatal: bool = False

    def __str__(self) -> str:
        mark = "FAIL" if self.fatal else "note" if self.remedy else "ok"
        line = f"{click.style(f'{mark:<4}', fg=_COLOURS[mark])}  {self.subject:<16} {self.state}"
        return f"{line}\n{'':<23}{self.remedy}" if self.remedy else line


@click.command()
@click.option(
    "--check",
    "thorough",
    is_flag=True,
    help="Also compare the kernels, and small random models, with transformers on these devices.",
)
def doctor(thorough: bool) -> None:
    """Report on this host, with a remedy for each problem. Exits 1 if models cannot load."""
    fatal = False
    checks = [_versions, _companions, _environment, _devices, _kernels, _java]
    for check in checks + [_trials] * thorough:
        try:
            findings = list(check())
        except Exception as error:
            remedy = "Reinstall the package and its dependencies in a new environment."
            findings = [Finding(check.__name__[1:], describe(error), remedy, fatal=True)]
        for finding in findings:
            click.echo(str(finding))
            fatal |= finding.fatal
    raise SystemExit(fatal)


def _versions() -> Iterator[Finding]:
    from packaging.requirements import Requirement

    yield Finding("mlflow-stoker", f"{__version__} on Python {platform.python_version()}")
    for needed in map(Requirement, metadata.requires("mlflow-stoker") or []):
        if needed.marker:
            continue
        found = _find_version(needed.name)
        good = found is not None and needed.specifier.contains(found, prereleases=True)
        remedy = None if good else f"pip install '{needed}'"
        yield Finding(needed.name, found or "not installed", remedy, fatal=not good)
    # The two write the same files, so an upgrade of one alone leaves a mixture.
    whole, skinny = _find_version("mlflow"), _find_version("mlflow-skinny")
    if whole is None:
        yield Finding("mlflow", "not installed; only `mlflow server` and `mlflow ui` need it")
    elif skinny and whole != skinny:
        remedy = f"pip install mlflow=={skinny}"
        yield Finding("mlflow", f"{whole}, beside mlflow-skinny {skinny}", remedy)


def _find_version(name: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=name)), None)


def _companions() -> Iterator[Finding]:
    try:
        with diagnose_companions():
            from transformers import PreTrainedModel  # noqa: F401
    except CompanionError as error:
        name = str(error.name)
        state = f"{_find_version(name)}, beside torch {_find_version('torch')}"
        yield Finding(name, state, str(error), fatal=True)


def _environment() -> Iterator[Finding]:
    try:
        given = Settings.resolve({}, {}).given()
    except SettingsError as error:
        yield Finding("environment", str(error), "Correct or unset that variable.", fatal=True)
    else:
        yield Finding("environment", f"sets {given}" if given else "no STOKER_ settings")


def _devices() -> Iterator[Finding]:
    import torch

    from ..devices.cgroups import container_headroom
    from ..devices.host import inspect_host
    from ..planning.plan import size

    host = inspect_host()
    limited = " under the container's limit" if host.cpu_free in container_headroom() else ""
    vectors = torch.backends.cpu.get_cpu_capability()
    yield Finding(
        "cpu", f"{host.cpu_threads} threads, {vectors}, {size(host.cpu_free)} free{limited}"
    )
    driver = _read_output("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
    if driver:
        yield Finding("driver", f"NVIDIA {driver.splitlines()[0]}, torch CUDA {torch.version.cuda}")
    for gpu in host.gpus:
        ability = "bfloat16" if gpu.bfloat16 else "no bfloat16"
        yield Finding(
            gpu.name, f"{torch.cuda.get_device_name(gpu.name)}, {size(gpu.free)} free, {ability}"
        )
        yield from _check_torch_build(torch.cuda.get_device_capability(gpu.name))
    if host.gpus:
        return
    if not driver:
        yield Finding("gpu", "no NVIDIA driver, so models run on the CPU")
    elif torch.version.cuda is None:
        yield Finding(
            "gpu", "torch is a CPU build", "Install a CUDA build of torch to use the GPU."
        )
    else:
        remedy = "Check CUDA_VISIBLE_DEVICES, and that the driver supports torch's CUDA version."
        yield Finding("gpu", "torch sees no GPU", remedy)


def _check_torch_build(capability: tuple[int, int]) -> Iterator[Finding]:
    """torch's code runs on its own generation of card, or as PTX on any later one."""
    import torch

    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    for kind, major, minor in built:
        oldest = int(major), int(minor)
        if oldest <= capability and (kind == "compute" or oldest[0] == capability[0]):
            return
    state = f"torch {torch.__version__} has no code for sm_{capability[0]}{capability[1]}"
    remedy = (
        "Install its cu126 build, the last for a V100 and older cards: pip install "
        "--force-reinstall torch --index-url https://download.pytorch.org/whl/cu126"
        if capability < (7, 5)
        else "Install a build of torch for a newer CUDA."
    )
    yield Finding("torch build", state, remedy, fatal=True)


def _kernels() -> Iterator[Finding]:
    import torch

    from ..backends.catalog import obstacles, variants
    from ..model_info.quantization.bitsandbytes_import import import_bitsandbytes

    bitsandbytes = import_bitsandbytes()

    if obstacle := obstacles().get("cpu"):
        yield Finding("cpu backend", "unavailable, so the slower reference runs", f"{obstacle}.")
    else:
        yield Finding("cpu backend", variants("cpu")[0].description)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    bitsandbytes.functional.quantize_4bit(torch.ones(64, 64, device=device), quant_type="nf4")
    yield Finding("quantization", f"bitsandbytes works on {device}")
    if device == "cuda":
        yield _check_triton()


def _check_triton() -> Finding:
    """It compiles a little C for Python at its first launch."""
    slower = "so the slower reference runs"
    if find_spec("triton") is None:
        remedy = "Reinstall torch's CUDA build with its dependencies, which include Triton."
        return Finding("cuda backend", f"Triton is missing, {slower}", remedy)
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if not (compiler and Path(sysconfig.get_path("include"), "Python.h").is_file()):
        remedy = "Install gcc and Python's headers (on Debian, python3-dev)."
        return Finding("cuda backend", f"Triton cannot build its launchers, {slower}", remedy)
    return Finding("cuda backend", "Triton kernels, checked at each load; --check tries them now")


def _trials() -> Iterator[Finding]:
    from ..api.trial import trials
    from ..devices.host import inspect_host
    from ..loader.probes import cause_of

    with tempfile.TemporaryDirectory(prefix="stoker-doctor-") as scratch:
        for subject, trial in trials(inspect_host().gpus, Path(scratch)):
            try:
                yield Finding(subject, trial())
            except Exception as error:
                remedy = "Please report this output. `backend='reference'` avoids our kernels."
                yield Finding(subject, cause_of(error), remedy, fatal=True)


def _java() -> Iterator[Finding]:
    home = os.environ.get("JAVA_HOME")
    banner = _read_output(os.path.join(home, "bin", "java") if home else "java", "-version")
    version = re.search(r'version "((\d+)[^"]*)"', banner)
    remedy = "Only Spark needs it: install a JDK, 17 or later, and set JAVA_HOME."
    enough = version is not None and int(version[2]) >= 17
    yield Finding("java", version[1] if version else "not found", None if enough else remedy)


def _read_output(*command: str) -> str:
    if shutil.which(command[0]) is None:
        return ""
    done = subprocess.run(command, capture_output=True, text=True, timeout=30, check=False)
    return (done.stdout + done.stderr).strip() if done.returncode == 0 else ""
