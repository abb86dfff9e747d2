"""What a new process imports and prints on its way to a logged model's first answer."""

import json
import os
import signal
import subprocess
import sys

import pytest

from tests.support.servers import server, wait_until

HEAVY = {
    *("torch", "torch._dynamo", "sympy", "triton", "scipy", "sklearn", "matplotlib"),
    *("transformers", "transformers.modeling_utils", "accelerate", "bitsandbytes", "peft"),
    *(
        "huggingface_hub.errors",
        "mlflow",
        "sqlalchemy",
        "pandas",
        "pyarrow",
        "fastapi",
        "starlette",
    ),
    *("PIL", "av", "llguidance", "jsonschema"),
}
PLAN = {"torch"}
TOKENIZER = {"transformers", "huggingface_hub.errors", "PIL"}  # a decoder's, with its imports
RUN = PLAN | {"pyarrow", "llguidance"}
TABLE = RUN | {"pandas"}
SERVE = RUN | TOKENIZER | {"starlette", "jsonschema"}

# It notes the modules as it exits, and at a signal.
WATCH = """
import atexit, json, os, signal, sys
def note(*_):
    with open(draft := os.environ["MODULES"] + "~", "w") as file:
        json.dump(list(sys.modules), file)
    os.replace(draft, os.environ["MODULES"])
atexit.register(note)
signal.signal(signal.SIGUSR1, note)
"""
COMMAND = WATCH + "from mlflow_stoker.cli import main; main()"
AS_FOR_USERS = ("HF_HUB_DISABLE_PROGRESS_BARS", "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR")


@pytest.fixture
def noted(tmp_path, monkeypatch):
    for name in AS_FOR_USERS:
        monkeypatch.delenv(name)
    monkeypatch.setenv("MODULES", str(path := tmp_path / "modules.json"))

    def read():
        wait_until(path.exists)
        return set(json.loads(path.read_text()))

    return read


def python(script, *arguments):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    return done.stdout, without_slow_phase(done.stderr)


def without_slow_phase(log):
    """A busy host may add that one line."""
    return [line for line in log.splitlines() if not line.endswith(" ...")]


def tasks_in(modules):
    names = ("generate", "embed", "classify", "images", "transcribe", "decision")
    return {name for name in names if f"mlflow_stoker.tasks.{name}" in modules}


def test_a_plan(saved, tiny, noted):
    plan, log = python(COMMAND, "plan", saved(tiny()))
    assert plan.startswith("Fits") and not log
    assert (noted() & HEAVY, tasks_in(noted())) == (PLAN, set())


def test_scoring_a_file(saved, tiny, noted, tmp_path):
    (source := tmp_path / "in.csv").write_text("text\nHello\nGoodbye\n")
    summary, log = python(COMMAND, "score", saved(tiny("bert")), source, tmp_path / "out.csv")
    assert summary == "2 rows scored, 0 failed.\n"
    reading, ready, wrote = log
    assert "Reading 'text'" in reading and "Ready, with" in ready and wrote.startswith("Wrote")
    assert (noted() & HEAVY, tasks_in(noted())) == (TABLE, {"embed"})


def test_a_server_imports_mlflow_only_for_its_protocol(saved, tiny, noted):
    with server("python", "-c", COMMAND, "serve", saved(tiny())) as running:
        chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
        assert running.call("/v1/chat/completions", chat)[0] == 200
        assert running.call("/v1/chat/completions", {})[1]["error_code"]
        os.kill(running.process.pid, signal.SIGUSR1)
        assert (noted() & HEAVY, tasks_in(noted())) == (SERVE, {"generate"})
        status, reply = running.call(
            "/invocations", {"inputs": ["Hi"], "params": {"max_tokens": 1}}
        )
        assert (status, reply["predictions"][0]["error"]) == (200, None)
        wait_until(lambda: "/invocations" in running.log)
        ready, serving = (line for line in without_slow_phase(running.log) if "HTTP/" not in line)
        assert "Ready, with" in ready and "Serving on" in serving
        assert running.log.count("/invocations") == 1  # by MLflow's handler, in place of ours


def test_loading_in_python(saved, tiny, noted):
    script = "import mlflow_stoker as s; s.load_model(sys.argv[1]).predict('Hi', {'max_tokens': 1})"
    _, (ready,) = python(WATCH + script, saved(tiny()))
    assert "INFO mlflow.stoker: Ready, with" in ready
    assert (noted() & HEAVY, tasks_in(noted())) == (TABLE | TOKENIZER, {"generate"})


@pytest.mark.slow
def test_mlflows_own_loader_needs_no_modelling_code(saved, tiny, noted):
    script = "import mlflow; mlflow.pyfunc.load_model(sys.argv[1]).predict({'text': ['Hi']})"
    _, (ready,) = python(WATCH + script, saved(tiny("bert")))
    assert "Ready, with" in ready
    assert not noted() & {"transformers", "torch._dynamo", "accelerate", "bitsandbytes"}
