"""The package as users install it, and a logged model where it is not installed at all."""

import os
import shutil
import site
import subprocess
import sys
import zipfile
from pathlib import Path
from unittest.mock import Mock

import pytest

import mlflow_stoker as stoker
from mlflow_stoker.backends.cpu import library
from mlflow_stoker.flavor import environment
from tests.support.manual import DOCS, README, blocks

ROOT = Path(__file__).parents[2]
STARTUP = ROOT / "tests/support/startup"
FIRST_EXAMPLE = next(block.code for block in blocks(README) if block.language == "python")
PARAMS = {"max_tokens": 6, "ignore_eos": True}


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def python(script, folder, *first):
    """Run with the dependencies but, since -S skips .pth files, without the checkout. Nor is
    there a compiler, or a library that an earlier run built."""
    path = os.pathsep.join([*map(str, first), str(STARTUP), *site.getsitepackages()])
    script = f"import sitecustomize\n{script}"  # which -S skips too
    variables = {"PYTHONPATH": path, "XDG_CACHE_HOME": str(folder / "cache"), "CC": "no-compiler"}
    return run(sys.executable, "-S", "-c", script, cwd=folder, env=os.environ | variables)


@pytest.fixture(scope="module")
def expected(saved, tiny):
    with stoker.load_model(saved(tiny())) as model:
        return ascii(model.predict("Hello", PARAMS).text[0])


def test_a_logged_model_carries_its_own_code(saved, tiny, expected, tmp_path):
    script = f"""
import importlib.util, mlflow
model = mlflow.pyfunc.load_model({saved(tiny())!r})
assert importlib.util.find_spec("mlflow_stoker") is None
assert model.unwrap_python_model().model.plan.backend == "cpu"
print(ascii(model.predict({{"prompt": "Hello"}}, {PARAMS}).text[0]))
"""
    assert python(script, tmp_path).strip() == expected


def test_a_model_from_another_processor_answers_and_warns_once(
    tiny, expected, tmp_path, monkeypatch
):
    binary = bytearray((own := library.locate()).read_bytes())
    binary[18] ^= 0xFF  # the ELF header's machine
    (foreign := tmp_path / own.name).write_bytes(binary)
    monkeypatch.setattr(environment, "library", Mock(locate=lambda: foreign))
    stoker.save_model(tiny(), tmp_path / "model")
    carried = zipfile.Path(*tmp_path.glob("model/code/*.zip"), "backends/cpu/")
    assert (carried / own.name).read_bytes() == binary and (carried / "csrc/kernels.c").is_file()
    script = f"""
import logging, sys, mlflow
handler = logging.StreamHandler(sys.stdout)
handler.setLevel("WARNING")
logging.getLogger("mlflow.stoker").addHandler(handler)
print(ascii(mlflow.pyfunc.load_model("model").predict({{"prompt": "Hello"}}, {PARAMS}).text[0]))
"""
    warning, answer = python(script, tmp_path).splitlines()
    assert answer == expected
    assert "reference backend" in warning and "Install a C compiler" in warning


@pytest.fixture
def project(tmp_path):
    unbuilt = shutil.ignore_patterns("*.egg-info", "*.so")
    shutil.copytree(ROOT / "flavor", tmp_path / "project/flavor", ignore=unbuilt)
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path / "project")
    return tmp_path / "project"


@pytest.mark.parametrize("form", ["wheel", "sdist", pytest.param("git", marks=pytest.mark.slow)])
def test_an_installed_copy_runs_the_first_example(project, tiny, expected, tmp_path, form):
    pip = (sys.executable, "-m", "pip")
    if form == "wheel":
        hasty = os.environ | {"CC": """sh -c 'exec cc "$@" -O0' cc"""}  # a quarter of the time
        run(*pip, "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, project, env=hasty)
        (requirement,) = tmp_path.glob("*.whl")
    elif form == "sdist":
        run(sys.executable, "-m", "build", "--sdist", "--no-isolation", "-o", tmp_path, project)
        (requirement,) = tmp_path.glob("*.tar.gz")
    else:
        identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
        for arguments in (("init",), ("add", "."), (*identity, "commit", "-m", "test")):
            run("git", *arguments, cwd=project)
        requirement = f"git+{project.as_uri()}"
    run(
        *pip,
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--target",
        tmp_path / "site",
        requirement,
        env=os.environ | {"CC": "no-compiler"},  # the wheel is built already
    )
    assert (tmp_path / "site/bin/stoker").exists()
    assert list(tmp_path.glob("site/mlflow_stoker/backends/cpu/csrc/*.h"))
    script = f"""
import mlflow_stoker as stoker
assert stoker.__file__.startswith({str(tmp_path / "site")!r})
{FIRST_EXAMPLE.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(tiny()))}
model = stoker.load_model("models:/smol/1")
assert model.plan.backend == {"cpu" if form == "wheel" else "reference"!r}
print(ascii(model.predict("Hello", {PARAMS}).text[0]))
"""
    assert python(script, tmp_path, tmp_path / "site").splitlines()[-1] == expected


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_install_page_leads_to_the_first_example(project, tmp_path):
    clean = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    run("bash", "-ec", blocks(DOCS / "install.md")[0].code, cwd=project, env=clean)
    installed = project / ".venv/bin/python"
    assert "Paris" in run(installed, "-c", FIRST_EXAMPLE, cwd=tmp_path, env=clean)
