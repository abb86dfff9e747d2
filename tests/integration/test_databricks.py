"""Requests for Databricks Model Serving, sent by MLflow's client to a mock on this host.

The mock follows the serving-endpoints API as the Databricks SDK's generated classes give it.
"""

import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import mlflow
import pytest
from click.testing import CliRunner
from databricks.sdk.service.serving import EndpointCoreConfigInput

import mlflow_stoker as stoker
from mlflow_stoker.cli import main

ROOT = "/api/2.0/serving-endpoints"


class Workspace(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(*self.answer())

    do_POST = do_PUT = do_GET

    def answer(self):
        endpoints = self.server.endpoints
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        if not self.path.startswith(ROOT):
            return 404, {"error_code": "ENDPOINT_NOT_FOUND", "message": self.path}
        if self.headers["Authorization"] != "Bearer test-token":
            return 401, {"error_code": "UNAUTHENTICATED", "message": "Bad token."}
        name, _, part = self.path.removeprefix(ROOT).strip("/").partition("/")
        if self.command == "POST":
            name, body = body["name"], body["config"]
            if name in endpoints:
                return 400, {"error_code": "RESOURCE_ALREADY_EXISTS", "message": name}
        elif name not in endpoints:
            return 404, {"error_code": "RESOURCE_DOES_NOT_EXIST", "message": name}
        if self.command == "POST" or (self.command, part) == ("PUT", "config"):
            # The round trip loses a field or a workload type that the API does not have.
            if EndpointCoreConfigInput.from_dict(body).as_dict() != body:
                return 400, {"error_code": "INVALID_PARAMETER_VALUE", "message": "Unknown value."}
            endpoints[name] = body
        return 200, {"name": name, "state": {"config_update": "IN_PROGRESS"}}

    def reply(self, status, content):
        body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture(autouse=True)
def endpoints(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Workspace) as mock:
        mock.endpoints = {}
        monkeypatch.setenv("DATABRICKS_HOST", f"http://127.0.0.1:{mock.server_port}")
        monkeypatch.setenv("DATABRICKS_TOKEN", "test-token")
        monkeypatch.setenv("DATABRICKS_AUTH_TYPE", "pat")
        monkeypatch.setenv("DATABRICKS_CONFIG_FILE", str(tmp_path / "absent"))
        threading.Thread(target=mock.serve_forever, args=[0.01], daemon=True).start()
        yield mock.endpoints
        mock.shutdown()


@pytest.fixture(scope="module", autouse=True)
def registry(empty_store, tmp_path_factory, tiny):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("registry"))
        mlflow.set_tracking_uri(f"sqlite:///{shutil.copy(empty_store, folder)}")
        for _ in range(2):
            stoker.log_model(tiny(), registered_model_name="main.nlp.tiny")
        mlflow.MlflowClient().set_registered_model_alias("main.nlp.tiny", "live", "1")
        yield
        mlflow.set_tracking_uri(None)


def deploy(*arguments, uri="models:/main.nlp.tiny@live", status=0):
    command = ["deploy", uri, "--name", "web", "--target", "databricks", *arguments]
    result = CliRunner().invoke(main, command, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.stderr if status else json.loads(result.stdout)


def test_an_endpoint_is_created_and_then_updated(endpoints):
    assert deploy("--no-prefix-cache")["state"] == {"config_update": "IN_PROGRESS"}
    assert endpoints["web"]["served_entities"] == [
        {
            "entity_name": "main.nlp.tiny",
            "entity_version": "1",
            "workload_type": "CPU",
            "workload_size": "Small",
            "scale_to_zero_enabled": False,
            "environment_vars": {"STOKER_MAX_CONTEXT": "512", "STOKER_PREFIX_CACHE": "false"},
        }
    ]
    deploy("--scale-to-zero", uri="models:/main.nlp.tiny/latest")
    (entity,) = endpoints["web"]["served_entities"]
    assert (entity["entity_version"], entity["scale_to_zero_enabled"]) == ("2", True)


@pytest.mark.parametrize(
    ("arguments", "kind"),
    [
        ("--kv-cache-memory 8GiB", "GPU_SMALL"),
        ("--kv-cache-memory 18GiB", "GPU_MEDIUM"),
        ("--kv-cache-memory 30GiB", "MULTIGPU_MEDIUM"),
        ("--device-map cuda:0", "GPU_SMALL"),
        ("--kv-cache-memory 60GiB --workload-type GPU_LARGE --gpus 80GiB", "GPU_LARGE"),
    ],
)
def test_the_plan_chooses_the_workload(endpoints, arguments, kind):
    request = deploy("--dry-run", *arguments.split())
    assert request["config"]["served_entities"][0]["workload_type"] == kind
    assert not endpoints


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--kv-cache-memory 900GiB", "does not fit on CPU, GPU_SMALL"),
        ("--workload-type GPU_LARGE", "Describe it with --gpus"),
        ("--workload-type GPU_HUGE --gpus 80GiB", "Databricks refused the endpoint 'web'"),
        ("--port 80", "--port does not apply"),
    ],
)
def test_what_cannot_be_served_is_refused(endpoints, arguments, words):
    assert words in deploy(*arguments.split(), status=2)
    assert not endpoints


def test_an_unregistered_model_is_refused(saved, tiny):
    assert "stoker register" in deploy(uri=saved(tiny()), status=2)
