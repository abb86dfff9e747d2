"""`python -m benchmarks [SECTION ...]` prints Markdown, and exits 1 if a target is missed."""

import argparse
import os
import sys
import tempfile
import traceback
from importlib import import_module
from pathlib import Path

from .harness import Run

SECTIONS = (
    "generation",
    "engines",
    "large",
    "drafts",
    "hybrids",
    "experts",
    "int8",
    "adapters",
    "engine",
    "host",
    "labelling",
    "encoders",
    "extraction",
    "images",
    "speech",
    "memory",
    "caches",
    "serving",
    "overload",
    "batch",
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; all by default")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--workloads", type=Path, help="a JSON file of generation workloads")
    parser.add_argument("--sentences", type=Path, help="a CSV of sentence pairs to embed")
    parser.add_argument("--url", help="a local OpenAI-compatible server to compare generation with")
    parser.add_argument("--chart", type=Path, help="where to draw the engines section")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"unknown section {unknown.pop()}")
    os.environ |= {
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_LOGGING_LEVEL": "ERROR",
        "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "TRANSFORMERS_VERBOSITY": "error",
    }
    with tempfile.TemporaryDirectory(prefix="stoker-bench-") as scratch:
        bench = Run(
            Path(scratch),
            options.rounds,
            options.workloads,
            options.sentences,
            options.url,
            options.chart,
        )
        for section in options.sections or SECTIONS:
            print(f"\n## {section.capitalize()}", flush=True)
            try:
                import_module(f".{section}", __package__).run(bench)
            except Exception:  # the others take an hour, and still count
                traceback.print_exc(file=sys.stdout)
                bench.missed.append(f"the section {section}, which failed")
    raise SystemExit(f"Missed: {'; '.join(bench.missed)}" if bench.missed else 0)


if __name__ == "__main__":
    main()
