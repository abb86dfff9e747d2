"""MLflow's own Databricks clients, against a mock workspace on this host."""

import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import mlflow
import pytest
from click.testing import CliRunner
from pyspark import SparkContext
from pyspark.sql import SparkSession

import mlflow_stoker as stoker
from mlflow_stoker.cli import main
from mlflow_stoker.resolve.manifest import CHECKPOINT
from tests.support.databricks import running_workspace, signed_in
from tests.support.sources import edit_stored

LIVE = "models:/main.nlp.tiny@live"
NOTEBOOK = Path(__file__).parents[2] / "notebooks/databricks.ipynb"


@pytest.fixture(scope="module")
def workspaces(tmp_path_factory, tiny):
    """The profile `twin` shares DEFAULT's metastore, and `other` has one of its own."""
    with (
        running_workspace() as ours,
        running_workspace() as other,
        signed_in(tmp_path_factory.mktemp("profiles"), DEFAULT=ours, twin=ours, other=other),
    ):
        info = stoker.log_model(tiny(), registered_model_name="main.nlp.tiny", max_tokens=3)
        mlflow.MlflowClient().set_registered_model_alias("main.nlp.tiny", "live", "1")
        stoker.register_model(info.model_uri, "main.nlp.tiny")
        yield ours, other


@pytest.fixture(autouse=True)
def workspace(workspaces):
    for each in workspaces:
        each.endpoints, each.forbidden, each.busy, each.downloads = {}, set(), False, []
    return workspaces[0]


@pytest.fixture
def reshape(workspace, monkeypatch, tmp_path):
    """Gives the live version a real model's config, which is all that a plan reads. A real version
    never changes, so the download cache would keep the config that it saw first."""
    monkeypatch.setenv("STOKER_CACHE_HOME", str(tmp_path / "cache"))

    def reshape(hidden, mlp, layers, heads, kv_heads, vocabulary, context, tied):
        stored, folder = "/Models/main/nlp/tiny/1/artifacts/checkpoint/", tmp_path / "reshaped"
        (folder / CHECKPOINT).mkdir(parents=True, exist_ok=True)
        for path, content in workspace.files.items():
            if path.startswith(stored) and "/" not in (name := path.removeprefix(stored)):
                (folder / CHECKPOINT / name).write_bytes(content)
        config = {
            "hidden_size": hidden,
            "intermediate_size": mlp,
            "num_hidden_layers": layers,
            "num_attention_heads": heads,
            "num_key_value_heads": kv_heads,
            "head_dim": hidden // heads,
            "vocab_size": vocabulary,
            "max_position_embeddings": context,
            "tie_word_embeddings": tied,
            "dtype": "bfloat16",
        }
        edit_stored(folder, "config.json", **config)
        for name in ("config.json", "stoker.json"):
            monkeypatch.setitem(
                workspace.files, stored + name, (folder / CHECKPOINT / name).read_bytes()
            )
        weights = sum(device.weights for device in stoker.plan(LIVE, gpus="80GiB").devices)
        assert weights > 2 * hidden * mlp * layers

    return reshape


def deploy(*arguments, uri=LIVE, status=0):
    command = ["deploy", uri, "--name", "web", "--target", "databricks", *arguments]
    result = CliRunner().invoke(main, command, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.stderr if status else json.loads(result.stdout)


def served(*arguments):
    return deploy("--dry-run", *arguments)["config"]["served_entities"][0]


def test_a_version_in_unity_catalog_is_tagged_planned_and_loaded(workspace, saved, tiny):
    for number in "12":
        version = mlflow.MlflowClient().get_model_version("main.nlp.tiny", number)
        assert version.tags["stoker_task"] == "text-generation"
        assert json.loads(version.tags["stoker_plan"])["fits"]
        assert "Memory plan" in version.description
    assert stoker.plan(LIVE).fits
    assert not [path for path in workspace.downloads if path.endswith(".safetensors")]
    with stoker.load_model(LIVE) as theirs, stoker.load_model(saved(tiny())) as ours:
        assert theirs.predict("Hi").equals(ours.predict("Hi", {"max_tokens": 3}))


def test_refused_tags_and_descriptions_are_a_warning(workspace, tiny, logs):
    workspace.forbidden = {"tags"}
    info = stoker.log_model(tiny(), registered_model_name="main.nlp.bare")
    assert "Memory plan" in workspace.models["main.nlp.bare"]["1"]["description"]
    workspace.forbidden = {"tags", "description"}
    version = stoker.register_model(info.model_uri, "main.nlp.bare", alias="live")
    assert (info.registered_model_version, version.version, version.tags) == ("1", "2", {})
    assert set(workspace.models["main.nlp.bare"]) == {"1", "2", "@live"}
    first, second = [line for line in logs if "is registered, but without" in line]
    assert "tag stoker_task" in first and "may not set tags" in first
    assert "description" in second and "description" not in first


def test_an_endpoint_is_created_and_then_updated(workspace):
    assert deploy("--no-prefix-cache")["state"] == {"config_update": "IN_PROGRESS"}
    assert workspace.endpoints["web"]["served_entities"] == [
        {
            "entity_name": "main.nlp.tiny",
            "entity_version": "1",
            "workload_type": "CPU",
            "workload_size": "Small",
            "scale_to_zero_enabled": False,
            "environment_vars": {"STOKER_PREFIX_CACHE": "false"},
        }
    ]
    deploy("--scale-to-zero", uri="models:/main.nlp.tiny/2")
    (entity,) = workspace.endpoints["web"]["served_entities"]
    assert (entity["entity_version"], entity["scale_to_zero_enabled"]) == ("2", True)
    workspace.busy = True
    assert "web is being updated" in deploy(status=2)


def test_an_update_changes_only_what_it_names(workspace):
    variables = {"state": "{{secrets/a/b}}", "STOKER_TIMEOUT": "{{secrets/a/c}}"}
    live = {
        "name": "live",
        "entity_name": "main.nlp.tiny",
        "entity_version": "1",
        "workload_type": "GPU_LARGE",
        "max_provisioned_concurrency": 8,
        "scale_to_zero_enabled": True,
        "instance_profile_arn": "arn:aws:iam::0:instance-profile/made-up",
        "environment_vars": variables | {"STOKER_MAX_CONTEXT": "64", "STOKER_MAX_QUEUE": "9"},
    }
    other = live | {"name": "other"}
    shares = [{"served_model_name": name, "traffic_percentage": 50} for name in ("live", "other")]
    rest = {"traffic_config": {"routes": shares}, "auto_capture_config": {"catalog_name": "main"}}
    workspace.endpoints["web"] = {"served_entities": [other, live], **rest}
    second = {"uri": "models:/main.nlp.tiny/2"}
    assert "other, live. Say which to replace" in deploy(**second, status=2)

    previewed = deploy("--served-entity", "live", "--dry-run", **second)["config"]
    deploy("--served-entity", "live", **second)
    live = live | {"entity_version": "2"}
    assert workspace.endpoints["web"] == previewed == {"served_entities": [other, live], **rest}

    changes = "--workload-size=Large --no-scale-to-zero --max-context= --no-prefix-cache"
    deploy(*changes.split(), **second)
    del live["max_provisioned_concurrency"]
    live |= {"workload_size": "Large", "scale_to_zero_enabled": False}
    live["environment_vars"] = variables | {"STOKER_MAX_QUEUE": "9", "STOKER_PREFIX_CACHE": "false"}
    assert workspace.endpoints["web"]["served_entities"] == [other, live]


def test_an_update_is_planned_with_the_type_and_settings_that_it_keeps(workspace):
    deploy("--kv-cache-memory", "3GB")
    assert served()["workload_type"] == "GPU_SMALL"
    assert "does not fit on CPU." in deploy("--workload-type", "CPU", status=2)
    assert "does not fit on GPU_SMALL." in deploy("--kv-cache-memory", "20GiB", status=2)


@pytest.mark.parametrize(
    ("arguments", "kind"),
    [
        ("--kv-cache-memory 3GB", "GPU_SMALL"),
        ("--kv-cache-memory 14GiB", "GPU_MEDIUM"),
        ("--kv-cache-memory 21GiB", "MULTIGPU_MEDIUM"),
        ("--device-map cuda:0", "GPU_SMALL"),
        ("--kv-cache-memory 3GB --device-map cpu", "CPU_MEDIUM"),
        ("--kv-cache-memory 7GB --device-map cpu", "CPU_LARGE"),
        ("--workload-type CPU_MEDIUM", "CPU_MEDIUM"),
        ("--workload-type CPU_LARGE --max-memory 1GiB", "CPU_LARGE"),
        ("--kv-cache-memory 60GiB --workload-type GPU_LARGE --gpus 80GiB", "GPU_LARGE"),
    ],
)
def test_the_plan_chooses_the_workload(workspace, arguments, kind):
    assert served(*arguments.split())["workload_type"] == kind
    assert not workspace.endpoints


REAL = {  # what an instance has free; the A10G's is an estimate
    "CPU": {"max_memory": {"cpu": "3.5GB"}, "device_map": "cpu"},
    "GPU_SMALL": {"gpus": "14.56GiB"},
    "GPU_MEDIUM": {"gpus": "21.7GiB"},
    "MULTIGPU_MEDIUM": {"gpus": "4x21.7GiB"},
}
QWEN_14B = (5120, 13824, 48, 40, 8, 152064, 32768, False)


@pytest.mark.parametrize(
    "shape",
    [
        pytest.param((896, 4864, 24, 14, 2, 151936, 32768, True), id="0.5B"),
        pytest.param((3072, 8192, 28, 24, 8, 128256, 131072, True), id="3B"),
        pytest.param((4096, 14336, 32, 32, 8, 128256, 131072, False), id="8B"),
    ],
)
def test_nothing_is_pinned_and_the_real_instance_holds_the_model(reshape, shape):
    reshape(*shape)
    entity = served()
    assert entity["environment_vars"] == {}
    assert stoker.plan(LIVE, **REAL[entity["workload_type"]]).fits


def test_a_context_that_was_asked_for_is_pinned():
    assert served("--max-context", "64")["environment_vars"] == {"STOKER_MAX_CONTEXT": "64"}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--kv-cache-memory 900GiB", "does not fit on CPU, GPU_SMALL"),
        ("--kv-cache-memory 15GB --device-map cpu", "does not fit on CPU, CPU_MEDIUM, CPU_LARGE."),
        ("--workload-type GPU_LARGE", "Describe it with --gpus"),
        ("--workload-type CPU_HUGE", "Choose from: CPU, CPU_MEDIUM"),
        ("--workload-type CPU_LARGE --gpus 16GiB", "--gpus describes a GPU workload type"),
        ("--workload-type GPU_HUGE --gpus 80GiB", "Databricks refused the endpoint 'web'"),
        ("--workload-size Tiny", "Unknown workload size"),
        ("--port 80", "--port does not apply"),
    ],
)
def test_what_cannot_be_served_is_refused(workspace, arguments, words):
    assert words in deploy(*arguments.split(), status=2)
    assert not workspace.endpoints


def test_an_unregistered_model_is_refused(saved, tiny):
    assert "stoker register" in deploy(uri=saved(tiny()), status=2)


def test_a_version_from_another_registry_is_refused(
    workspace, empty_store, saved, tiny, tmp_path, monkeypatch, logs
):
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", f"sqlite:///{shutil.copy(empty_store, tmp_path)}")
    client = mlflow.MlflowClient()
    client.create_registered_model("main.nlp.tiny")
    client.create_model_version("main.nlp.tiny", Path(saved(tiny())).as_uri())
    uri = "models:/main.nlp.tiny/1"  # which the workspace has too
    assert "outside Databricks. Set MLFLOW_REGISTRY_URI=databricks-uc," in deploy(uri=uri, status=2)
    deploy("--dry-run", uri=uri)
    assert "this would be refused" in str(logs)
    assert not workspace.endpoints


def test_another_profile_must_have_the_same_version(workspaces):
    ours, other = workspaces
    assert "cannot read version 1" in deploy("--target", "databricks://other", status=2)
    namesake = ours.models["main.nlp.tiny"]["2"] | {"version": "1"}
    other.models["main.nlp.tiny"] = {"1": namesake}
    refusal = deploy("--target", "databricks://other", status=2)
    assert "is another model" in refusal and "databricks-uc://other" in refusal
    deploy("--target", "databricks://twin")
    assert (list(ours.endpoints), list(other.endpoints)) == (["web"], [])


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    conf = {
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.sql.warehouse.dir": str(tmp_path_factory.mktemp("warehouse")),
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
        patch.setenv("PYSPARK_PYTHON", sys.executable)
        session = SparkSession.builder.master("local[1]").config(map=conf).getOrCreate()
        yield session
        session.stop()
    # The JVM outlives its session, and would give this environment to the next module's executors.
    gateway = SparkContext._gateway
    gateway.shutdown()
    gateway.proc.stdin.close()
    gateway.proc.wait()
    SparkContext._gateway = SparkContext._jvm = None


def test_a_udf_works_where_spark_hides_its_config(spark, saved, tiny, monkeypatch):
    def serverless(key, *default):
        # MLflow reads these two, but not in the Spark Connect session that serverless has.
        if key == "spark.master" or "mlflow" in key:
            asked_by = sys._getframe(1).f_globals["__name__"]
            if asked_by.startswith("mlflow."):
                return real(key, *default)
        raise RuntimeError(f"[CONFIG_NOT_AVAILABLE] Configuration {key} is not available.")

    real = spark.conf.get
    with monkeypatch.context() as patch:
        patch.setattr(spark.conf, "get", serverless)
        udf = stoker.spark_udf(spark, saved(tiny()), params={"max_tokens": 3, "ignore_eos": True})
    (row,) = spark.sql("SELECT 'Hi' AS prompt").select(udf("prompt").alias("result")).collect()
    assert (row.result.completion_tokens, row.result.error) == (3, None)


def test_the_notebook_runs(workspace, spark, tiny):
    cells = json.loads(NOTEBOOK.read_text())["cells"]
    assert "has not run on a real workspace" in "".join(cells[0]["source"])
    install, *code = ("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    assert install.startswith("%pip install /Volumes/") and install.endswith(" torchvision")
    values = {"source": str(tiny())}
    dbutils = SimpleNamespace(
        widgets=SimpleNamespace(text=values.setdefault, get=values.get),
        library=SimpleNamespace(restartPython=lambda: None),
    )
    names = {"dbutils": dbutils, "spark": spark}
    for cell in code:
        exec(cell, names)
    summaries = names["summaries"]
    with stoker.load_model("models:/main.default.summariser@champion") as model:
        wanted = model.predict(list(summaries.body[:2])).text.tolist()
    assert summaries.text[:2].tolist() == wanted
    assert summaries.error.notna().tolist() == [False, False, True]
    assert [row["text"] for row in names["answer"]["predictions"]] == wanted[:1]
    assert "4xT4" in workspace.models["main.default.summariser"]["@champion"]["description"]


def test_the_notebooks_model_fits_four_t4s_and_an_endpoint(reshape):
    reshape(*QWEN_14B)
    planned = stoker.plan(LIVE, gpus="4xT4")
    assert (planned.fits, planned.dtype, planned.quantization) == (True, "float16", "none")
    assert planned.tensor_parallel == 4 and planned.kv_tokens >= 100_000
    assert [device.name for device in planned.devices if device.weights] == [
        f"cuda:{index}" for index in range(4)
    ]
    assert served()["workload_type"] == "MULTIGPU_MEDIUM"
