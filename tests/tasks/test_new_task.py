"""A task and a route that are defined here, and nowhere else, work wherever ours do."""

import json
from typing import ClassVar

import mlflow
import pandas as pd
import pyarrow as pa
import pytest
from fastapi.testclient import TestClient
from pyspark.sql.pandas.types import from_arrow_schema

import mlflow_stoker as stoker
from mlflow_stoker import catalog
from mlflow_stoker.api.table import stored_schema
from mlflow_stoker.model_info.checkpoint import Head
from mlflow_stoker.params import Params
from mlflow_stoker.protocols import routes
from mlflow_stoker.protocols.route import RequestBody, Route
from mlflow_stoker.services.encoding import Encoding
from mlflow_stoker.tasks.columns import Inputs
from mlflow_stoker.tasks.task import Task
from mlflow_stoker.validation import Count
from tests.support.internals import make_app, scorer_of, smoke_test
from tests.support.tables import stored_results


class PeakParams(Params):
    peaks: Count | None = None


class PeakRequest(RequestBody):
    phrase: str


class Peaks(Task):
    """The largest values of an embedding, and their places."""

    name = "peak-finding"
    head = Head.EMBED
    Params = PeakParams
    columns = Inputs(("phrase",))
    example: ClassVar = {"phrase": "Hi"}
    span_type = "PARSER"

    def __init__(self, services, model_name):
        super().__init__(services, model_name)
        self._input = services.plain_input

    @classmethod
    def suits(cls, checkpoint):
        return hasattr(checkpoint.config, "has_peaks")

    @classmethod
    def outputs(cls, params):
        return pa.schema(
            {"found": pa.list_(pa.struct({"place": pa.int64(), "value": pa.float64()}))}
        )

    def begin(self, row, params, *, stream=False):
        encoded = self._input.encode(PeakRequest.parse(row).phrase)
        return Encoding([encoded], lambda vectors: peaks_of(vectors[0], params.peaks or 1))


def begin_peaks(request, context):
    embedder = context.services.embedder
    encoded = embedder.input.encode(request.phrase)
    return Encoding([encoded], lambda vectors: peaks_of(vectors[0], context.defaults.peaks))


PEAKS = Route(
    path="/v1/peaks",
    request=PeakRequest,
    begin=begin_peaks,
    keys=("found",),
    head=Head.EMBED,
    Params=PeakParams,
)


def peaks_of(vector, count):
    places = (-vector).argsort()[:count].tolist()
    return {
        "found": [{"place": place, "value": round(float(vector[place]), 3)} for place in places]
    }


@pytest.fixture(scope="module")
def uri(tiny, saved):
    with pytest.MonkeyPatch.context() as patch:
        entry = catalog.Entry(Peaks.head, __name__, "Peaks")
        patch.setattr(catalog, "TASKS", {Peaks.name: entry} | catalog.TASKS)
        patch.setattr(routes, "ROUTES", [PEAKS, *routes.ROUTES])
        yield saved(tiny("bert", has_peaks=True), peaks=2)


@pytest.fixture(scope="module")
def model(uri):
    with stoker.load_model(uri) as model:
        yield model


@pytest.fixture(scope="module")
def vector(uri, tiny, saved):
    with stoker.load_model(saved(tiny("bert", has_peaks=True), task="feature-extraction")) as plain:
        return plain.predict("cat").embedding[0]


def test_it_is_inferred_and_predicts(model, vector):
    assert model.task == "peak-finding"
    answered, failed = model.predict(["cat", None]).to_dict("records")
    assert answered == peaks_of(vector, 2) | {"error": None}
    assert failed == {"found": [], "error": "The field 'phrase' is required."}
    smoke_test(model)


def test_its_signature_lets_its_column_and_param_through(uri, vector):
    loaded = mlflow.pyfunc.load_model(uri)
    signature = loaded.metadata.signature
    assert signature.inputs.input_names() == ["phrase"]
    assert signature.outputs.input_names() == ["found", "error"]
    assert [(p.name, p.dtype.name, p.default) for p in signature.params] == [("peaks", "long", 2)]
    result = loaded.predict(pd.DataFrame({"phrase": ["cat"]}), {"peaks": 3})
    assert result.found[0] == peaks_of(vector, 3)["found"]


def test_batch_jobs_get_its_types(model, vector):
    schema = stored_schema(Peaks, PeakParams(), None)
    spark_type = "struct<found:array<struct<place:bigint,value:double>>,error:string>"
    assert from_arrow_schema(schema).simpleString() == spark_type
    table = stored_results(scorer_of(model), [{"phrase": "cat"}], PeakParams())
    assert table.to_pylist() == [peaks_of(vector, 1) | {"error": None}]


def test_it_is_traced(model, tracking):
    model.predict_fn()(phrase="cat")
    (span,) = mlflow.get_trace(mlflow.get_last_active_trace_id(), flush=True).data.spans
    assert (span.name, span.span_type) == ("peak-finding", "PARSER")


def test_the_server_serves_and_describes_it(model, vector):
    app = make_app(model)
    client = TestClient(app)
    assert client.post("/v1/peaks", json={"phrase": "cat"}).json() == peaks_of(vector, 2)
    refused = client.post("/v1/peaks", json={"phrase": "cat", "prase": "dog"})
    assert (refused.status_code, "Did you mean 'phrase'" in refused.text) == (400, True)
    invoked = client.post("/invocations", json={"inputs": ["cat"], "params": {"peaks": 1}})
    assert invoked.json() == {"predictions": [peaks_of(vector, 1) | {"error": None}]}
    described = client.get("/openapi.json").json()
    assert "PeakRequest" in json.dumps(described["paths"]["/v1/peaks"])
    assert "peaks" in described["components"]["schemas"]["PeakParams"]["properties"]
    assert '"/v1/peaks"' in client.get("/metrics").text
