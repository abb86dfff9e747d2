"""How `stoker score` grows with its input, on Linux."""

import csv
import os
import random
import subprocess
import sys
import time
from pathlib import Path

from .harness import Run, ratio, spread, table
from .workloads import MINILM, words

_ROWS = (4_000, 40_000)


def _score(uri: str, scratch: Path, rows: int) -> tuple[float, float]:
    """The whole command's seconds, and its peak in MiB."""
    choose, source = random.Random(0), scratch / f"{rows}.csv"
    with source.open("w", newline="") as file:
        csv.writer(file).writerows(
            [("id", "text"), *((n, f"{words(choose, 1)} {n}") for n in range(rows))]
        )
    output = source.with_suffix(".parquet")
    command = [sys.executable, "-m", "mlflow_stoker", "score", uri, str(source), str(output)]
    output.unlink(missing_ok=True)
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError("`stoker score` failed.")
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def run(bench: Run) -> None:
    uri = bench.saved(MINILM)
    rounds = [[_score(uri, bench.scratch, rows) for rows in _ROWS] for _ in range(bench.rounds)]
    seconds, peaks = ([[each[n][k] for each in rounds] for n in (0, 1)] for k in (0, 1))
    table(
        ["rows in `stoker score`", "seconds", "peak MiB"],
        [[f"{rows:,}", spread(seconds[n]), spread(peaks[n])] for n, rows in enumerate(_ROWS)],
    )
    bench.target("ten times the rows, times the time", ratio(seconds[1], seconds[0]), 0, 11)
    # The allowance is for the allocator. Keeping the rows' vectors would add about 7%.
    bench.target("ten times the rows, times the memory", ratio(peaks[1], peaks[0]), 0, 1.02)
