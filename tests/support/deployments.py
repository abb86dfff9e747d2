"""What the tests of deployments share."""

import http.client
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from threading import Event

import psutil
from click.testing import CliRunner
from safetensors.torch import load_file, save_file

import mlflow_stoker as stoker
from mlflow_stoker.deploy.local.state import lock
from tests.support.servers import wait_until

PARAMS = {"max_tokens": 6, "ignore_eos": True}
BODY = {"inputs": {"prompt": "Hello"}, "params": PARAMS}


def command(group, *arguments, status=0):
    result = CliRunner().invoke(group, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def answer(uri):
    with stoker.load_model(uri) as model:
        return model.predict("Hello", PARAMS).text[0]


def poisoned(source, target):
    weights = shutil.copytree(source, target) / "model.safetensors"
    tensors = {name: tensor * float("nan") for name, tensor in load_file(weights).items()}
    save_file(tensors, weights, metadata={"format": "pt"})
    return target


@contextmanager
def seeming_to_run(folder):
    """Holds the locks that a supervisor would."""
    with lock(folder.protocol_lock), lock(folder.supervisor_lock):
        yield folder


def processes_in(folder):
    found = (p for p in psutil.process_iter(["cwd"]) if p.info["cwd"])
    return [p for p in found if p.info["cwd"].startswith(str(folder))]


@contextmanager
def under_load(port, requests=(("/invocations", BODY),) * 3):
    """Yields the replies of a client for each request. They never retry, and all but the last
    keep their connection."""
    stop, answers = Event(), [[] for _ in requests]

    def ask(replies, request):
        connection_header = "close" if replies is answers[-1] else "keep-alive"
        headers = {"Content-Type": "application/json", "Connection": connection_header}
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=240)) as connection:
            while not stop.wait(0.1):
                connection.request("POST", request[0], json.dumps(request[1]), headers)
                response = connection.getresponse()
                body = json.load(response)
                assert response.status == 200, body
                replies.append(body)

    with ThreadPoolExecutor(len(requests)) as pool:
        running = [pool.submit(ask, *each) for each in zip(answers, requests, strict=True)]
        try:
            wait_until(lambda: all(answers) or any(each.done() for each in running))
            yield answers
            counts = list(map(len, answers))
            wait_until(
                lambda: (
                    any(each.done() for each in running)
                    or all(len(a) > n + 1 for a, n in zip(answers, counts, strict=True))
                )
            )
        finally:
            stop.set()
        for each in running:
            each.result()
