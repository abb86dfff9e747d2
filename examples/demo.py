"""Log and register a model, serve it with the stock MLflow server, and score it over REST."""

import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import requests

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["What is the capital of France?", "Who wrote Romeo and Juliet?", "Say hello."]


def main() -> None:
    home = Path(".demo").absolute()
    home.mkdir(exist_ok=True)
    os.chdir(home)
    os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{home / 'mlflow.db'}"
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(["stoker", "log", MODEL, "--register", "smol", "--alias", "demo"], check=True)

    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = f"mlflow models serve -m models:/smol@demo --env-manager local -h 127.0.0.1 -p {port}"
    print(f"\n$ {command}\n  (its log is in {home / 'server.log'})", flush=True)
    with open("server.log", "w") as log:
        server = subprocess.Popen(command.split(), stdout=log, stderr=log, start_new_session=True)
    try:
        url = f"http://127.0.0.1:{port}"
        wait_until_ready(server, url)
        body: dict[str, Any] = {"inputs": {"prompt": PROMPTS}, "params": {"max_tokens": 40}}
        response = requests.post(f"{url}/invocations", json=body, timeout=120)
        response.raise_for_status()
        for prompt, row in zip(PROMPTS, response.json()["predictions"], strict=True):
            print(f"\n> {prompt}\n{row['error'] or row['text']}")
    finally:
        if server.poll() is None:
            os.killpg(server.pid, signal.SIGTERM)
            server.wait()


def wait_until_ready(server: subprocess.Popen[bytes], url: str) -> None:
    deadline = time.monotonic() + 600
    while server.poll() is None and time.monotonic() < deadline:
        try:
            requests.get(f"{url}/ping", timeout=5).raise_for_status()
            return
        except requests.RequestException:
            time.sleep(0.5)
    sys.exit(f"The server did not start:\n{Path('server.log').read_text()}")


if __name__ == "__main__":
    main()
