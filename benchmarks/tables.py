"""Each way of scoring a table beside one DataFrame, and the memory of a long stream, on Linux."""

import json
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
from click.testing import CliRunner

from .harness import Contender, Run, in_fresh_process, loaded, ratio, times_table
from .interfaces import start_spark
from .workloads import SMOL, unequal_rows

_ROWS, _BATCH_ROWS = 1024, 128
_PARAMS = {"ignore_eos": True}
_TINY = "sentence-transformers/paraphrase-MiniLM-L3-v2"
Work = Callable[[pa.Table], int]  # it says how many tokens it generated


def _count(results: Any) -> int:
    return int(results["completion_tokens"].to_numpy().sum())


def _frame(uri: str) -> Work:
    import mlflow_stoker as stoker

    model = stoker.load_model(uri)
    return lambda rows: _count(model.predict(rows.to_pandas(), _PARAMS))


def _batches(uri: str) -> Work:
    import mlflow_stoker as stoker

    predict = stoker.load_model(uri).predict_batches
    return lambda rows: _count(predict(rows.to_reader(_BATCH_ROWS), _PARAMS).read_all())


def _file(uri: str, scratch: Path) -> Work:
    """The command, but for its load."""
    from mlflow_stoker.batch import files
    from mlflow_stoker.cli import main
    from mlflow_stoker.flavor.load import open_any

    scorer, source, output = open_any(uri, {}), scratch / "in.parquet", scratch / "out.parquet"
    options = ["--overwrite", "--param", "ignore_eos=true", f"--checkpoint-rows={_BATCH_ROWS}"]

    def work(rows: pa.Table) -> int:
        pq.write_table(rows, source)
        with (
            mock.patch.object(files, "open_any", return_value=scorer),
            mock.patch.object(scorer, "close"),
        ):
            result = CliRunner().invoke(main, ["score", uri, str(source), str(output), *options])
        if result.exit_code:
            raise RuntimeError(result.output)
        return _count(pq.read_table(output))

    return work


def _spark(uri: str, scratch: Path) -> Work:
    """One task, with every core."""
    from pyspark.sql import functions as F

    import mlflow_stoker as stoker

    conf = {
        "spark.task.cpus": len(os.sched_getaffinity(0)),
        "spark.sql.execution.arrow.maxRecordsPerBatch": _BATCH_ROWS,
    }
    spark = start_spark(scratch, conf)
    result = stoker.spark_udf(spark, uri, params=_PARAMS)(F.struct("prompt", "max_tokens"))

    def work(rows: pa.Table) -> int:
        frame = spark.createDataFrame(rows.to_pandas()).coalesce(1)
        return frame.select(F.sum(result.completion_tokens)).collect()[0][0]

    return work


def _time_ray(uri: str, source: str) -> None:
    """Writes the seconds from when the actor is ready until the last row has come back. Each block
    is one batch, and so one task."""
    import ray

    import mlflow_stoker as stoker

    clock, rows = Path(source).with_suffix(".json"), pq.read_table(source)

    class Timed(stoker.RayPredictor):
        def __init__(self) -> None:
            super().__init__(uri, params=_PARAMS)
            self(pa.table(unequal_rows(64, seed=-1)))
            clock.write_text(json.dumps(time.time()))

    cores = len(os.sched_getaffinity(0))
    ray.init("local", num_cpus=cores + 1, include_dashboard=False, _node_ip_address="127.0.0.1")
    blocks = [rows.slice(start, _BATCH_ROWS) for start in range(0, len(rows), _BATCH_ROWS)]
    scored = ray.data.from_arrow(blocks).map_batches(
        Timed,
        batch_size=_BATCH_ROWS,
        batch_format="pyarrow",
        num_cpus=cores,
        compute=ray.data.ActorPoolStrategy(size=1, max_concurrent_calls_per_actor=4),
    )
    tokens = sum(row["completion_tokens"] for row in scored.take_all())
    if tokens != rows["max_tokens"].to_numpy().sum():
        raise RuntimeError("Ray did a different amount of work.")
    clock.write_text(json.dumps(time.time() - json.loads(clock.read_text())))
    ray.shutdown()


def _ray_seconds(uri: str, scratch: Path, rows: pa.Table) -> float:
    """In a network that has only the loopback, since Ray listens on every address."""
    pq.write_table(rows, source := scratch / "ray.parquet")
    isolate = ["unshare", "-rn" if os.geteuid() else "-n", "sh", "-c"]
    command = [sys.executable, "-m", __name__, uri, str(source)]
    subprocess.run(
        [*isolate, 'ip link set lo up && exec "$@"', "sh", *command],
        env=os.environ | {"RAY_USAGE_STATS_ENABLED": "0"},
        stdout=subprocess.DEVNULL,
        check=True,
    )
    return json.loads(source.with_suffix(".json").read_text())


def _stream_peaks(uri: str) -> list[int]:
    """The process's peak after each tenth of a million distinct rows."""
    import mlflow_stoker as stoker

    def batches() -> Iterator[pa.RecordBatch]:
        for start in range(0, 1_000_000, 4000):
            yield pa.record_batch({"text": list(map(str, range(start, start + 4000)))})

    rows, peaks = 0, []
    for batch in stoker.load_model(uri).predict_batches(batches()):
        if (rows := rows + len(batch)) % 100_000 == 0:
            peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    return peaks


def run(bench: Run) -> None:
    uri = bench.saved(SMOL)
    rounds = [pa.table(unequal_rows(_ROWS, seed)) for seed in range(bench.rounds)]
    scorers: dict[str, Contender] = {
        "DataFrame": partial(_frame, uri),
        "predict_batches": partial(_batches, uri),
        "file": partial(_file, uri, bench.scratch),
        "Spark": partial(_spark, uri, bench.scratch),
    }
    with loaded(scorers, pa.table(unequal_rows(64, seed=-1))) as field:
        times = field.race(rounds)
    times["Ray"] = [_ray_seconds(uri, bench.scratch, rows) for rows in rounds]
    times_table({f"{_ROWS:,} rows in batches of {_BATCH_ROWS}": times})
    for name in list(times)[1:]:
        bench.target(
            f"{name}, over a DataFrame's rate", ratio(times["DataFrame"], times[name]), 0.9
        )
    peaks = in_fresh_process(_stream_peaks, bench.saved(_TINY))
    bench.target("a million rows' peak memory, over 200,000's", peaks[9] / peaks[1], 0, 1.02)


if __name__ == "__main__":
    _time_ray(*sys.argv[1:])
