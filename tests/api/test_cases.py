"""tests/support/cases.py through Python, both servers and files. test_spark.py has it for Spark."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import mlflow
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

import mlflow_stoker as stoker
from mlflow_stoker.cli import main
from tests.support import faults
from tests.support.batch import comparable
from tests.support.cases import Cases, RealModelCase, Refused
from tests.support.processes import stoker_command
from tests.support.servers import Exited, server, stock_worker


@pytest.fixture(scope="module", autouse=True)
def injected():
    with pytest.MonkeyPatch.context() as patch:
        faults.inject(patch.setattr)
        yield


def flags(settings):
    return [part for k, v in settings.items() for part in (f"--{k.replace('_', '-')}", str(v))]


class ConcurrentCases(Cases):
    def score_many(self, score, rows):
        with ThreadPoolExecutor(16) as pool:
            return list(pool.map(lambda row: score([row])[0], rows))

    def test_32_callers_at_once_get_their_own_answers_beside_bad_rows(self, score):
        bad = [faults.RAISES, faults.EXHAUSTS, faults.POISONS]
        rows = [{"prompt": text} for text in bad + [f"caller {n}" for n in range(32)]]
        wanted = score(rows, max_tokens=4)
        with ThreadPoolExecutor(len(rows)) as pool:
            found = list(pool.map(lambda row: score([row], max_tokens=4)[0], rows))
        assert found == wanted
        assert [row["error"] is None for row in found] == [False] * 3 + [True] * 32
        assert len({row["text"] for row in found}) > 16


class TestPython(ConcurrentCases):
    @pytest.fixture(scope="class")
    @classmethod
    def open_model(cls):
        @contextmanager
        def open_model(uri, **settings):
            def score(rows, **params):
                try:
                    return comparable(model.predict(pd.DataFrame(rows or {"prompt": []}), params))
                except mlflow.MlflowException as error:
                    raise Refused(error) from None

            try:
                model = mlflow.pyfunc.load_model(uri, model_config=settings)
            except stoker.StokerError as error:
                raise Refused(error) from None
            score.pids = lambda: [os.getpid()]
            with model.unwrap_python_model().model:
                yield score

        return open_model


@contextmanager
def over_http(started):
    def score(rows, **params):
        empty = {"dataframe_split": {"columns": ["prompt"], "data": []}}
        table = {"dataframe_records": rows} if rows else empty
        status, reply = running.call("/invocations", table | {"params": params})
        if status != 200:
            assert status in (400, 504)
            raise Refused(reply["message"])
        return reply["predictions"]

    with ExitStack() as stack:
        try:
            running = stack.enter_context(started)
        except Exited as log:
            raise Refused(log) from None
        score.pids = lambda: [running.process.pid]
        yield score
        assert faults.CONNECTED not in running.log


class TestStockServer(ConcurrentCases, RealModelCase):
    @pytest.fixture(scope="class")
    @classmethod
    def open_model(cls):
        def open_model(uri, **settings):
            variables = {f"STOKER_{name.upper()}": str(value) for name, value in settings.items()}
            return over_http(server(faults.watched(stock_worker), uri, **variables))

        return open_model

    @pytest.mark.slow  # `TestPython` has the same calls, without MLflow's server around them
    def test_memory_reaches_a_plateau_and_the_first_answer_repeats(self, score):
        super().test_memory_reaches_a_plateau_and_the_first_answer_repeats(score)


class TestStokerServe(ConcurrentCases):
    @pytest.fixture(scope="class")
    @classmethod
    def open_model(cls):
        def open_model(uri, **settings):
            return over_http(server(faults.watched(stoker_command), "serve", uri, *flags(settings)))

        return open_model


class TestFiles(Cases, RealModelCase):
    @pytest.fixture(scope="class")
    @classmethod
    def open_model(cls, tmp_path_factory):
        @contextmanager
        def open_model(uri, **settings):
            def score(rows, **params):
                folder = tmp_path_factory.mktemp("files")
                source, output = folder / "in.parquet", folder / "out.jsonl"
                names = {name for row in rows for name in row} or {"prompt"}
                pq.write_table(pa.table({n: [row.get(n) for row in rows] for n in names}), source)
                options = [*flags(settings), *(f"--param={k}={v}" for k, v in params.items())]
                options += [f"--column-map={name}={name}" for name in params if name in names]
                result = CliRunner().invoke(
                    main, ["score", uri, str(source), str(output), *options], catch_exceptions=False
                )
                if result.exit_code == 2:
                    raise Refused(result.stderr)
                records = map(json.loads, output.read_bytes().splitlines())
                return [{k: v for k, v in row.items() if k not in names} for row in records]

            score.pids = lambda: [os.getpid()]
            yield score

        return open_model


@pytest.mark.parametrize(
    ("text", "status", "words"),
    [
        (faults.RAISES, 500, "injected"),
        (faults.EXHAUSTS, 507, "ran out of memory"),
        (faults.POISONS, 500, "NaN"),
        (faults.FORBIDDEN, 400, "Not that word."),
    ],
)
def test_in_openais_shape_a_fault_is_a_status_or_a_streams_last_event(chat, text, status, words):
    wanted = chat("Hi")[1]["choices"]
    answered, reply = chat(text)
    assert answered == status
    assert words in reply["error"]["message"]
    streamed = chat(text, stream=True)[1]
    last = streamed if status == 400 else json.loads(streamed.strip().split("data: ")[-1])
    assert last["error"] == reply["error"]
    assert chat("Hi")[1]["choices"] == wanted


@pytest.fixture(scope="module")
def chat(fragile):
    with server(faults.watched(stoker_command), "serve", fragile) as running:

        def chat(text, **fields):
            body = {"messages": [{"role": "user", "content": text}], "max_tokens": 4, **fields}
            return running.call("/v1/chat/completions", body)

        yield chat
