"""Each page of the manual, followed as it is written from an empty folder.

Tiny models replace the real ones, which `make test-slow` uses.
"""

import json
import re
import shlex
import shutil
import sys
import urllib.request
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import mlflow
import pytest
from click.testing import CliRunner
from mlflow.deployments import cli as mlflow_cli

from mlflow_stoker.cli import main
from tests.support.audio import recorded, tune, write_whisper
from tests.support.decisions import write_decision_config
from tests.support.images import picture
from tests.support.manual import DOCS, README, blocks, commands
from tests.support.processes import run_isolated
from tests.support.retrieval import write_dual
from tests.support.servers import environment, free_port, server, stock_worker, stoker_serve
from tests.support.vision_language import write_vision_language

PAGES = [README, *sorted(DOCS.glob("*.md"))]
HUB_ID = re.compile(
    r"(?:HuggingFaceTB|cross-encoder|distilbert|dslim|google(?=/siglip)|google-t5|facebook(?=/bart)|openai|sentence-transformers)/[\w.-]+"
)
# `make clients` runs the first, and test_installed.py the second.
RUN_ELSEWHERE = ("clients", "install")
# Left to start itself, Ray also starts its dashboard's processes, which no example uses.
SMALL_RAY = "import ray; ray.init(include_dashboard=False, object_store_memory=200 * 2**20)\n"
NEEDS = ("Needs a GPU", "Needs an account", "Needs Docker", "Needs a cluster and an account")


@pytest.fixture(scope="module")
def tiny_for(tiny, tmp_path_factory):
    """The folder of a tiny model of the same kind as a Hub id's."""

    @cache
    def find(id):
        if "whisper" in id:
            return write_whisper(tmp_path_factory.mktemp("whisper"))
        if "t5" in id or "bart" in id:
            own = {name: {"prefix": name} for name in ("summarization", "translation_en_to_de")}
            return tiny("t5", template=None, task_specific_params=own)
        if "VLM" in id:
            return write_vision_language(tmp_path_factory.mktemp("vlm"), "idefics3")
        if "siglip" in id:
            return write_dual(tmp_path_factory.mktemp("siglip"), "siglip", masks=False)
        if "NER" in id:
            labels = dict(enumerate(["O", "B-PER", "I-PER"]))
            return tiny("bert", auto="AutoModelForTokenClassification", id2label=labels)
        if "squad" in id:
            return tiny("bert", auto="AutoModelForQuestionAnswering")
        if "cross-encoder" in id:
            return tiny("bert", auto="AutoModelForSequenceClassification", num_labels=1)
        if "MiniLM" in id:
            return tiny("bert")
        folder = tmp_path_factory.mktemp("chat") / "model"
        return write_decision_config(shutil.copytree(tiny(max_position_embeddings=8192), folder))

    return find


class Reader:
    """Follows one page from top to bottom."""

    def __init__(self, stack, models):
        self._stack, self._models, self._names, self._address = stack, models, {}, None

    def python(self, code):
        exec(self._local(code), self._names)

    def script(self, code):
        """Spark and Ray get a process of their own, with only the loopback for a network."""
        Path("example.py").write_text(SMALL_RAY * ("import ray" in code) + self._local(code))
        run_isolated(sys.executable, "example.py", **environment(SPARK_LOCAL_IP="127.0.0.1"))

    def sh(self, line):
        planning = line.startswith("stoker plan")  # which reads only the real model's config
        words = shlex.split(line if planning else self._local(line), comments=True)
        if words[:2] == ["stoker", "serve"]:
            self._use(stoker_serve(*words[2:]))  # a later --port wins
        elif words[1:4] == ["mlflow", "models", "serve"]:
            variable, _, value = words[0].partition("=")
            model = mlflow.artifacts.download_artifacts(words[5])
            self._use(server(stock_worker, model, **{variable: value}))
        elif words[0] == "curl":
            options = dict(zip(words[2::2], words[3::2], strict=True))
            headers = dict([options.pop("-H").split(": ")])
            request = urllib.request.Request(words[1], options.pop("-d").encode(), headers)
            with urllib.request.urlopen(request, timeout=120) as response:
                rows = json.load(response).get("predictions", [])
            assert (options, [row for row in rows if row["error"]]) == ({}, [])
        elif words[:2] == ["mlflow", "deployments"]:
            self._invoke(mlflow_cli.commands, words[2:])
        elif words[0] == "pip":  # test_installed.py runs the install page's commands
            assert line in commands(blocks(DOCS / "install.md")[0])
        elif words[0] == "make":  # which runs this suite, or takes many minutes
            assert f"\n{words[1]}:" in (DOCS.parent / "Makefile").read_text()
        else:
            assert words[0] == "stoker", f"Run it here, or say in its title what it needs: {line}"
            self._invoke(main, words[1:], status=int("# does not fit" in line))

    def _invoke(self, group, arguments, status=0):
        result = CliRunner().invoke(group, arguments, catch_exceptions=False)
        assert result.exit_code == status, result.output

    def _use(self, starting):
        self._address = self._stack.enter_context(starting).url

    def _local(self, code):
        code = HUB_ID.sub(lambda id: str(self._models(id[0])), code)
        if "http://127.0.0.1:5000" in code:
            return code.replace("http://127.0.0.1:5000", self._address)
        return re.sub(r"(?<=port[ =])500\d", str(free_port()), code)


def runnable(page):
    found = [block for block in blocks(page) if block.title not in NEEDS]
    return found if any(block.language in ("python", "sh") for block in found) else []


@pytest.mark.parametrize("real", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "page", [p for p in PAGES if runnable(p) and p.stem not in RUN_ELSEWHERE], ids=lambda p: p.stem
)
def test_a_pages_examples_run(page, real, tiny_for, tracking, deployer, monkeypatch):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", "0")  # so that what `set_experiment` does is undone
    monkeypatch.setattr(mlflow.tracking.fluent, "_active_experiment_id", None)
    for folder in ("photos", "calls"):  # which the pages ask their reader to bring
        Path(folder).mkdir()
    for seed, name in enumerate("ab"):
        picture(seed).save(f"photos/{name}.jpg")
    Path("calls/a.wav").write_bytes(recorded(tune(1)))

    with ExitStack() as stack:
        stack.callback(mlflow.flush_trace_async_logging, terminate=True)
        reader, script = Reader(stack, str if real else tiny_for), ""
        for block in runnable(page):
            if block.title:
                Path(block.title).write_text(block.code)
            elif block.language == "sh":
                for line in commands(block):
                    reader.sh(line)
            elif block.language == "python" and page.stem in ("spark", "ray"):
                script += block.code
            elif block.language == "python":
                reader.python(block.code)
        if script:
            reader.script(script)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere_on_github_too(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / (target or page.name)
        assert file.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
    assert page == README or f"(docs/{page.name})" in README.read_text()
