"""Prints, as constraints for pip, the lowest version that pyproject.toml allows of each package.
With `extras`, it prints the names of the extras that this covers."""

import re
import sys
import tomllib
from pathlib import Path

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
EXTRAS = {
    name: requirements
    for name, requirements in PROJECT["optional-dependencies"].items()
    if name not in ("bench", "dev", "docs")  # those are for working on the package
}


def floors():
    for requirements in (PROJECT["dependencies"], *EXTRAS.values()):
        for requirement in requirements:
            name, version = re.match(r"([\w-]+)(?:\[\w+\])?>=([\d.]+)", requirement).groups()
            yield f"{name}=={version}"


if __name__ == "__main__":
    print(",".join(EXTRAS) if sys.argv[1:] == ["extras"] else "\n".join(floors()))
