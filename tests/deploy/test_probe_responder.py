"""What answers for a deployment that has no worker."""

import http.client
import json
import socket
from contextlib import ExitStack

import pytest
from prometheus_client.parser import text_string_to_metric_families

from mlflow_stoker.deploy.local import probe_responder
from mlflow_stoker.errors import ClosedError
from mlflow_stoker.server.responses import error_response

REQUEST = b"POST /invocations HTTP/1.1\r\nhost: a\r\ncontent-length: 2\r\n\r\n{}"


@pytest.fixture
def cover(monkeypatch):
    monkeypatch.setattr(probe_responder, "MAX_WAITING", 3)
    with socket.create_server(("127.0.0.1", 0)) as listener, ExitStack() as clients:
        cover = probe_responder.ProbeResponder(listener)

        def connect(*pieces):
            client = clients.enter_context(socket.create_connection(listener.getsockname(), 30))
            cover.poll()
            for piece in pieces:
                client.sendall(piece)
                cover.poll()
            return client

        cover.connect = connect
        yield cover
        list(cover.hand_over())


def read(client):
    (response := http.client.HTTPResponse(client)).begin()
    return response.status, response.read().decode()


def test_probes_are_answered_as_by_a_server_that_is_loading(cover):
    def get(path):
        return read(cover.connect(b"GE", f"T {path} HTTP/1.1\r\n".encode(), b"host: a\r\n\r\n"))

    assert get("/livez") == get("/livez?verbose") == (200, "\n")
    for status, text in map(get, ("/health", "/ping", "/readyz")):
        body = json.loads(text)
        assert (status, body) == (
            503,
            json.loads(error_response(ClosedError(body["message"])).body),
        )
    (family,) = text_string_to_metric_families(get("/metrics")[1])
    assert [(sample.name, sample.value) for sample in family.samples] == [("stoker_ready", 0)]


def test_other_requests_are_handed_over_unread(cover):
    cover.connect().close()
    cover.connect(REQUEST)
    cover.connect(REQUEST[:10])
    assert [connection.recv(1000) for connection in cover.hand_over()] == [REQUEST, REQUEST[:10]]


def test_when_too_many_wait_the_oldest_is_turned_away_and_probes_still_pass(cover):
    oldest, *_ = [cover.connect(REQUEST) for _ in range(4)]
    assert read(oldest)[0] == 503
    assert read(cover.connect(b"GET /livez HTTP/1.1\r\n\r\n"))[0] == 200
