"""What a logged model needs in order to run: pinned requirements, and a copy of this package."""

import hashlib
import io
import re
import sys
from functools import cache
from importlib import metadata
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

import mlflow
from transformers.dynamic_module_utils import get_imports

from ..backends.cpu import library
from ..model_info.checkpoint import Checkpoint
from ..model_info.processors import media_packages
from ..model_info.quantization.prequantized import packages_for
from ..resolve import checksums, files
from ..resolve.manifest import CODE, FORMAT_VERSION

SERVER_SCRIPT = "stoker_serve.py"
# What our server needs beside the requirements of every model.
SERVER_PACKAGES = ("fastapi", "prometheus-client", "python-multipart", "starlette", "uvicorn")
_PACKAGE = Path(__file__).parents[1]
_REQUIRED = (
    "mlflow",
    "accelerate",
    "bitsandbytes",
    "huggingface-hub",
    "jsonschema",
    "llguidance",
    "numpy",
    "pandas",
    "psutil",
    "pyarrow",
    "pydantic",
    "rich",
    "safetensors",
    "tokenizers",
    "torch",
    "tqdm",
    "transformers",
)
_CAPPED = ("numpy", "pandas", "pyarrow")  # by the whole of MLflow, and not by mlflow-skinny
_LOADER = '''\
"""Loads this model with the installed mlflow-stoker, or else with the copy under code/."""
{unpacking}

try:
    entry = importlib.import_module("mlflow_stoker.packaging.entry")
except ModuleNotFoundError as error:
    if error.name != "mlflow_stoker":
        raise
    entry = None
if entry is None or entry.FORMAT_VERSION < {version}:
    archive = Path(__file__).parent / "{archive}"
    entry = import_carried(archive, "{digest}", "packaging.entry")
importlib.import_module("mlflow.models").set_model(entry.python_model())
'''
_SERVER = '''\
"""`stoker serve` for this model, with the copy of mlflow-stoker under code/."""
{unpacking}

root = Path(__file__).parent.resolve()
import_carried(root / "{archive}", "{digest}", "cli.entrypoint").serve_carried(root)
'''


def mlflow_is_before(*version: int) -> bool:
    return tuple(map(int, mlflow.__version__.split(".")[:2])) < version


def default_requirements() -> list[str]:
    pins = [_pin(name) for name in _REQUIRED]
    # Without that very release here, its caps are unknown, so pip may go lower to meet them.
    if mlflow.__version__ not in {each.version for each in metadata.distributions(name="mlflow")}:
        pins = [p.replace("==", "<=") if p.partition("==")[0] in _CAPPED else p for p in pins]
    # Before 3.11, MLflow's scoring server calls `app.route`, which Starlette 1.0 removed.
    return [*pins, "starlette==0.52.1"] if mlflow_is_before(3, 11) else pins


def server_requirements() -> list[str]:
    return [*map(_pin, SERVER_PACKAGES)]


def checkpoint_requirements(stored: Checkpoint) -> list[str]:
    """What this checkpoint's own code, inputs or quantization need besides the defaults."""
    needed = {*packages_for(stored), *media_packages(stored)}
    # Such a file is stored only if tokenizer.json would not do.
    if files.select(files.list_files(stored.folder), files.NEED_A_LIBRARY):
        needed |= {*filter(_is_installed, ("sentencepiece", "protobuf", "tiktoken"))}
    code = map(stored.path, files.list_own_code(stored))
    if imported := {name for path in code for name in get_imports(path)}:
        providers = metadata.packages_distributions()
        needed |= {provider for name in imported for provider in providers.get(name, ())}
    needed = {re.sub(r"[-_.]+", "-", name).lower() for name in needed}
    needed -= {*_REQUIRED, "mlflow-skinny", "mlflow-tracing", "mlflow-stoker"}
    return [_pin(name) if _is_installed(name) else name for name in sorted(needed)]


def _is_installed(name: str) -> bool:
    return any(metadata.distributions(name=name))


def _pin(name: str) -> str:
    """Without a local label such as `+cpu`, which no index can resolve."""
    # mlflow-skinny may be all that is installed here, but serving platforms ask for the whole.
    version = mlflow.__version__ if name == "mlflow" else _installed_version(name)
    return f"{name}=={version.partition('+')[0]}"


def _installed_version(name: str) -> str:
    """Importing Ray puts its own copies of some packages, such as psutil, first on the path."""
    path = [each for each in sys.path if Path(each).name != "thirdparty_files"]
    found = next(iter(metadata.distributions(name=name, path=path)), None)
    return found.version if found else metadata.version(name)


def carry_code(scratch: Path) -> tuple[Path, Path]:
    """Write the loader script and the archive of the package, and return their paths.

    The copy is imported by the archive's name, which is made from its contents, so that it can
    hide neither the installed package nor another model's copy.
    """
    content = _pack(library.locate())
    archive = scratch / f"mlflow_stoker_{hashlib.sha256(content).hexdigest()[:12]}.zip"
    archive.write_bytes(content)
    (loader := scratch / "stoker_model.py").write_text(_render(_LOADER, archive), "utf-8")
    return loader, archive


def write_server_script(root: Path, archive: Path) -> None:
    (root / SERVER_SCRIPT).write_text(_render(_SERVER, archive), "utf-8")


@cache
def _pack(kernels: object) -> bytes:
    """The same files always give the same bytes."""
    names = (n for n in checksums.list_sizes(_PACKAGE) if not checksums.is_litter(n))
    paths = {name: _PACKAGE / name for name in names if not name.endswith(".so")}
    if isinstance(kernels, Path):  # for hosts that have no compiler
        paths[f"backends/cpu/{kernels.name}"] = kernels
    with ZipFile(content := io.BytesIO(), "w") as archive:
        for name, path in paths.items():
            archive.writestr(ZipInfo(name), path.read_bytes(), ZIP_DEFLATED, compresslevel=1)
    return content.getvalue()


def _render(script: str, archive: Path) -> str:
    return script.format(
        unpacking=(_PACKAGE / "user_cache.py").read_text("utf-8").split('"""\n', 1)[1],
        archive=f"{CODE}/{archive.name}",
        digest=hashlib.sha256(archive.read_bytes()).hexdigest(),
        version=FORMAT_VERSION,
    )
