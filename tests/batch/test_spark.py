"""Real Spark, in one process and as a cluster of two executors, against the pandas results."""

import json
import os
import shutil
import sys
from base64 import b64encode
from collections import Counter
from contextlib import contextmanager
from itertools import accumulate, pairwise
from pathlib import Path
from unittest import mock

import mlflow
import pandas as pd
import psutil
import pyspark
import pytest
import transformers
from pyspark.errors import AnalysisException, PythonException
from pyspark.sql import SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import ArrayType

import mlflow_stoker as stoker
from mlflow_stoker.mlflow_compat.patches import name_removed_pipelines
from tests.support.adapters import PROMPT, pefts_text, write_adapter
from tests.support.audio import recorded, tune, write_whisper
from tests.support.batch import CALIBRATED, LABELLING, TEXTS, assert_same, comparable
from tests.support.cases import Cases, RealModelCase, Refused
from tests.support.decisions import (
    BEFORE_5_27,
    QUESTIONS,
    STATES,
    as_rows,
    pipelines_answers,
    write_decision_config,
)
from tests.support.extraction import COLUMNS, Order
from tests.support.images import encoded, picture
from tests.support.retrieval import stock_features, write_dual, write_splade
from tests.support.vision_language import (
    FAMILIES,
    ROWS,
    Stock,
    assert_frame_as_generate,
    write_vision_language,
)

MASTERS = {"local": "local[2]", "cluster": "local-cluster[2,1,1024]"}
MESSAGES = "array<struct<role:string,content:string>>"
# For what the master's kind has no bearing on.
mainly_local = pytest.mark.parametrize(
    "spark", ["local", pytest.param("cluster", marks=pytest.mark.slow)], indirect=True
)


@pytest.fixture(scope="module", params=MASTERS)
def spark(request, tmp_path_factory):
    if not shutil.which("java") and "JAVA_HOME" not in os.environ:
        pytest.fail("Spark needs Java 17 or later: `apt-get install default-jre-headless`.")
    folder = tmp_path_factory.mktemp("spark")
    conf = {
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.sql.warehouse.dir": str(folder),
        "spark.sql.execution.arrow.maxRecordsPerBatch": "4",
        "spark.python.daemon.module": "tests.support.spark_daemon",
        "spark.executorEnv.SPARK_TEST_FOLDER": str(folder),
        "spark.scheduler.minRegisteredResourcesRatio": "1",
    }
    if request.param == "cluster":  # Spark takes a script's word for what GPUs there are
        script = folder / "gpus.sh"
        script.write_text("""#!/bin/sh\necho '{"name": "gpu", "addresses": ["7"]}'\n""")
        script.chmod(0o755)
        conf |= {f"spark.{who}.resource.gpu.amount": "1" for who in ("worker", "executor", "task")}
        conf["spark.worker.resource.gpu.discoveryScript"] = str(script)
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("OMP_NUM_THREADS", raising=False)
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        patch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
        patch.setenv("SPARK_HOME", str(spark_home(tmp_path_factory)))
        patch.setenv("SPARK_SCALA_VERSION", "2.13")
        patch.setenv("PYSPARK_PYTHON", sys.executable)
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
        session = SparkSession.builder.master(MASTERS[request.param]).config(map=conf).getOrCreate()
        session.folder, session.mode = folder, request.param
        yield session
        session.stop()


def spark_home(tmp_path_factory):
    """The cluster writes its work folders here, which must not be among the installed packages."""
    home = tmp_path_factory.mktemp("home")
    for name in ("bin", "jars", "python"):
        (home / name).symlink_to(Path(pyspark.__file__).with_name(name))
    (home / "RELEASE").touch()
    return home


@pytest.fixture
def loads(spark):
    record = spark.folder / "loads"
    record.write_text("")
    return lambda: [json.loads(line) for line in record.read_text().splitlines()]


def table(spark, rows, schema, sizes=(5, 0, 1, 0)):
    """Partitions of these sizes, and one of the rest. Batches of 4 leave rows on their own."""
    typed = F.from_json(F.lit("{}"), f"id long, {schema}")  # Spark 3.5 has no `fromDDL`
    fields = spark.range(0).select(typed).schema[0].dataType
    cells = [dict(zip(fields.names, (id, *row), strict=True)) for id, row in enumerate(rows)]
    ends = [0, *accumulate(sizes), len(cells)]
    # It is built in the JVM, so that the only Python workers are the UDF's.
    parts = F.array(*(F.lit(json.dumps(cells[a:b])) for a, b in pairwise(ends)))
    own = F.from_json(parts[F.col("id").cast("int")], ArrayType(fields))
    return spark.range(len(ends) - 1, numPartitions=len(ends) - 1).select(F.inline(own))


def collect(frame, column):
    rows = frame.select("id", column.alias("result")).collect()
    assert [row.id for row in rows] == list(range(len(rows)))
    return [row.result.asDict(recursive=True) for row in rows]


def plan_of(frame):
    return frame._jdf.queryExecution().executedPlan().toString()


def expected(uri, frame, params=None, **settings):
    with stoker.load_model(uri, **settings) as model:
        return comparable(model.predict(frame, params))


def test_generation_from_a_plain_column_loads_once_for_each_worker(spark, loads, saved, tiny):
    uri, params = saved(tiny()), {"max_tokens": 3}
    frame = table(spark, [(text,) for text in TEXTS], "question string")
    udf = mlflow.pyfunc.spark_udf(spark, uri, params=params)
    results = collect(frame, udf("question"))
    assert_same(results, expected(uri, TEXTS, params))
    assert [r["error"] is None for r in results].count(False) == 3
    assert results[1]["text"] is None

    # Another UDF of the same model: the params do not leak, and the weights are not read again.
    again = mlflow.pyfunc.spark_udf(spark, uri, params={"max_tokens": 5})
    assert_same(collect(frame, again("question")), expected(uri, TEXTS, {"max_tokens": 5}))
    by_worker = Counter(load["pid"] for load in loads())
    assert set(by_worker.values()) == {1}
    assert len(by_worker) <= 2
    assert {load["threads"] for load in loads()} == {1}
    if spark.mode == "cluster":
        assert len({load["daemon"] for load in loads()}) == 2
        assert {load["gpus"] for load in loads()} == {"7"}


@mainly_local
def test_a_partitions_batches_share_one_call_of_the_engine(spark, saved, tiny):
    uri, params, texts = saved(tiny()), {"max_tokens": 3}, [f"row {n}" for n in range(17)]
    frame = table(spark, [(text,) for text in texts], "question string", sizes=(10, 0))
    (calls := spark.folder / "calls").write_text("")
    udf = stoker.spark_udf(spark, uri, params=params)
    once = expected(uri, texts, params)
    assert_same(collect(frame, udf("question")), once)
    assert sorted(map(int, calls.read_text().split())) == [7, 10]
    twice = expected(uri, [row["text"] for row in once], params)
    assert_same(collect(frame, udf(udf("question").text)), twice)


@pytest.mark.slow
def test_a_task_starts_its_own_ranks(spark, loads, saved, tiny):
    uri, params = saved(tiny()), {"max_tokens": 4}
    frame = table(spark, [(text,) for text in TEXTS], "prompt string", sizes=())
    udf = stoker.spark_udf(spark, uri, params=params, tensor_parallel=2)
    assert_same(collect(frame, udf("prompt")), expected(uri, TEXTS, params))
    (load,) = loads()
    assert len(psutil.Process(load["pid"]).children()) == 2


@pytest.mark.parametrize("spark", ["local"], indirect=True)
def test_adapters_alone_and_beside_their_base(spark, saved, tiny, tmp_path):
    base, adapter = saved(tiny(), raw=True, max_tokens=12), write_adapter(tmp_path, tiny())
    tuned, plain = (pefts_text(tiny(), each) for each in (adapter, None))
    alone = saved(adapter, base=base, merge=False)
    frame = table(spark, [(PROMPT, "one"), (PROMPT, None)], "prompt string, adapter string", ())
    both = F.struct("prompt", "adapter")
    for column, texts in (
        (mlflow.pyfunc.spark_udf(spark, alone)("prompt"), [tuned, tuned]),
        (stoker.spark_udf(spark, base, adapters={"one": alone})(both), [tuned, plain]),
        (stoker.spark_udf(spark, base)(both), [plain, plain]),
    ):
        assert [row["text"] for row in collect(frame, column)] == texts


@mainly_local
@pytest.mark.parametrize(
    "name",
    [name if name == "gemma3" else pytest.param(name, marks=pytest.mark.slow) for name in FAMILIES],
)
def test_binary_columns_of_images_get_generates_tokens(spark, saved, tmp_path, name):
    source = write_vision_language(tmp_path, name)
    if BEFORE_5_27:
        with pytest.raises(
            stoker.CheckpointError, match=f"transformers {transformers.__version__}"
        ):
            stoker.load_model(saved(source, task="image-text-to-text"))
        return
    uri = saved(source)
    cells = [(text, [b64encode(encoded(each)).decode() for each in own]) for text, own in ROWS]
    frame = table(spark, cells, "prompt string, image array<binary>", sizes=())
    udf, stock = stoker.spark_udf(spark, uri, params={"max_tokens": 6}), Stock(tmp_path)
    assert_frame_as_generate(
        pd.DataFrame(collect(frame, udf(F.struct("prompt", "image")))), stock, ROWS
    )
    first = collect(frame, udf(F.struct("prompt", F.get("image", 0).alias("image"))))
    assert_frame_as_generate(pd.DataFrame(first), stock, [(text, own[:1]) for text, own in ROWS])


@pytest.mark.slow
def test_a_binary_column_of_audio_gets_typed_segments(spark, saved, tmp_path):
    uri, clips = saved(write_whisper(tmp_path), timestamps=True), [recorded(tune(3)), b"noise"]
    frame = table(spark, [(b64encode(clip).decode(),) for clip in clips], "call binary", sizes=())
    assert_same(collect(frame, mlflow.pyfunc.spark_udf(spark, uri)("call")), expected(uri, clips))


def test_a_seeded_struct_gives_the_same_rows_under_any_partitioning(spark, loads, saved, tiny):
    uri, params = saved(tiny()), {"temperature": 0.9, "seed": 7, "max_tokens": 4}
    settings = {"max_context": 64, "truncation": "left", "prefix_cache": False}
    limits = [None if n % 3 else n + 1 for n in range(len(TEXTS))]
    wanted = expected(uri, {"prompt": TEXTS, "max_tokens": limits}, params, **settings)
    column = stoker.spark_udf(spark, uri, params=params, **settings)(
        F.struct("prompt", "max_tokens")
    )
    for sizes in ((), (1, 0, 6)):
        frame = table(
            spark, zip(TEXTS, limits, strict=True), "prompt string, max_tokens int", sizes
        )
        assert_same(collect(frame, column), wanted)
    assert loads()
    for load in loads():
        assert 0 < load["settings"].pop("max_memory")["cpu"] <= psutil.virtual_memory().total / 2
        assert load["settings"] == settings | {"trust_remote_code": False}


@mainly_local
def test_chat_gives_a_typed_row_for_each_request_even_when_alone(spark, saved, tiny):
    uri = saved(tiny(), task="llm/v1/chat", max_tokens=4)
    chats = [None if text is None else [{"role": "user", "content": text}] for text in TEXTS]
    frame = table(spark, [(chat,) for chat in chats], f"messages {MESSAGES}")
    wanted = expected(uri, pd.DataFrame({"messages": chats}))
    stock = collect(frame, mlflow.pyfunc.spark_udf(spark, uri)("messages"))
    assert {(row.pop("id"), row.pop("created")) for row in stock} == {(None, None)}
    assert_same(stock, wanted)
    if spark.mode == "local":
        assert collect(frame, stoker.spark_udf(spark, uri)(F.struct("messages"))) == stock


@mainly_local
@pytest.mark.parametrize("task", ["feature-extraction", "text-classification"])
def test_encoders(spark, saved, tiny, task):
    head = {"auto": "AutoModelForSequenceClassification", "num_labels": 3}
    classifies = task == "text-classification"
    uri = saved(tiny("bert", **head if classifies else {}), task=task, truncation="error")
    frame = table(spark, [(text,) for text in TEXTS], "text string")
    results = collect(frame, mlflow.pyfunc.spark_udf(spark, uri)("text"))
    assert_same(results, expected(uri, TEXTS))
    assert results[1]["score" if classifies else "embedding"] is None
    if classifies and spark.mode == "local":
        udf = stoker.spark_udf(spark, uri, params={"top_k": 2})
        assert_same(collect(frame, udf("text")), expected(uri, TEXTS, {"top_k": 2}))


@pytest.mark.parametrize("spark", ["local"], indirect=True)
def test_a_row_that_is_truncated_is_marked_if_the_models_own_code_can(spark, saved, tiny, tmp_path):
    uri, frame = saved(tiny("bert")), table(spark, [("cat",), ("a " * 600,)], "text string", ())
    rows = collect(frame, stoker.spark_udf(spark, uri)("text"))
    assert [row["truncated"] for row in rows] == [False, True]
    model = mlflow.models.Model.load(old := shutil.copytree(uri, tmp_path / "old"))
    model.flavors["stoker"]["stoker_version"] = "0.2.0"
    model.save(old / "MLmodel")
    assert list(collect(frame, stoker.spark_udf(spark, old)("text"))[0]) == ["embedding", "error"]


@pytest.mark.parametrize("spark", ["local"], indirect=True)
def test_the_other_tasks(spark, saved, tiny):
    ranker = tiny("bert", auto="AutoModelForSequenceClassification", num_labels=1)
    frame = table(spark, [("why", text) for text in TEXTS], "query string, text string", (1,))
    for uri, data in (
        (saved(ranker), {"query": ["why"] * len(TEXTS), "text": TEXTS}),
        (saved(tiny(), task="llm/v1/completions", max_tokens=4), {"prompt": TEXTS}),
        (saved(tiny("bert"), task="llm/v1/embeddings"), {"input": TEXTS}),
    ):
        udf = mlflow.pyfunc.spark_udf(spark, uri)
        results = collect(frame, udf(*["query", "text"][-len(data) :]))
        results = [{k: v for k, v in r.items() if k not in ("id", "created")} for r in results]
        assert_same(results, expected(uri, pd.DataFrame(data)))


@pytest.mark.parametrize("spark", ["local"], indirect=True)
def test_a_compatible_model_is_called_as_the_old_one_was(spark, tiny, tmp_path):
    config = {"do_sample": False, "max_new_tokens": 3}
    pipeline = transformers.pipeline("text-generation", str(tiny()))
    mlflow.transformers.save_model(
        pipeline, tmp_path / "old", model_config=config, pip_requirements=[]
    )
    stoker.save_model(tmp_path / "old", tmp_path / "new", compatible=True)
    udf = mlflow.pyfunc.spark_udf(spark, str(tmp_path / "new"), "string")
    rows = spark.createDataFrame([("Hi",), ("Oh",)], "a string").coalesce(1).select(udf("a"))
    name_removed_pipelines()  # or an old MLflow cannot run its own model
    expected = mlflow.pyfunc.load_model(str(tmp_path / "old")).predict(["Hi", "Oh"])
    assert [text for (text,) in rows.collect()] == expected


@mainly_local
def test_a_schema_gives_a_typed_struct_that_keeps_its_nulls(spark, saved, tiny):
    uri = saved(tiny(), schema=Order)
    frame = table(spark, [("a", 300), ("b", 2), (None, 2)], "prompt string, max_tokens int", (2,))
    for udf in (mlflow.pyfunc.spark_udf(spark, uri), stoker.spark_udf(spark, uri)):
        column = udf(F.struct("prompt", "max_tokens"))
        types = frame.select(column.alias("r")).select("r.paid", "r.lines").schema.simpleString()
        line = "struct<count:bigint,item:string,tags:array<string>>"
        assert types == f"struct<paid:boolean,lines:array<{line}>>"
        rows = collect(frame, column)
        nulls = dict.fromkeys(COLUMNS)
        assert [{name: row[name] for name in COLUMNS} for row in rows] == [COLUMNS, nulls, nulls]
        assert "cut short" in rows[1]["error"]


@pytest.mark.parametrize("spark", ["local"], indirect=True)
def test_decisions_are_a_struct_for_each_question(spark, saved, tiny, tmp_path):
    source = write_decision_config(shutil.copytree(tiny(), tmp_path / "source"))
    if BEFORE_5_27:
        with pytest.raises(stoker.CheckpointError, match=r"transformers>=5\.27"):
            saved(source, task="decision", questions=QUESTIONS)
        return
    uri, wanted = saved(source, task="decision", questions=QUESTIONS), pipelines_answers(source)
    frame = table(spark, [(state,) for state in (*STATES, None)], "body string", (2,))
    for udf in (mlflow.pyfunc.spark_udf(spark, uri), stoker.spark_udf(spark, uri)):
        *answered, failed = collect(frame, udf("body"))
        assert answered == as_rows(wanted)
        assert (failed["tone"]["choice"], failed["error"]) == (None, "`state` is null.")
    udf = stoker.spark_udf(spark, uri, params={"questions": {"q": QUESTIONS["urgency"]}})
    assert collect(frame, udf("body"))[:2] == as_rows({"q": each["urgency"]} for each in wanted)


@pytest.mark.parametrize("spark", ["local"], indirect=True)
def test_a_table_is_labelled_from_sql_with_a_logged_template_or_a_given_one(spark, saved, tiny):
    uri, rows = saved(tiny(), **LABELLING), [(n or None, text) for n, text in enumerate(TEXTS)]
    wanted = expected(uri, pd.DataFrame(rows, columns=["subject", "body"]))
    assert {row["label"] for row in wanted} == {None, *LABELLING["choices"]}
    frame = table(spark, rows, "subject int, body string", ())
    given = stoker.spark_udf(spark, saved(tiny()), params=LABELLING)
    assert_same(collect(frame, given(F.struct("body", "subject"))), wanted)
    for udf in (given, stoker.spark_udf(spark, uri), mlflow.pyfunc.spark_udf(spark, uri)):
        spark.udf.register("triage", udf)
        assert_same(collect(frame, F.expr("triage(subject, body)")), wanted)


@pytest.mark.parametrize("spark", ["local"], indirect=True)
def test_sql_gets_the_calibrated_scores_of_a_few_shot_labeller(spark, saved, tiny):
    uri, rows = saved(tiny(), **CALIBRATED), list(enumerate(TEXTS))
    wanted = expected(uri, pd.DataFrame(rows, columns=["subject", "body"]))
    frame = table(spark, rows, "subject int, body string", ())
    spark.udf.register("triage", stoker.spark_udf(spark, uri))
    assert_same(collect(frame, F.expr("triage(subject, body)")), wanted)
    with pytest.raises(stoker.InputError, match="calibration was fitted before"):
        stoker.spark_udf(spark, uri, params={"system": "Be kind."})


@pytest.mark.parametrize("spark", ["local"], indirect=True)
@pytest.mark.parametrize("recent", [True, False])
def test_a_filter_on_the_result_scores_each_row_once(spark, saved, tiny, recent, request):
    spark.conf.set(setting := "spark.sql.optimizer.avoidDoubleFilterEval", recent)
    request.addfinalizer(lambda: spark.conf.unset(setting))
    params = {"temperature": 5.0, "max_tokens": 8, "json_schema": '{"type": "boolean"}'}
    frame = table(spark, [("Hi",)] * 30, "prompt string", ())
    ours = stoker.spark_udf(spark, saved(tiny()), params=params)
    stock = mlflow.pyfunc.spark_udf(spark, saved(tiny()), params=params).asNondeterministic()
    spark.udf.register("decide", ours)
    for column in (ours("prompt"), F.expr("decide(prompt)"), stock("prompt")):
        kept = frame.withColumn("r", column).filter("r.text like 't%'").select("r.text")
        assert plan_of(kept).count("ArrowEvalPython") == 1
    kept = frame.withColumn("r", ours("prompt")).filter("r.text like 't%'")
    assert {row.r.text for row in kept.collect()} == {"true"}


@pytest.mark.parametrize("spark", ["local"], indirect=True)
@pytest.mark.parametrize("kind", ["llama", "bert"])
def test_the_call_is_an_ordinary_column_and_other_filters_run_before_it(spark, saved, tiny, kind):
    frame = spark.range(9).selectExpr("id", "string(id) as body")
    call = stoker.spark_udf(spark, saved(tiny(kind)))("body")
    assert frame.select(call).columns == ["udf(body)"]
    if not spark.conf.isModifiable("spark.sql.optimizer.avoidDoubleFilterEval"):
        # The manual's way for an older Spark: filter the input first, and name the result.
        udf = stoker.spark_udf(spark, saved(tiny(kind)))
        udf = udf.asNondeterministic() if kind == "bert" else udf
        named = frame.filter("id < 3").withColumn("r", udf("body")).filter("r.error is null")
        plan = plan_of(named.agg(F.count("r")))
        assert plan.count("ArrowEvalPython") == 1
        assert " < 3" in plan.partition("ArrowEvalPython")[2]
        return
    for query in (
        frame.select(call.error, call),
        frame.agg(F.count(call.error)),
        frame.join(spark.range(2).selectExpr("string(id) as key"), call.error == F.col("key")),
    ):
        assert plan_of(query).count("ArrowEvalPython") == 1
    plan = plan_of(frame.withColumn("r", call).filter("r.error is null and id < 3"))
    assert plan.count("ArrowEvalPython") == 1
    assert " < 3" in plan.partition("ArrowEvalPython")[2]


@pytest.mark.parametrize("spark", ["local"], indirect=True)
def test_mlflow_is_given_the_version_and_not_its_alias(spark, tracking, tiny):
    """Under Spark Connect each executor resolves the URI itself, and caches the model by it."""
    stoker.register_model(stoker.log_model(tiny()).model_uri, "m", alias="live")
    with mock.patch("mlflow.pyfunc.spark_udf", wraps=mlflow.pyfunc.spark_udf) as stock:
        stoker.spark_udf(spark, "models:/m@live")
    assert stock.call_args.args[1] == "models:/m/1"


@pytest.mark.parametrize("spark", ["local"], indirect=True)
def test_mistakes_are_refused_on_the_driver(spark, saved, tiny):
    with pytest.raises(stoker.InputError, match="Did you mean 'max_tokens'"):
        stoker.spark_udf(spark, saved(tiny()), params={"max_token": 3})
    with pytest.raises(stoker.SettingsError, match="Did you mean 'dtype'"):
        stoker.spark_udf(spark, saved(tiny()), dtyp="float32")
    chat = saved(tiny(), task="llm/v1/chat", max_tokens=4)
    with pytest.raises(stoker.InputError, match="`stop`"):
        stoker.spark_udf(spark, chat, params={"stop": "x"})


@pytest.mark.parametrize("spark", ["local"], indirect=True)
def test_wrong_columns_are_refused_before_a_task_runs(spark, saved, tiny):
    frame = table(spark, [("why", "so")], "question string, text string", ())
    ranker = tiny("bert", auto="AutoModelForSequenceClassification", num_labels=1)
    generate, rank = (stoker.spark_udf(spark, saved(source)) for source in (tiny(), ranker))
    with pytest.raises(AnalysisException, match="No such struct field `prompt` in `question`"):
        frame.select(generate(F.struct("question")))
    with pytest.raises(AnalysisException, match="question"):
        frame.select(rank("question"))
    with pytest.raises(stoker.InputError, match=r"only the columns \['query', 'text'\], and got 3"):
        rank("question", "text", "id")
    spark.udf.register("ranked", rank)
    pairs = frame.withColumn("pair", F.struct(F.col("question").alias("query"), "text"))
    assert collect(pairs, rank("pair")) == collect(pairs, F.expr("ranked(question, text)"))


@pytest.mark.parametrize("spark", ["local"], indirect=True)
def test_chat_obeys_response_format_and_tools(spark, saved, tiny):
    udf = stoker.spark_udf(
        spark, saved(tiny(), task="llm/v1/chat", max_tokens=4), params={"max_tokens": 60}
    )
    frame = table(spark, [([{"role": "user", "content": "Hi"}],)], f"messages {MESSAGES}", ())

    def message(**fields):
        texts = {name: F.lit(json.dumps(value)) for name, value in fields.items()}
        typed = (F.from_json(t, F.schema_of_json(t)).alias(name) for name, t in texts.items())
        forced = [F.lit("required").alias("tool_choice")] if "tools" in fields else []
        (row,) = collect(frame, udf(F.struct("messages", *typed, *forced)))
        assert row["error"] is None
        return row["choices"][0]["message"]

    named = {"type": "json_schema", "json_schema": {"schema": {"enum": ["yes"]}}}
    assert message(response_format=named)["content"] == '"yes"'
    (call,) = message(tools=[{"type": "function", "function": {"name": "now"}}])["tool_calls"]
    assert call["function"] == {"name": "now", "arguments": "{}"}


@pytest.mark.parametrize("spark", ["local"], indirect=True)
class TestCases(Cases, RealModelCase):
    @pytest.fixture(scope="class")
    @classmethod
    def open_model(cls, spark):
        kinds = {"max_tokens": "int", "temperature": "double", "seed": "int"}

        @contextmanager
        def open_model(uri, **settings):
            def score(rows, **params):
                names = list({name: None for row in rows or [{"prompt": None}] for name in row})
                schema = ", ".join(f"{name} {kinds.get(name, 'string')}" for name in names)
                frame = table(spark, [tuple(map(row.get, names)) for row in rows], schema, ())
                try:
                    udf = stoker.spark_udf(spark, uri, params=params, **settings)
                    return collect(frame, udf(F.struct(*names)))
                except (stoker.StokerError, PythonException) as error:
                    raise Refused(error) from None

            def pids():
                loads = map(json.loads, (spark.folder / "loads").read_text().splitlines())
                return [load["pid"] for load in loads if psutil.pid_exists(load["pid"])]

            score.pids = pids
            yield score

        return open_model


@pytest.mark.parametrize("spark", ["cluster"], indirect=True)
def test_settings_reach_a_broadcast_model(spark, loads, saved, tiny, monkeypatch):
    """MLflow broadcasts the model, without `model_config`, if the master's name is not local."""
    real = spark.conf.get
    monkeypatch.setattr(
        spark.conf, "get", lambda key, *rest: "yarn" if key == "spark.master" else real(key, *rest)
    )
    uri, params = saved(tiny()), {"max_tokens": 2}
    udf = stoker.spark_udf(spark, uri, params=params, max_context=24)
    assert [name for name in spark.sparkContext.listFiles if name.endswith(".zip")]
    frame = table(spark, [(text,) for text in TEXTS], "prompt string", (5,))
    assert_same(collect(frame, udf("prompt")), expected(uri, TEXTS, params, max_context=24))
    assert {load["settings"]["max_context"] for load in loads()} == {24}


@pytest.mark.parametrize("spark", ["cluster"], indirect=True)
def test_a_killed_worker_loses_and_repeats_no_row(spark, saved, tiny):
    uri, params = saved(tiny()), {"max_tokens": 4, "temperature": 1.0, "seed": 1}
    prompts = [f"row {n}" if n != 9 else "die" for n in range(24)]
    frame = table(spark, [(prompt,) for prompt in prompts], "prompt string", (12,))
    (spark.folder / "kill").touch()
    results = collect(frame, stoker.spark_udf(spark, uri, params=params)("prompt"))
    assert (spark.folder / "killed-attempt-0").exists()
    assert_same(results, expected(uri, prompts, params))


@pytest.mark.slow
def test_chunks_and_sparse_vectors_come_as_typed_columns(spark, saved, tiny, tmp_path):
    frame = table(spark, [(text,) for text in TEXTS], "body string")
    for source in (tiny("bert"), write_splade(tmp_path)):
        wanted = expected(saved(source), TEXTS, {"chunks": True})
        udf = stoker.spark_udf(spark, saved(source), params={"chunks": True})
        assert_same(collect(frame, udf("body")), wanted)
        udf = mlflow.pyfunc.spark_udf(spark, saved(source, chunks=True))
        assert_same(collect(frame, udf("body")), wanted)


@pytest.mark.slow
def test_one_model_embeds_texts_and_images_and_labels_images(spark, saved, tmp_path):
    source, image = write_dual(tmp_path), b64encode(encoded(picture())).decode()
    frame = table(spark, [("cat", image)], "text string, image binary", sizes=())
    wanted = stock_features(source, ["cat", picture()]).tolist()
    for make in (stoker.spark_udf, mlflow.pyfunc.spark_udf):
        udf = make(spark, saved(source))
        columns = udf("text"), udf(F.struct("image"))
        assert_same([collect(frame, column)[0]["embedding"] for column in columns], wanted)
    uri = saved(source, task="zero-shot-image-classification", choices=["a cat", "a dog"])
    assert_same(collect(frame, stoker.spark_udf(spark, uri)("image")), expected(uri, [image]))
