"""A Docker build context for one model: the Dockerfile, the weights, and this package."""

import json
import re
import shutil
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

import yaml

from ...errors import CheckpointError, DoesNotFitError, SettingsError
from ...flavor.environment import SERVER_PACKAGES
from ...logs import VERBATIM, logger, phase
from ...planning.hardware import parse_gpus
from ...planning.plan import Plan
from ...resolve.logged import LoggedModel
from ...resolve.manifest import CHECKPOINT, FLAVOR
from ...resolve.resolver import Resolver
from ...server.options import TIMEOUT
from ...settings import Settings, parse_size
from ...version import __version__
from . import kubernetes
from .sizing import names_gpu, plan_for_target, resolve_target_settings

_PACKAGE = Path(__file__).parents[2]
_AMPLE = parse_size("4TiB")  # a container is given what its plan asks for
# PyPI's torch for Linux brings several GB of CUDA libraries.
_TORCH_INDEX = {"cpu": "https://download.pytorch.org/whl/cpu", "cuda": "https://pypi.org/simple"}
_LOCAL_FILE = re.compile(r"(-e +)?([./~]|(\S+ *@ *)?file:|[^\s:#]+\.(whl|zip|tar\.gz)$)")
_DOCKERFILE = """\
# Serves {uri}. Written by mlflow-stoker {version}.
FROM python:{python} AS build
ARG TORCH_INDEX={index}
ENV PIP_NO_CACHE_DIR=1
RUN python -m venv /opt/venv
COPY environment /opt/environment
WORKDIR /opt/environment
RUN /opt/venv/bin/pip install --no-deps --index-url "$TORCH_INDEX" --requirement torch.txt
RUN /opt/venv/bin/pip install --requirement requirements.txt .
# The CPU's kernels are compiled here, because the next stage may have no compiler.
RUN /opt/venv/bin/python -I -c "from mlflow_stoker.backends.cpu import build as b; \\
b.build(b.SOURCES.with_name(b.library_name()))"

FROM python:{python}{slim}
COPY --from=build /opt/venv /opt/venv
COPY --chown={user}:{user} model /opt/model
ENV PATH=/opt/venv/bin:$PATH HOME=/tmp USER=stoker HF_HUB_OFFLINE=1
{variables}USER {user}:{user}
WORKDIR /tmp
EXPOSE {port}
HEALTHCHECK --start-period={start_period}s CMD ["python", "-c", \\
"import urllib.request as r; r.build_opener(r.ProxyHandler({{}})).open('http://127.0.0.1:{port}/readyz')"]
ENTRYPOINT ["stoker", "serve", "/opt/model", "--host", "0.0.0.0", "--port", "{port}"{flags}]
"""
# The package is on no index, and its own pyproject.toml is not installed with it.
_PROJECT = """\
[project]
name = "mlflow-stoker"
version = "{version}"
dependencies = {dependencies}
scripts.stoker = "mlflow_stoker.cli:main"

[tool.setuptools]
packages.find.include = ["mlflow_stoker*"]
package-data."*" = ["*.c", "*.h"]
"""


def write_container(
    model_uri: str,
    folder: Path,
    *,
    name: str,
    image: str | None,
    gpus: str | None,
    no_api_key: bool = False,
    **settings: Any,
) -> None:
    kubernetes.check_name(name)
    if image is not None and not re.fullmatch(r"[a-zA-Z0-9][\w.:/@-]*", image, re.ASCII):
        raise SettingsError(f"{image!r} cannot name an image. Write it as REGISTRY/NAME:TAG.")
    given, target = Settings.resolve({}, settings), folder.expanduser().resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise SettingsError(f"{target} already exists and is not empty. Choose another path.")
    target.parent.mkdir(parents=True, exist_ok=True)
    # Built beside its place and then renamed, so that half a model is never taken for a whole.
    with Resolver(parent=target.parent) as resolver:
        logged, context = resolver.locate(model_uri), resolver.new_folder()
        intended = resolve_target_settings(logged, given)
        plan = plan_for_target(logged.uri, intended, memory=_AMPLE, gpus=gpus)
        count = _count_gpus(plan, intended, gpus)
        shown = _describe_plan(plan, kubernetes.memory_limit(plan, count))
        if not plan.fits:
            raise DoesNotFitError(f"{logged.uri} does not fit:\n{shown}")
        logger.info("In the container:\n%s", shown, extra=VERBATIM)
        _write_environment(logged, context / "environment")
        (context / "Dockerfile").write_text(
            _render_dockerfile(logged, plan, given, count, no_api_key), "utf-8"
        )
        timeout = intended.timeout or TIMEOUT
        manifest = kubernetes.manifest(
            name, image or name, plan, count, timeout, keyed=not no_api_key
        )
        (context / "kubernetes.yaml").write_text(yaml.safe_dump_all(manifest, sort_keys=False))
        with phase("Copying the model", shown=True):
            (model := context / "model").mkdir()
            _write_mlmodel(logged, model / "MLmodel")
            (model / CHECKPOINT).parent.mkdir(parents=True, exist_ok=True)
            logged.place(logged.fetch_checkpoint(), model / CHECKPOINT)
        target.mkdir(exist_ok=True)  # it may be the working directory, so it is not replaced
        for entry in sorted(context.iterdir(), reverse=True):  # the Dockerfile last
            entry.rename(target / entry.name)


def _write_mlmodel(logged: LoggedModel, path: Path) -> None:
    """With its version, since the container has no registry to ask."""
    content, identity = (
        yaml.safe_load(logged.fetch("MLmodel", fresh=True).read_bytes()),
        logged.identity,
    )
    if identity.version:
        uri = f"models:/{identity.registered_name}/{identity.version}"
        content["flavors"][FLAVOR]["registered_as"] = uri
    path.write_text(yaml.safe_dump(content))


def _describe_plan(plan: Plan, memory: int) -> str:
    """The plan within the manifest's memory, since no node has what it was made for."""
    devices = [replace(d, budget=memory) if d.budget == _AMPLE else d for d in plan.devices]
    asked = f"\nThe manifest asks for {memory // 1024**2:,} MiB of memory, the process included."
    return f"{replace(plan, devices=devices)}{asked if plan.fits else ''}"


def _count_gpus(plan: Plan, settings: Settings, gpus: str | None) -> int:
    if gpus and names_gpu(settings):  # with fewer, their numbers would change
        return len(parse_gpus(gpus))
    return sum(device.name.startswith("cuda") for device in plan.devices)


def _render_dockerfile(
    logged: LoggedModel, plan: Plan, given: Settings, gpus: int, no_api_key: bool
) -> str:
    python = re.match(r"3\.\d+", str(logged.flavors["python_function"].get("python_version")))
    if python is None:
        raise CheckpointError(f"The MLmodel file of {logged.uri} names no version of Python 3.")
    quoted = {name: re.sub(r'["$\\]', r"\\\g<0>", v) for name, v in given.variables().items()}
    named = logged.uri.startswith(("models:/", "runs:/"))  # a path or URL is the caller's affair
    return _DOCKERFILE.format(
        uri=json.dumps(logged.uri) if named else "the model in model/",
        version=__version__,
        python=python[0],
        index=_TORCH_INDEX["cuda" if gpus else "cpu"],
        slim="" if gpus else "-slim",  # Triton needs a C compiler while it runs
        variables="".join(f'ENV {name}="{value}"\n' for name, value in quoted.items()),
        flags=', "--no-api-key"' * no_api_key,
        user=kubernetes.USER,
        port=kubernetes.PORT,
        start_period=kubernetes.seconds_to_start(plan),
    )


def _write_environment(logged: LoggedModel, folder: Path) -> None:
    """The model's requirements, with torch's apart, and this package as a project for pip."""
    left_out = shutil.ignore_patterns("__pycache__", "*.so")
    shutil.copytree(_PACKAGE, folder / "mlflow_stoker", ignore=left_out)
    ours = [line for line in metadata.requires("mlflow-stoker") or [] if "extra ==" not in line]
    project = _PROJECT.format(version=__version__, dependencies=json.dumps(ours, indent=4))
    (folder / "pyproject.toml").write_text(project)

    lines = logged.fetch("requirements.txt", fresh=True).read_text("utf-8-sig").splitlines()
    for line in filter(_LOCAL_FILE.match, lines):
        raise SettingsError(
            f"The requirement {line!r} names a file that the build would not have. Name a package "
            "or a URL in its place, with `mlflow models update-pip-requirements`."
        )
    own = "\n".join(lines)
    if "-c constraints.txt" in lines:  # as MLflow writes it
        shutil.copyfile(logged.fetch("constraints.txt", fresh=True), folder / "constraints.txt")
        own += "\n" + (folder / "constraints.txt").read_text("utf-8-sig")
    for name in SERVER_PACKAGES:
        if not re.search(rf"^{name}(?![\w.-])", own, re.IGNORECASE | re.MULTILINE):
            lines.append(f"{name}=={metadata.version(name)}")
    # The rest of MLflow is its tracking server.
    lines = [re.sub(r"^mlflow(?===)", "mlflow-skinny", line) for line in lines]
    (folder / "requirements.txt").write_text("\n".join(lines) + "\n", "utf-8")
    compiled = re.compile(r"torch(vision|audio)?(?![\w.-])|-c constraints.txt$")
    torch = [line for line in [*lines, *ours] if compiled.match(line)]
    (folder / "torch.txt").write_text("\n".join(torch) + "\n", "utf-8")
