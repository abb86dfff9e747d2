"""The package as users install it, and a logged model where it is not installed at all."""

import os
import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest

import mlflow_stoker as stoker

ROOT = Path(__file__).parents[2]
PARAMS = {"max_tokens": 6, "ignore_eos": True}


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def python(script, folder, *first):
    """Run with the dependencies but, since -S skips .pth files, without the checkout."""
    path = os.pathsep.join([*map(str, first), *site.getsitepackages()])
    return run(
        sys.executable, "-S", "-c", script, cwd=folder, env={**os.environ, "PYTHONPATH": path}
    )


@pytest.fixture(scope="module")
def expected(saved, tiny):
    with stoker.load_model(saved(tiny())) as model:
        return ascii(model.predict("Hello", PARAMS).text[0])


def test_a_logged_model_carries_its_own_code(saved, tiny, expected, tmp_path):
    script = f"""
import importlib.util, mlflow
model = mlflow.pyfunc.load_model({saved(tiny())!r})
assert importlib.util.find_spec("mlflow_stoker") is None
print(ascii(model.predict({{"prompt": "Hello"}}, {PARAMS}).text[0]))
"""
    assert python(script, tmp_path).strip() == expected


@pytest.mark.parametrize("form", ["wheel", "git"])
def test_an_installed_copy_logs_and_scores(tiny, expected, tmp_path, form):
    project, pip = tmp_path / "project", (sys.executable, "-m", "pip")
    shutil.copytree(
        ROOT / "flavor", project / "flavor", ignore=shutil.ignore_patterns("*.egg-info")
    )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, project)
    if form == "wheel":
        run(*pip, "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, project)
        (requirement,) = tmp_path.glob("*.whl")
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
    )
    assert (tmp_path / "site/bin/stoker").exists()
    script = f"""
import mlflow, mlflow_stoker as stoker
assert stoker.__file__.startswith({str(tmp_path / "site")!r})
mlflow.set_tracking_uri("sqlite:///mlflow.db")
model = stoker.load_model(stoker.log_model({str(tiny())!r}).model_uri)
print(ascii(model.predict("Hello", {PARAMS}).text[0]))
"""
    assert python(script, tmp_path, tmp_path / "site").splitlines()[-1] == expected
