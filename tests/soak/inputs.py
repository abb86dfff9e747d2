"""Every way in which a request can grow. The list is made from the routes and tasks themselves."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial

from mlflow_stoker.catalog import all_tasks
from mlflow_stoker.protocols.routes import ROUTES


@dataclass(frozen=True)
class Dimension:
    name: str
    make: Callable[[int], object]  # the value at a size
    usual: int
    limit: int | None = None  # as its schema states it
    decoded: int = 0  # bytes for each unit, which the job cannot do without

    def within(self, name, wrap):
        return replace(self, name=name + self.name, make=lambda size: wrap(self.make(size)))


def words(size, number=0):
    return (f"a{number} " + "the man is in Rome " * (size // 19 + 1))[:size].rstrip() or "a"


def wide_schema(size):
    names = [f"k{number}" for number in range(size)]
    properties = {name: {"type": "integer"} for name in names}
    return {"type": "object", "properties": properties, "required": names}


def chained_schema(size):
    def link(at):
        return {"type": "object", "properties": {"k": {"$ref": f"#/$defs/{at}"}}}

    return link(0) | {"$defs": {str(at): link(at + 1) for at in range(size)} | {str(size): {}}}


def nested_schema(size):
    opening = '{"type": "object", "properties": {"k": '
    return opening * size + '{"type": "integer"}' + "}}" * size


def questions(count, size=8):
    return {f"q{n}": {"type": "noul", "instructions": words(size, n)} for n in range(count)}


_QUESTIONS = [Dimension(" (count)", questions, 2), Dimension(" (long)", partial(questions, 1), 8)]
_SCHEMAS = [Dimension(" (wide)", wide_schema, 3), Dimension(" (chained)", chained_schema, 3)]
_SCHEMA_TEXTS = [
    *(each.within("", json.dumps) for each in _SCHEMAS),
    Dimension(" (nested)", nested_schema, 3),
]
_REGEXES = [
    Dimension(" (long)", words, 10),
    Dimension(" (optional)", lambda size: "a?" * size, 10),
    Dimension(" (counted)", lambda size: f"(a{{{size}}}){{{size}}}", 3),
]
_VARIABLES = Dimension("", cache(lambda size: {f"k{n}": "v" for n in range(size)}), 1)
_PROSE = [
    Dimension("", words, 8),
    Dimension(" (one word)", lambda size: "a" * size, 8),
    Dimension(" (four-byte)", lambda size: "🦊" * size, 2),
    Dimension(" (special tokens)", lambda size: "</s>[SEP]" * size, 1),
]
_CJK = Dimension(" (CJK)", lambda size: "猫" * size, 4)  # a token or more for each character
# Fields whose text or keys have a syntax. Any other takes words.
TEXTS = {
    **dict.fromkeys(["json_schema", "schema", "json"], _SCHEMA_TEXTS),
    "questions": [each.within("", json.dumps) for each in _QUESTIONS],
    "examples": [Dimension("", lambda size: json.dumps([{"prompt": "Hi", "text": "a"}] * size), 2)],
    "regex": _REGEXES,
    "template": [
        Dimension(" (long)", lambda size: words(size) + " {cell}", 30),
        Dimension(" (repeats)", lambda size: "{cell} " * size, 1),
    ],
    "hypothesis_template": [
        Dimension(" (long)", lambda size: words(size) + " {}", 10),
        Dimension(" (repeats)", lambda size: "{0} " * size, 1),
    ],
    "arguments": [_VARIABLES.within("", json.dumps)],
    "chat_template_kwargs": [_VARIABLES.within("", json.dumps)],
    "language": [Dimension("", lambda size: "en".ljust(size, "n"), 2)],
    "name": [Dimension("", lambda size: "f0".ljust(size, "n"), 2)],
    **dict.fromkeys(["prompt", "content", "input", "text", "context", "query"], _PROSE),
}
OBJECTS = {
    **dict.fromkeys(["json_schema", "schema", "json", "parameters", "input_schema"], _SCHEMAS),
    "questions": _QUESTIONS,
    "logit_bias": [Dimension("", lambda size: dict.fromkeys(map(str, range(size)), 1), 2)],
}
_LONG_ITEM = 1000  # characters
_FUNCTION = {"name": "f0", "parameters": {"type": "object"}}
_CHAT = {"prompt": None, "messages": [{"role": "user", "content": "Hi"}]}
_TOOLS = {"tools": [{"type": "function", "function": _FUNCTION}]}
# What a field needs beside it, by the end of its subject and its name.
BESIDE = {
    ("completions", "top_logprobs"): {"logprobs": True},
    ("completions", "tool_choice"): _TOOLS,
    ("completions", "tools"): {"tool_choice": "required"},
    ("completions", "function_call"): {"functions": [_FUNCTION]},
    ("completions", "max_tokens"): {"ignore_eos": True},
    ("responses", "tool_choice"): {"tools": [{"type": "function", **_FUNCTION}]},
    ("messages", "tool_choice"): {"tools": [{"name": "f0", "input_schema": {}}]},
    ("transcriptions", "timestamp_granularities"): {"response_format": "verbose_json"},
    ("/tokenize", "content"): {"prompt": None},
    **{("/tokenize", name): _CHAT for name in ("messages", "tools", "chat_template_kwargs")},
    ("generation", "length_penalty"): {"num_beams": 2},
    ("generation", "top_k"): {"temperature": 1},
}


def beside(subject, field):
    return next((v for (end, f), v in BESIDE.items() if f == field and subject.endswith(end)), {})


class Schema:
    """A JSON schema of pydantic's, as a source of values."""

    def __init__(self, model):
        self.root = model.model_json_schema()

    def forms(self, part):
        if "$ref" in part:
            return self.forms(self.root["$defs"][part["$ref"].rpartition("/")[2]])
        if members := part.get("anyOf") or part.get("oneOf"):
            return [form for member in members for form in self.forms(member)]
        kinds = part.get("type", "object" if "properties" in part else ["string", "object"])
        kinds = kinds if isinstance(kinds, list) else [kinds]
        return [part | {"type": kind} for kind in kinds if kind != "null"]

    def least(self, part, name, number=0, text=8):
        """The smallest value. Those of different `number`s differ."""
        form = self.forms(part)[0]
        if choices := form.get("enum") or [form[key] for key in ("const",) if key in form]:
            return next((each for each in ("user", "tool") if each in choices), choices[0])
        special = {"string": TEXTS, "object": OBJECTS}.get(form["type"], {}).get(name, _PROSE)
        if special is not _PROSE and name != "name" and "properties" not in form:
            return special[0].make(1)
        match form["type"]:
            case "string" if name == "name":
                return f"f{number}"
            case "string":
                return "user" if name == "role" else words(text, number)
            case "array":
                return [self.least(form.get("items", {}), name, number, text)]
            case "object":
                properties = form.get("properties", {})
                needed = [*form.get("required", ()), *{"content", "type"} & properties.keys()]
                return {key: self.least(properties[key], key, number, text) for key in needed}
        return False if form["type"] == "boolean" else 5

    def dimensions(self, part, name, depth=0):
        for form in self.forms(part) if depth < 8 else ():
            if "enum" in form or "const" in form or form.get("format") == "binary":
                continue
            match form["type"]:
                case "string":
                    yield from TEXTS.get(name) or [Dimension("", words, 20, form.get("maxLength"))]
                case "integer":
                    usual = 20 if name == "truncate_prompt_tokens" else 2
                    yield Dimension(" (value)", int, usual, form.get("maximum"))
                case "object" if "properties" not in form:
                    yield from OBJECTS.get(name, [replace(_VARIABLES, name=" (keys)")])
                case "object" if name == "response_format":
                    for each in _SCHEMAS:
                        yield each.within(".json_schema", _response_format)
                case "object":
                    least = self.least(form, name)
                    for key, each in form["properties"].items():
                        for found in self.dimensions(each, key, depth + 1):
                            yield found.within(f".{key}", partial(_put, least, key))
                case "array":
                    yield from self._of_array(form, name, depth)

    def _of_array(self, form, name, depth):
        def items(item, text, size):
            return [self.least(item, name, number, text) for number in range(size)]

        for item in self.forms(form.get("items", {})):
            limit = form.get("maxItems")
            yield Dimension(" (count)", partial(items, item, 8), 2, limit)
            if items(item, 8, 1) != items(item, _LONG_ITEM, 1):
                yield Dimension(" (count of long)", partial(items, item, _LONG_ITEM), 2, limit)
            others = items(item, 8, 2)[1:] * (name == "choices")
            for found in self.dimensions(item, name, depth + 1):
                yield found.within("[0]", lambda value, others=others: [value, *others])


def _response_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "f0", "schema": schema}}


def _put(fields, key, value):
    return fields | {key: value}


def of_route(route, example):
    """By field, the dimensions of a route's body."""
    request = route.request
    schema = Schema(request)
    fields = schema.root["properties"] | {name: {} for name in getattr(request, "inert", ())}
    return {
        name: [
            each.within(name, partial(_put, example | beside(route.path, name), name))
            for each in schema.dimensions(part, name)
        ]
        for name, part in fields.items()
        if name != "model"
    }


def of_table(task, row):
    """By param and column, the dimensions of a body for `/invocations`."""

    def body(rows=None, **params):
        one = row | {"cell": row[task.columns.required[-1]]} if "template" in params else row
        more = beside(task.name, next(iter(params), None))
        return {"inputs": rows or [one], "params": {**task.Params.needed, **more, **params}}

    def column(name, value):
        masked = f"[MASK] {value}" if task.name == "fill-mask" else value
        return body([row | {name: masked}])

    schema = Schema(task.Params)
    found = {
        name: [
            each.within(f"params.{name}", lambda value, name=name: body(**{name: value}))
            for each in schema.dimensions(part, name)
        ]
        for name, part in schema.root["properties"].items()
    }
    for name in (name for name in task.columns.names if name not in task.columns.media):
        part = schema.root["properties"].get(name, {"type": "string"})
        found[f"column {name}"] = [
            each.within(f"column {name}", partial(column, name))
            for each in (*schema.dimensions(part, name), *[_CJK] * (TEXTS.get(name) is _PROSE))
        ]
    return found | {"rows": [Dimension("rows", lambda size: body([row] * size), 10)]}


def table_tasks():
    """One that only adds images to another's columns has that one's params."""
    tasks = [task for task in all_tasks() if task.tabular]
    return [task for task in tasks if not (task.columns.media and task.__base__ in tasks)]


def distinct_routes():
    """Of two whose requests have the same fields, the first."""
    found = {}
    for route in ROUTES:
        found.setdefault(frozenset(route.request.model_fields), route)
    return list(found.values())
