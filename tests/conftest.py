import contextlib
import functools
import gc
import hashlib
import logging
import os
import shutil
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import settings

os.environ |= {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
    "RAY_USAGE_STATS_ENABLED": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    # Spark's JVMs are too short-lived to repay the optimising compiler or a parallel collector.
    "JAVA_TOOL_OPTIONS": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC",
    "PYTHONPATH": os.pathsep.join(
        filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parent / "support/startup")])
    ),
}
pytest.register_assert_rewrite("tests.support.cases", "tests.support.replies")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


# The longest files start first, so that the workers end together on short ones.
LONGEST = [
    "server/test_slow_load.py",
    "project/test_manual.py",
    "batch/test_spark.py",
    "deploy/test_deploy.py",
    "project/test_notebooks.py",
    "project/test_installed.py",
    "runners/test_families.py",
    "runners/test_step_costs.py",
    "deploy/test_databricks.py",
    "deploy/test_entrypoint.py",
    "tasks/test_encoders.py",
    "api/test_cases.py",
    "deploy/test_deploy_several.py",
    "loader/test_rank_processes.py",
    "server/test_operation.py",
    "loader/test_tensor_parallel.py",
    "runners/test_architectures.py",
    "runners/test_batch_invariance.py",
    "flavor/test_stock_server.py",
    "batch/test_ray.py",
    "soak/test_short_soak.py",
]


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Nearly all that collecting makes is imports, in which the collector would find nothing."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    places = {Path(__file__).parent / name: place for place, name in enumerate(LONGEST)}
    items.sort(key=lambda item: places.get(item.path, len(places)))


def pytest_unconfigure():
    gc.freeze()  # or the interpreter walks everything as it exits


@pytest.fixture(scope="session", autouse=True)
def cache_home(tmp_path_factory):
    """Downloaded models and unpacked code stay out of the real home."""
    os.environ["STOKER_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="module", autouse=True)
def freeze_survivors():
    """Closing a model runs the collector, which would walk all that earlier files imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def logs():
    """The messages that the package logs during a test. MLflow's logger does not propagate."""
    messages = []
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logger = logging.getLogger("mlflow.stoker")
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    yield messages
    logger.removeHandler(handler)
    logger.setLevel(logging.NOTSET)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny("llama", **config): the folder of a random-weight checkpoint, made once."""
    from tests.support.tiny import write_tiny

    made = {}

    def get(kind="llama", **options):
        key = (kind, repr(options))
        if key not in made:
            made[key] = write_tiny(tmp_path_factory.mktemp(kind), kind, **options)
        return made[key]

    return get


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """saved(source, **arguments): the folder of a saved model, made once. Do not alter it."""
    import mlflow_stoker as stoker

    own = tmp_path_factory.getbasetemp()
    shared = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own

    def get(source, **arguments):
        """A model from the Hub is saved once for all the workers."""
        key = hashlib.sha256(f"{source}{arguments!r}".encode()).hexdigest()[:16]
        from_hub = isinstance(source, str) and not os.path.isabs(source)
        folder = (shared if from_hub else own) / f"saved-{key}"
        folder.mkdir(exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not (folder / "model").exists():
                stoker.save_model(source, folder / "model", **arguments)
        return str(folder / "model")

    return get


@pytest.fixture(scope="session")
def fragile(tiny, tmp_path_factory):
    """A tiny decoder that computes NaN for some rows, and whose chat template refuses others."""
    from tests.support import faults

    return faults.poisoned(tiny(template=faults.FUSSY_TEMPLATE), tmp_path_factory.mktemp("fragile"))


@pytest.fixture(scope="session")
def reference_data():
    if not os.environ.get("STOKER_REFERENCE_DATA"):
        pytest.skip("STOKER_REFERENCE_DATA does not name the folder of public reference data")
    return Path(os.environ["STOKER_REFERENCE_DATA"])


@pytest.fixture(scope="session")
def empty_store(tmp_path_factory):
    """An SQLite store to copy, since making one takes seconds. Its artifacts stay beside it."""
    import mlflow

    folder = tmp_path_factory.mktemp("store")
    with contextlib.chdir(folder):
        mlflow.MlflowClient(f"sqlite:///{folder}/mlflow.db").search_experiments()
    return folder / "mlflow.db"


@pytest.fixture
def tracking(empty_store, tmp_path, monkeypatch, request):
    """A fresh SQLite store, for this process and for those that it starts."""
    import mlflow

    shutil.copy(empty_store, tmp_path)
    uri = f"sqlite:///{tmp_path}/mlflow.db"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    mlflow.set_tracking_uri(uri)
    logged = functools.partial(empty_store.parent.glob, "mlruns/*/models/*")
    before = set(logged())
    yield uri
    mlflow.set_tracking_uri(None)
    if request.node.get_closest_marker("slow"):  # real models would fill the disk
        for model in set(logged()) - before:
            shutil.rmtree(model)


@pytest.fixture
def deployer(request, tmp_path, monkeypatch):
    """The deployments client, with a home of its own in which nothing is left running."""
    import mlflow.deployments

    from tests.support.forked_deployments import fork_supervisors

    if not request.node.get_closest_marker("fresh_processes"):
        fork_supervisors(monkeypatch)
    monkeypatch.setenv("STOKER_HOME", str(tmp_path / "home"))
    yield (client := mlflow.deployments.get_deploy_client("stoker"))
    for deployment in client.list_deployments():
        with contextlib.suppress(mlflow.MlflowException):
            client.delete_deployment(deployment["name"])
