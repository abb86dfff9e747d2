"""`make clients`: real clients against local servers. It exits with 1 if any of them fails."""

import argparse
import os
import subprocess
import tempfile
from contextlib import ExitStack
from functools import cache
from pathlib import Path

from huggingface_hub import hf_hub_download

from tests.clients.examples import aimed, answered, examples
from tests.clients.tool_loops import LOOPS, finished, write_caller
from tests.support.names import MINILM, MS_MARCO, SMOL
from tests.support.servers import server

QUIET = {
    "DO_NOT_TRACK": "true",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
}
LOCAL_GATEWAY = {
    "MLFLOW_GATEWAY_API_BASE_ALLOWED_SCHEMES": "http",
    "MLFLOW_GATEWAY_API_BASE_ALLOW_PRIVATE_IPS": "true",
}
# A client that looks for any other host is stopped before it sends anything.
LOOPBACK_ONLY = """
import sys

def _refuse_other_hosts(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] not in ("127.0.0.1", b"127.0.0.1"):
        raise OSError(f"The client looked for {arguments[0]}.")

sys.addaudithook(_refuse_other_hosts)
"""
OVERFLOWS = """
import litellm, pytest
from langchain_core.exceptions import ContextOverflowError
from langchain_openai import ChatOpenAI

long = [{"role": "user", "content": "word " * 5000}]
litellm.suppress_debug_info = True
for model, base in (("openai/smol", "http://127.0.0.1:5000/v1"), ("anthropic/smol", "http://127.0.0.1:5000")):
    with pytest.raises(litellm.ContextWindowExceededError):
        litellm.completion(model, long, api_base=base, api_key="unused", max_tokens=9)
with pytest.raises(ContextOverflowError):
    ChatOpenAI(model="smol", base_url="http://127.0.0.1:5000/v1", api_key="unused").invoke(long)
"""
AGENTS = """
import os
from typing import Literal
import agents, pydantic, pydantic_ai
from langchain_openai import ChatOpenAI

os.environ |= {"OPENAI_BASE_URL": "http://127.0.0.1:5000/v1", "OPENAI_API_KEY": "unused"}
question = "What is the weather in Paris?"

class Place(pydantic.BaseModel):
    city: Literal["Rome", "Paris"]

def weather(city: Literal["Rome", "Paris"]) -> str:
    'Get the weather in a city.'
    called.append(city)
    return "It is sunny."

called, settings = [], agents.ModelSettings(tool_choice="required", max_tokens=48)
tools = [agents.function_tool(weather)]
agents.Runner.run_sync(agents.Agent("A", model="m", tools=tools, model_settings=settings), question)
print(called)
print(pydantic_ai.Agent("openai:m", output_type=Place).run_sync(question).output)
chat = ChatOpenAI(model="m")
print(chat.with_structured_output(Place).invoke(question))
first, *rest = chat.bind_tools([weather], tool_choice="any").stream(question)
print(sum(rest, first).tool_calls)
"""


def checks():
    """By name, the code and what its output must satisfy. Ports are those of the manual, and
    5004 for the model that calls tools."""
    scorer = Path(__file__).with_name("lm_eval_scores.py").read_text()
    given = ["", "http://127.0.0.1:5000", str(Path(hf_hub_download(SMOL, "config.json")).parent)]
    return {name: (code, answered) for name, code in examples().items()} | {
        "Agents with tools": (AGENTS, answered),
        **{f"Tool loop: {name}": (code, finished) for name, code in LOOPS.items()},
        "Overflows": (OVERFLOWS, None),
        "lm-eval": (f"sys.argv = {given}\n{scorer}", None),
    }


def main():
    parser = argparse.ArgumentParser(prog="make clients", description=__doc__)
    parser.add_argument("python", help="The interpreter that has the clients.")
    parser.add_argument("only", nargs="*", help="Run the checks whose names have these words.")
    arguments, failed = parser.parse_args(), False
    os.environ |= QUIET | LOCAL_GATEWAY
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        store = ("--backend-store-uri", f"sqlite:///{folder}/mlflow.db", "--workers", 1)
        commands = {
            5000: ("stoker", "serve", SMOL, "--max-context", 4096, "--dtype", "float32"),
            5001: ("stoker", "serve", MINILM),
            5002: ("stoker", "serve", MS_MARCO),
            5003: ("mlflow", "server", *store, "--artifacts-destination", folder),
            5004: ("stoker", "serve", Path(folder, "caller")),
        }

        @cache
        def url_of(port):
            if port == 5004:
                write_caller(commands[port][-1])
            return stack.enter_context(server(*commands[port], ready="/health")).url

        for name, (code, right) in checks().items():
            if arguments.only and not any(word in name for word in arguments.only):
                continue
            script = LOOPBACK_ONLY + aimed(code, url_of)
            command = [os.path.abspath(arguments.python), "-c", script]
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=900)
            passed = done.returncode == 0 and (right is None or right(done.stdout))
            print(f"{'ok' if passed else 'FAILED':8}{name}\n{done.stdout}", flush=True)
            if not passed:
                print(done.stderr[-2000:], flush=True)
            failed |= not passed
    return failed


if __name__ == "__main__":
    raise SystemExit(main())
