"""The public surface, as a set of one-line facts.

Record it at each release:

    MLFLOW_DISABLE_TELEMETRY=true python -m tests.support.surface tests/stored/surface-VERSION.txt
"""

import inspect
import pkgutil
import re
import sys
import tempfile
from pathlib import Path

import click
import mlflow
from fastapi.testclient import TestClient
from prometheus_client.parser import text_string_to_metric_families

import mlflow_stoker as stoker
from mlflow_stoker.cli import main
from mlflow_stoker.deploy import plugin
from mlflow_stoker.deploy.local.config import DeploymentOptions
from mlflow_stoker.settings import Settings
from tests.support.internals import make_app
from tests.support.tiny import write_tiny

# Stored models, entry points and users' commands name these.
FIXED = [
    "cli:main",
    "deploy.plugin:run_local",
    "deploy.plugin:target_help",
    "packaging.entry:FORMAT_VERSION",
    "packaging.entry:python_model",
    "server.loop:wide",
]
# Each has its upgrade step in CHANGELOG.md. Only supervisors of 0.1.0 and 0.2.0 started this one.
WITHDRAWN = {"deploy.worker: exists"}
VARIABLES = ["_STOKER_SPARK_SLOTS", "STOKER_API_KEY", "STOKER_HOME"]
_HEAD = {"kind": "bert", "auto": "AutoModelForSequenceClassification"}
CHECKPOINTS = {
    ("text-generation", "llm/v1/chat", "llm/v1/completions"): {},
    ("feature-extraction", "llm/v1/embeddings"): {"kind": "bert"},
    ("text-classification",): {**_HEAD, "num_labels": 2},
    ("text-ranking",): {**_HEAD, "num_labels": 1},
}
_REQUIRES = ": requires "


def broken(released, current):
    """What is gone or changed, and what a caller must now give that it did not have to."""
    subjects = {fact.split(": ")[0] for fact in released}
    gone = [fact for fact in released - current - WITHDRAWN if _REQUIRES not in fact]
    demanded = [f for f in current - released if _REQUIRES in f and f.split(": ")[0] in subjects]
    return sorted([f"No longer true: {fact}" for fact in gone] + [f"New: {f}" for f in demanded])


def facts(folder):
    found = {*_library(), *_fixed_names(), *_commands("stoker", main)}
    found |= {*_fields("settings", Settings), *_fields("deployment config", DeploymentOptions)}
    for tasks, options in CHECKPOINTS.items():
        checkpoint = write_tiny(folder / "checkpoints" / tasks[0], **options)
        for task in tasks:
            path = folder / "models" / task
            ranked = {"top_k": 2} if task == "text-classification" else {}  # it adds columns
            stoker.save_model(checkpoint, path, task=task, pip_requirements=[], **ranked)
            found |= set(_signature(task, mlflow.models.Model.load(path).signature))
        with stoker.load_model(str(folder / "models" / tasks[0])) as model:
            found |= set(_server(model))
        if not options:
            found |= set(_plan(stoker.plan(checkpoint, kv_cache_memory="1000TiB")))
    return found


def arguments(subject, function):
    yield f"{subject}: can be called"
    for at, each in enumerate(inspect.signature(function).parameters.values()):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield f"{subject}: takes {each.kind.description} arguments"
            continue
        if each.kind != each.KEYWORD_ONLY:
            yield f"{subject}: takes {each.name} at position {at}"
        if each.kind != each.POSITIONAL_ONLY:
            yield f"{subject}: takes {each.name} by name"
        if each.default is each.empty:
            yield f"{subject}{_REQUIRES}{each.name}"
        else:
            yield f"{subject}: {each.name} defaults to {each.default!r}"


def _members(kind, *special):
    for name, member in inspect.getmembers(kind):
        subject = f"{kind.__name__}.{name}"
        if name.startswith("_") and name not in special:
            continue
        if isinstance(member, property):
            yield f"{subject}: exists"
        elif inspect.isfunction(member) and member.__module__.startswith("mlflow_stoker"):
            yield from arguments(subject, member)


def _library():
    for name in stoker.__all__:
        value = getattr(stoker, name)
        yield f"__all__: has {name}"
        if inspect.isfunction(value):
            yield from arguments(name, value)
        elif inspect.isclass(value) and issubclass(value, Exception):
            yield from (f"{name}: is caught as {base.__name__}" for base in value.__mro__[1:-2])
            yield f"{name}: has status {value.status}"
    yield from _members(stoker.Model, "__enter__", "__exit__")
    yield from _members(stoker.Plan, "_repr_html_")
    yield from _members(stoker.RayPredictor, "__init__", "__call__")
    yield from _members(plugin.StokerDeploymentClient, "__init__")


def _fixed_names():
    for name in FIXED:
        try:
            value = pkgutil.resolve_name(f"mlflow_stoker.{name}")
        except (ImportError, AttributeError):
            continue
        yield from arguments(name, value) if inspect.isfunction(value) else [f"{name}: exists"]
    source = "".join(path.read_text() for path in Path(stoker.__file__).parent.rglob("*.py"))
    yield from (f"environment: reads {name}" for name in VARIABLES if f'"{name}"' in source)


def _commands(subject, command):
    yield f"{subject}: exists"
    positionals = [each for each in command.params if isinstance(each, click.Argument)]
    for each in command.params:
        if each in positionals:
            names = [f"argument {positionals.index(each)}"]
            yield f"{subject}: takes {each.name} as {names[0]}"
        else:
            names = [*each.opts, *each.secondary_opts]
            value = "alone" if each.is_flag else "with a value"
            yield from (f"{subject}: takes {name} {value}" for name in names)
        if each.required:
            yield f"{subject}{_REQUIRES}{names[0]}"
        if each.multiple:
            yield f"{subject}: {names[0]} can be repeated"
        if (default := each.to_info_dict()["default"]) is not None:
            yield f"{subject}: {names[0]} defaults to {default!r}"
        yield from (f"{subject}: {names[0]} can be {c}" for c in getattr(each.type, "choices", ()))
    for name, inner in getattr(command, "commands", {}).items():
        yield from _commands(f"{subject} {name}", inner)


def _fields(subject, model):
    for name, field in model.model_fields.items():
        yield f"{subject}: {name} defaults to {field.default!r}"
        for values in re.findall(r"Literal\[(.*?)\]", str(field.annotation)):
            yield from (f"{subject}: {name} can be {value}" for value in values.split(", "))


def _signature(task, signature):
    for column in signature.inputs.to_dict():
        yield f"{task}: reads column {column['name']} as {column['type']}"
        if column["required"]:
            yield f"{task}{_REQUIRES}{column['name']}"
    for column in signature.outputs.to_dict():
        yield f"{task}: returns column {column.get('name')} as {column['type']}"
    for param in signature.params.to_dict() if signature.params else ():
        yield f"{task}: param {param['name']} is {param['type']}, by default {param['default']!r}"


def _plan(plan):
    described = plan.to_dict()
    yield from (f"Plan.to_dict(): has {key}" for key in described)
    yield from (f"Plan: has {name}" for name in dir(plan) if not name.startswith("_"))
    for part in ("devices", "suggestions"):
        yield from (f"Plan.to_dict()[{part!r}]: has {key}" for key in described[part][0])
        names = dir(getattr(plan, part)[0])
        yield from (f"Plan.{part}: has {name}" for name in names if not name.startswith("_"))


def _server(model):
    with TestClient(make_app(model)) as client:
        for path, methods in client.get("/openapi.json").json()["paths"].items():
            yield from (f"server of {model.task}: {method.upper()} {path}" for method in methods)
        client.post("/invocations", json={})  # metrics with labels appear once they have counted
        for family in text_string_to_metric_families(client.get("/metrics").text):
            if family.name.startswith("stoker_") and not family.name.endswith("_created"):
                yield f"metric {family.name}: is a {family.type}"
                labels = {label for sample in family.samples for label in sample.labels}
                yield from (f"metric {family.name}: has label {label}" for label in labels)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        Path(sys.argv[1]).write_text("".join(f"{fact}\n" for fact in sorted(facts(Path(scratch)))))
