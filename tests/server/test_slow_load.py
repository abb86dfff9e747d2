"""A load that outlasts the minute after which servers commonly restart a worker."""

import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import mlflow_stoker as stoker
from tests.support.servers import stock_server, stoker_serve, wait_until

BODY = {"inputs": {"prompt": "Hello"}, "params": {"max_tokens": 3, "ignore_eos": True}}
CODE = """
import os, pathlib, time
import transformers

class Config(transformers.LlamaConfig):
    model_type = "custom"

class Net(transformers.LlamaForCausalLM):
    config_class = Config

    @classmethod
    def from_pretrained(cls, *arguments, **options):
        if options["device_map"] == {{"": "meta"}}:  # saving only matches the tensors' names
            return super().from_pretrained(*arguments, **options)
        folder = pathlib.Path({folder!r})
        (folder / f"load-{{os.getpid()}}-{{time.monotonic()}}").touch()
        while not (folder / "go").exists():
            time.sleep(0.1)
        return super().from_pretrained(*arguments, **options)
"""


def held_model(source, folder):
    """Each load of it leaves a mark in `folder`, and waits for the file `go` there."""
    checkpoint = shutil.copytree(source, folder / "checkpoint")
    (checkpoint / "custom.py").write_text(CODE.format(folder=str(folder)))
    auto_map = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Net"}
    config = json.loads((checkpoint / "config.json").read_text())
    (checkpoint / "config.json").write_text(
        json.dumps(config | {"model_type": "custom", "auto_map": auto_map})
    )
    stoker.save_model(checkpoint, folder / "model", trust_remote_code=True)
    return str(folder / "model")


def test_each_server_loads_once_and_becomes_ready(deployer, tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("STOKER_TRUST_REMOTE_CODE", "true")
    uri = held_model(tiny(), tmp_path)
    with ExitStack() as stack, ThreadPoolExecutor(2) as pool:
        try:
            stock = pool.submit(stack.enter_context, stock_server(uri))
            deployed = pool.submit(deployer.create_deployment, "web", uri, config={"port": 0})
            ours = stack.enter_context(stoker_serve(uri, ready="/livez"))
            wait_until(lambda: len(list(tmp_path.glob("load-*"))) >= 3, 170)
            time.sleep(61)
            assert deployer.get_deployment("web")["status"] == "starting"
            assert [ours.status(path) for path in ("/livez", "/readyz", "/ping")] == [200, 503, 503]
            assert ours.call("/invocations", BODY)[1]["message"] == "The model is still loading."
        finally:
            (tmp_path / "go").touch()
        wait_until(lambda: ours.status("/readyz") == 200)
        status, answer = ours.call("/invocations", BODY)
        assert (status, answer["predictions"][0]["completion_tokens"]) == (200, 3)
        assert stock.result().call("/invocations", BODY) == (200, answer)
        assert deployed.result()["restarts"] == 0
        assert deployer.predict("web", BODY) == answer
    assert len(list(tmp_path.glob("load-*"))) == 3
