"""What a section printed and measured, as it is saved for the page."""

import json
import os
import platform
import re
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from .harness import Race

FOLDER = Path(__file__).parents[1] / "build" / "bench"
_LIBRARIES = ("torch", "transformers", "mlflow", "openvino", "ctranslate2")


@dataclass(frozen=True)
class Result:
    printed: str
    races: list[Race]
    host: str
    rounds: int
    gaps: list[str]  # what failed, or was left out by an option

    def save(self, folder: Path, section: str) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{section}.md").write_text(self.printed)
        (folder / f"{section}.json").write_text(json.dumps(asdict(self), indent=1))

    @classmethod
    def read(cls, folder: Path, section: str) -> "Result | None":
        if not (path := folder / f"{section}.json").exists():
            return None
        saved = json.loads(path.read_text())
        return cls(**saved | {"races": [Race(**race) for race in saved["races"]]})

    @property
    def tables(self) -> list[str]:
        return [found.strip() for found in re.findall(r"(?:^\| .* \|\n)+", self.printed, re.M)]


def describe_host() -> str:
    processor, cores, versions = platform.machine(), os.cpu_count(), []
    if (info := Path("/proc/cpuinfo")).exists():
        name = re.search(r"model name\s*: (.*)", text := info.read_text())
        wide = [f for f in ("avx2", "avx512_vnni", "avx512_bf16", "amx_int8", "i8mm") if f in text]
        processor = (
            f"{name[1] if name else processor} ({', '.join(wide).upper().replace('_', ' ')})"
        )
    for library in _LIBRARIES:
        with suppress(PackageNotFoundError):
            versions.append(f"{library} {version(library).partition('+')[0]}")
    return f"{cores} cores of {processor}, with {', '.join(versions)}"
