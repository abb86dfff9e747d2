"""The same rows through each interface, with default settings but no drafts."""

import http.client
import json
import os
import subprocess
import sys
import threading
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import pyarrow.parquet as pq

from tests.support.servers import server, stock_server

from . import contenders
from .harness import Contender, Race, Run, Times, figure, loaded, median, ratio, table
from .workloads import MINILM, SMOL, held_out

Score = Callable[[list[str]], int]  # it counts the rows that were answered

_CALLERS, _TOKENS = 16, 16
_PYTHON, _PEER = "Python", "`mlflow.transformers`, in Python"
_SPARK, _FILE = "Spark, in local mode", "`stoker score`, with its start"
_CALLED = f"`stoker serve`, {_CALLERS} callers"


class Case(NamedTuple):
    name: str
    column: str
    route: str  # of `stoker serve`, for callers that send a row each
    field: str  # in which that route takes the row
    rows: int  # of the large input
    words: tuple[int, int]
    logged: Mapping[str, Any]
    targets: Mapping[str, float]  # the least share of Python's rate, on the large input
    over_peer: float


_WRITING = {"raw": True, "ignore_eos": True, "max_tokens": _TOKENS, "max_draft_tokens": 0}
_CASES = [
    Case(
        MINILM,
        "text",
        "/v1/embeddings",
        "input",
        1000,
        (3, 15),
        {},
        {_CALLED: 0.75, _SPARK: 0.8},
        5,
    ),
    Case(SMOL, "prompt", "/v1/completions", "prompt", 24, (20, 40), _WRITING, {_CALLED: 0.85}, 10),
]


def _python(uri: str, column: str) -> Score:
    model = contenders.load(uri)
    return lambda rows: int(model.predict(pd.DataFrame({column: rows})).error.isna().sum())


def _poster(url: str, path: str) -> Callable[[Any], Any]:
    """Each thread keeps a connection, which is opened again if the server has closed it."""
    own = threading.local()

    def send(body: bytes) -> http.client.HTTPResponse:
        own.connection.request("POST", path, body, {"Content-Type": "application/json"})
        return own.connection.getresponse()

    def post(body: Any) -> Any:
        if not hasattr(own, "connection"):
            own.connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=600)
        try:
            response = send(json.dumps(body).encode())
        except ConnectionError:
            own.connection.close()
            response = send(json.dumps(body).encode())
        if response.status != 200:
            raise RuntimeError(f"{response.status}: {response.read()[:300]!r}")
        return json.load(response)

    return post


def _one_request(url: str, column: str) -> Score:
    post = _poster(url, "/invocations")
    return lambda rows: sum(
        not row["error"] for row in post({"inputs": {column: rows}})["predictions"]
    )


def _callers(send: Callable[[str], Any]) -> Score:
    """The same server gets these rows in one request too. So each one's first word is moved to its
    end, or the prefix cache would have it."""
    pool = ThreadPoolExecutor(_CALLERS)

    def send_turned(row: str) -> Any:
        first, *others = row.split()
        return send(" ".join([*others, first]))

    return lambda rows: sum(map(bool, pool.map(send_turned, rows)))


def _openai_callers(url: str, case: Case) -> Score:
    post = _poster(url, case.route)
    return _callers(lambda row: post({case.field: row}))


def _mlflow_callers(url: str, column: str) -> Score:
    score = _one_request(url, column)
    return _callers(lambda row: score([row]))


def start_spark(scratch: Path, more: dict[str, Any]) -> Any:
    """On every core of this host."""
    from pyspark.sql import SparkSession

    warnings.filterwarnings("ignore", "PySpark does not yet fully support pandas")
    os.environ |= {"SPARK_LOCAL_IP": "127.0.0.1", "PYSPARK_PYTHON": sys.executable}
    conf: dict[str, bool | float | int | str | None] = {
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.driver.host": "127.0.0.1",
        "spark.sql.warehouse.dir": str(scratch),
        "spark.sql.execution.arrow.pyspark.enabled": "true",
    }
    cores = len(os.sched_getaffinity(0))
    return SparkSession.builder.master(f"local[{cores}]").config(map=conf | more).getOrCreate()


def _spark(uri: str, column: str, scratch: Path) -> Score:
    from pyspark.sql import functions as F

    import mlflow_stoker as stoker

    spark, cores = start_spark(scratch, {}), len(os.sched_getaffinity(0))
    udf = stoker.spark_udf(spark, uri)

    def score(rows: list[str]) -> int:
        frame = spark.createDataFrame(pd.DataFrame({column: rows})).repartition(cores)
        errors = frame.select(udf(F.struct(column)).error.alias("error"))
        return len(rows) - errors.select(F.count("error")).collect()[0][0]

    return score


def _file(uri: str, column: str, scratch: Path) -> Score:
    source, output = scratch / "rows.csv", scratch / "scored.parquet"
    command = [sys.executable, "-m", "mlflow_stoker", "score", uri, str(source), str(output)]

    def score(rows: list[str]) -> int:
        pd.DataFrame({column: rows}).to_csv(source, index=False)
        done = subprocess.run([*command, "--overwrite"], capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(done.stderr)
        return pq.read_table(output, columns=["error"])["error"].null_count

    return score


def _mlflow_transformers(name: str, path: Path) -> Score:
    import mlflow

    if name == SMOL:
        generate = contenders.mlflow_transformers(name, path)
        return lambda rows: (
            generate([{"prompt": p, "max_tokens": _TOKENS} for p in rows]) // _TOKENS
        )
    contenders.save_stock_flavor(name, path, task="llm/v1/embeddings")
    model = mlflow.pyfunc.load_model(str(path))
    return lambda rows: len(model.predict({"input": rows})["data"])


def _measure(bench: Run, case: Case) -> tuple[Times, Times]:
    """Of one row and of many. No row is used twice, so that none is found in a cache."""
    uri, column = bench.saved(case.name, **case.logged), case.column
    few = 3 * bench.rounds
    left = iter(held_out(_CALLERS + few + bench.rounds * case.rows, *case.words))

    def take(count: int) -> list[str]:
        return [next(left) for _ in range(count)]

    with ExitStack() as stack:
        ours = stack.enter_context(server("stoker", "serve", uri)).url
        stock = stack.enter_context(stock_server(uri, "-t", "600")).url
        peer = bench.scratch / f"{column}-stock"
        field_of: dict[str, Contender] = {
            _PYTHON: partial(_python, uri, column),
            "`stoker serve`, one request": partial(_one_request, ours, column),
            _CALLED: partial(_openai_callers, ours, case),
            "MLflow's server, one request": partial(_one_request, stock, column),
            f"MLflow's server, {_CALLERS} callers": partial(_mlflow_callers, stock, column),
            _SPARK: partial(_spark, uri, column, bench.scratch),
            _FILE: partial(_file, uri, column, bench.scratch),
            _PEER: partial(_mlflow_transformers, case.name, peer),
        }
        field = stack.enter_context(loaded(field_of, take(4)))
        crowds = [name for name in field_of if name.endswith("callers")]
        small = field.race([take(1) for _ in range(few)], once=[_FILE], without=crowds)
        large = field.race([take(case.rows) for _ in range(bench.rounds)], once=[_PEER, _FILE])
    return small, large


def _report(bench: Run, case: Case, small: Times, large: Times) -> None:
    model, many = case.name.partition("/")[2], f"{case.rows:,} rows"
    rows = [
        [
            name,
            figure(median(small[name])) if name in small else "",
            figure(median(own)),
            f"{ratio(own, large[_PYTHON]):.2f}",
        ]
        for name, own in large.items()
    ]
    table([model, "One row, s", f"{many}, s", "That over Python's"], rows)
    for name, least in case.targets.items():
        bench.target(
            f"{model}: {name}, over Python's rate", ratio(large[_PYTHON], large[name]), least
        )
    for work, times in {"one row": small, many: large}.items():
        both = median(times[_PYTHON]), "`mlflow.transformers`", median(times[_PEER])
        bench.races.append(Race(model, work, "float32", *both))
    bench.target(
        f"{model}: times as fast as mlflow.transformers", bench.races[-1].lead, case.over_peer
    )


def run(bench: Run) -> None:
    for case in (case for case in _CASES if bench.includes(case.name)):
        with bench.attempt(case.name):
            _report(bench, case, *_measure(bench, case))
