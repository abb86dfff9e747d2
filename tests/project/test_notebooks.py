"""Every notebook runs from top to bottom, on a tiny model. test_databricks.py runs its own."""

from pathlib import Path

import mlflow
import nbformat
import pytest
from jupyter_client.provisioning import local_provisioner
from mlflow.deployments import get_deploy_client
from nbclient import NotebookClient

from tests.support.processes import Forked
from tests.support.servers import environment

NOTEBOOKS = sorted((Path(__file__).parents[2] / "notebooks").glob("0*.ipynb"))
# With the real models.
KEPT_EXECUTED = ("05_label_a_table", "06_retrieval_on_one_port", "07_calibrate_and_gate")
# The first has the path of the manual's page on Spark. The second logs and loads many versions.
SLOW = ("04_score_with_spark", "07_calibrate_and_gate")
# For each: something that its outputs must show, and the spans that it leaves in the store.
EXPECTED = {
    "01_log_and_register": ("mentions_answer/mean", ["LLM"] * 3),
    "02_plan_memory": ("image/png", []),
    "03_serve_and_stream": ("chat.completion", ["CHAT_MODEL"] * 2),
    "04_score_with_spark": ("completion_tokens|", []),
    "05_label_a_table": ("Int64", []),
    "06_retrieval_on_one_port": ("'registered_name': 'rag-chat'", ["CHAT_MODEL"]),
    "07_calibrate_and_gate": ("models:/sentiment/", []),
}


def kernel(*arguments):
    from ipykernel.kernelapp import launch_new_instance

    launch_new_instance(list(arguments))


@pytest.fixture(autouse=True)
def forked_kernels(monkeypatch):
    """Each notebook has a new kernel, which is spared importing torch."""

    def launch(command, env, **_):
        return Forked(kernel, *command[command.index("-f") :], env=env)

    monkeypatch.setattr(local_provisioner, "launch_kernel", launch)


@pytest.mark.parametrize(
    "path",
    [pytest.param(p, id=p.stem, marks=[pytest.mark.slow] * (p.stem in SLOW)) for p in NOTEBOOKS],
)
def test_a_notebook_runs(path, tracking, tiny, tmp_path, monkeypatch):
    notebook, (shown, spans) = nbformat.read(path, as_version=4), EXPECTED[path.stem]
    assert any(cell.get("outputs") for cell in notebook.cells) == (path.stem in KEPT_EXECUTED)
    monkeypatch.setenv("STOKER_HOME", str(tmp_path / "home"))
    lines = 'dull\t0\n"fun\t1\nfine\t1\nbad\t0\n' * (20 if path.stem in SLOW else 1)
    (reviews := tmp_path / "reviews.tsv").write_text(lines)
    monkeypatch.setenv("NOTEBOOK_SST2", str(reviews))
    ranker = tiny("bert", auto="AutoModelForSequenceClassification", num_labels=1)
    variables = environment(
        NOTEBOOK_MODEL=str(tiny()),
        NOTEBOOK_EMBEDDER=str(tiny("bert")),
        NOTEBOOK_RANKER=str(ranker),
        SPARK_LOCAL_IP="127.0.0.1",
        IPYTHONDIR=str(tmp_path / "ipython"),
    )
    try:
        NotebookClient(notebook, timeout=300).execute(env=variables)
    finally:
        get_deploy_client("stoker").delete_deployment("notebook")
    assert shown in str([cell.get("outputs") for cell in notebook.cells])
    experiments = [experiment.experiment_id for experiment in mlflow.search_experiments()]
    traces = mlflow.search_traces(locations=experiments, return_type="list")
    assert [span.span_type for trace in traces for span in trace.data.spans] == spans
    assert all(trace.info.token_usage["output_tokens"] for trace in traces)
