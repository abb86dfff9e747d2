"""What a platform has installed already: an old torchvision, an old MLflow, or mlflow-skinny."""

import json
import os
import subprocess
import sys
from importlib import metadata

import mlflow
import pytest

from mlflow_stoker.cli.doctor import _versions
from mlflow_stoker.flavor.environment import default_requirements
from tests.support.stored import unpack

SCRIPT = """
import json, sys
from click.testing import CliRunner
import mlflow, mlflow_stoker as stoker
from mlflow_stoker.cli import main

said = {}
for name, use in {
    "stored": lambda: stoker.load_model(sys.argv[2]).predict("a", {"max_tokens": 1}),
    "recorded": lambda: stoker.load_model(sys.argv[2], backend="reference"),
    "preview": lambda: stoker.plan(sys.argv[1]),
    "python": lambda: stoker.load_model(sys.argv[1]),
    "pyfunc": lambda: mlflow.pyfunc.load_model(sys.argv[1]),
}.items():
    try:
        use()
    except Exception as error:
        said[name] = str(error)
for command in (["doctor"], ["plan", sys.argv[1]]):
    result = CliRunner().invoke(main, command)
    said[command[0]] = f"{result.exit_code:d} {result.output}"
print(json.dumps(said))
"""


def test_a_torchvision_for_another_torch_is_named(saved, tiny, tmp_path):
    (tmp_path / "torchvision").mkdir()
    (tmp_path / "torchvision/__init__.py").write_text(
        "raise RuntimeError('operator torchvision::nms does not exist')"
    )
    (info := tmp_path / "torchvision-0.24.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: torchvision\nVersion: 0.24.0\n")
    path = os.pathsep.join([str(tmp_path), *sys.path])
    models = unpack("format-3", tmp_path / "old") / "model", saved(tiny())
    output = subprocess.check_output(
        [sys.executable, "-c", SCRIPT, *models], env=os.environ | {"PYTHONPATH": path}
    )
    said = json.loads(output.splitlines()[-1])
    assert "stored" not in said  # it needs no modelling code
    for use in ("recorded", "preview", "python", "pyfunc", "doctor", "plan"):
        assert "`pip uninstall torchvision`" in said[use]
        assert "AttentionInterface" not in said[use]
    assert said["doctor"].startswith("1 ") and said["plan"].startswith("2 ")
    assert "FAIL  torchvision      0.24.0, beside torch" in said["doctor"]
    assert said["doctor"].count("FAIL") == 1


@pytest.mark.parametrize(("version", "more"), [("3.8.1", ["starlette==0.52.1"]), ("3.11.1", [])])
def test_requirements_follow_mlflows_version_without_its_whole_package(monkeypatch, version, more):
    real = metadata.version
    monkeypatch.setattr(metadata, "version", lambda n: real("absent" if n == "mlflow" else n))
    monkeypatch.setattr(mlflow, "__version__", version)
    found = [line for line in default_requirements() if line.startswith(("mlflow", "starlette"))]
    assert found == [f"mlflow=={version}", *more]


def test_the_doctor_notes_an_mlflow_that_differs_from_its_skinny_half(tmp_path, monkeypatch):
    (info := tmp_path / "mlflow_skinny-3.99.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: mlflow-skinny\nVersion: 3.99.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert [f.remedy for f in _versions() if f.remedy] == ["pip install mlflow==3.99.0"]


def test_rays_own_copy_of_a_package_is_not_pinned(tmp_path, monkeypatch):
    before = default_requirements()
    (copy := tmp_path / "thirdparty_files/psutil-99.dist-info").mkdir(parents=True)
    (copy / "METADATA").write_text("Name: psutil\nVersion: 99\n")
    monkeypatch.syspath_prepend(copy.parent)
    assert metadata.version("psutil") == "99"
    assert default_requirements() == before
