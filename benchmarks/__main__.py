"""`python -m benchmarks [SECTION ...]` prints and saves Markdown, and exits 1 if a target is
missed or a section fails."""

import argparse
import io
import os
import signal
import sys
import tempfile
import time
from contextlib import redirect_stdout
from dataclasses import replace
from importlib import import_module
from pathlib import Path

from .harness import Run
from .precisions import PRECISIONS
from .publish import DEFAULT
from .results import FOLDER, Result, describe_host

FEATURES = (
    "generation",
    "divergence",
    "large",
    "architectures",
    "prefix",
    "repeats",
    "drafts",
    "hybrids",
    "experts",
    "adapters",
    "engine",
    "host",
    "counts",
    "labelling",
    "decisions",
    "calibration",
    "overhead",
    "beams",
    "extraction",
    "images",
    "retrieval",
    "memory",
    "caches",
    "overload",
    "batch",
    "tables",
)


class _Tee(io.StringIO):
    def write(self, text: str) -> int:
        print(text, end="", file=sys.__stdout__, flush=True)
        return super().write(text)


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument(
        "sections",
        nargs="*",
        help=f"by default {', '.join(DEFAULT)}; or any of {', '.join(FEATURES)}; or all",
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--prepare", action="store_true", help="fill the cache, and time nothing")
    parser.add_argument("--workloads", type=Path, help="a JSON file of generation workloads")
    parser.add_argument("--sentences", type=Path, help="a CSV of sentence pairs to embed")
    parser.add_argument("--url", help="a local OpenAI-compatible server to compare generation with")
    parser.add_argument(
        "--model", action="append", help="race only the models whose names contain this"
    )
    parser.add_argument("--precision", action="append", choices=PRECISIONS, help="race only this")
    parser.add_argument("--baseline", type=Path, help="another checkout, for the prefix section")
    parser.add_argument(
        "--cache",
        type=Path,
        default=Path(__file__).parents[1] / ".venvs" / "bench",
        help="where converted models are kept between runs",
    )
    parser.add_argument("--results", type=Path, default=FOLDER, help="where each section is saved")
    options = parser.parse_args()
    if unknown := set(options.sections) - {*DEFAULT, *FEATURES, "all"}:
        parser.error(f"unknown section {unknown.pop()}")
    options.sections = [*DEFAULT, *FEATURES] if "all" in options.sections else options.sections
    return options


def _run_section(whole: Run, section: str, options: argparse.Namespace) -> None:
    bench, start = replace(whole, races=[], failed=[]), time.perf_counter()
    with redirect_stdout(_Tee()) as printed:
        print(f"\n## {section.capitalize()}")
        with bench.attempt(f"the section {section}"):
            module = import_module(f".{section}", __package__)
            if not options.prepare:
                module.run(bench)
            elif hasattr(module, "prepare"):
                module.prepare(bench)
        print(f"\nThe section took {time.perf_counter() - start:.0f} s.")
    whole.failed += bench.failed
    gaps = [f"{what} failed" for what in bench.failed]
    gaps += [f"only {part} was run" for part in (options.model or []) + (options.precision or [])]
    if not options.prepare:
        result = Result(printed.getvalue(), bench.races, describe_host(), bench.rounds, gaps)
        result.save(options.results, section)


def main() -> None:
    options = _options()
    os.environ |= {
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_LOGGING_LEVEL": "ERROR",
        "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "OPENVINO_TELEMETRY_OPTOUT": "1",
        "NNCF_CI": "1",  # turns its telemetry off
        "TRANSFORMERS_VERBOSITY": "error",
    }
    with tempfile.TemporaryDirectory(prefix="stoker-bench-") as scratch:
        bench = Run(
            Path(scratch),
            options.cache.resolve(),
            options.rounds,
            options.workloads,
            options.sentences,
            options.url,
            options.baseline,
            options.model or [""],
            options.precision or PRECISIONS,
        )
        for section in options.sections or DEFAULT:
            _run_section(bench, section, options)
    faults = [f"Missed: {what}" for what in bench.missed] + [f"Failed: {w}" for w in bench.failed]
    raise SystemExit("\n".join(faults) or 0)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that its servers end with it
    main()
