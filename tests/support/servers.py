"""Real server processes on the loopback address."""

import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tests.support.processes import Forked, stoker_command

BIN = Path(sys.executable).parent


def environment(**more):
    return {**os.environ, "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}", **more}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


class Exited(Exception):
    """A server's process has ended, with this log."""


@dataclass
class Server:
    url: str
    process: subprocess.Popen | Forked
    log_file: Path

    @property
    def log(self):
        return self.log_file.read_text()

    def call(self, path, body=None, content_type="application/json", headers=None):
        """The status and the body, parsed if it is JSON."""
        if body is not None and not isinstance(body, bytes | str):
            body = json.dumps(body)
        data = body.encode() if isinstance(body, str) else body
        request = urllib.request.Request(
            self.url + path, data, {"Content-Type": content_type, **(headers or {})}
        )
        try:
            with urllib.request.urlopen(request, timeout=120) as response:
                status, text = response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            status, text = error.code, error.read().decode()
        with suppress(json.JSONDecodeError):
            return status, json.loads(text, parse_constant=_not_json)
        return status, text

    def metrics(self):
        families = text_string_to_metric_families(self.call("/metrics")[1])
        return {(s.name, *s.labels.values()): s.value for each in families for s in each.samples}

    def status(self, path):
        """None while nothing listens."""
        if self.process.poll() is not None:
            raise Exited(self.log)
        with suppress(OSError):
            return self.call(path)[0]


def _not_json(constant):
    raise AssertionError(f"{constant} is not JSON")


@contextmanager
def server(*command, ready="/ping", **env):
    """Run a command that takes --host and --port, and wait until `ready` answers 200.

    It begins with the name of an installed program, or with a function to run in a fork.
    """
    port = free_port()
    arguments = [*map(str, command[1:]), "--host", "127.0.0.1", "--port", str(port)]
    with tempfile.NamedTemporaryFile() as log:
        if callable(command[0]):
            process = Forked(command[0], *arguments, log=log.name, env=environment(**env))
        else:
            process = subprocess.Popen(
                [BIN / command[0], *arguments],
                env=environment(**env),
                stdout=log,
                stderr=log,
                process_group=0,
            )
        running = Server(f"http://127.0.0.1:{port}", process, Path(log.name))
        try:
            wait_until(lambda: running.status(ready) == 200, 240)
            yield running
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def stoker_serve(source, *arguments, **options):
    return server(stoker_command, "serve", source, *arguments, **options)


def stock_worker(uri, *arguments):
    """The process that `mlflow models serve` starts, with MLflow's own command for it."""
    import uvicorn
    from mlflow.pyfunc.scoring_server import get_cmd

    command, variables = get_cmd(uri)
    os.environ.update(variables)
    uvicorn.main([*shlex.split(command)[1:], *arguments])


def stock_server(uri, *arguments, **env):
    return server(
        "mlflow", "models", "serve", "-m", uri, "--env-manager", "local", *arguments, **env
    )
