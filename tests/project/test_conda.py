"""The conda environments agree with pyproject.toml."""

import tomllib
from pathlib import Path

import pytest
import yaml
from packaging.specifiers import SpecifierSet

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(("name", "torch"), [("cpu", "pytorch-cpu"), ("cuda", "pytorch-gpu")])
def test_an_environment_has_exactly_the_projects_dependencies(name, torch):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    environment = yaml.safe_load((ROOT / f"conda/{name}.yaml").read_text())
    python, build, pip, from_pip = environment["dependencies"]
    assert build.startswith(torch)
    assert sorted([build.replace(torch, "torch"), *from_pip["pip"]]) == sorted(
        project["dependencies"]
    )
    supported = SpecifierSet(project["requires-python"])
    assert set(supported) <= set(SpecifierSet(python.removeprefix("python")))
    assert (pip, environment["channels"]) == ("pip", ["conda-forge", "nodefaults"])
