"""Seeded schemas, regexes and templates, well formed or nearly so. Only our own errors may come."""

import json
import random
from collections import Counter

import mlflow_stoker as stoker
from tests.support.engine import running
from tests.support.tiny import write_tiny
from tests.support.words import write_encoder

_NUMBERS = [0, 1, 2, 3, -1, 7, 255, 999, 10**5, 2**31, 2**63, 10**30, 0.5, 1e-9, 1e308]
_TYPES = ["object", "array", "string", "integer", "number", "boolean", "null", "thing"]
_NAMES = ["a", "b", "", "$ref", "type", "properties", "é", "a/b", "~0", "\n", "text", "\ud800"]
_REFERENCES = ["#", "#/$defs/a", "#/$defs/b", "#/properties/a", "#/$defs/none", "a", "#/", "#a"]
_FORMATS = ["date", "date-time", "email", "uuid", "ipv6", "uri", "hostname", "other"]
_ATOMS = [
    *"ab.^$é🦊 /\\\0\n",
    r"\d",
    r"\w",
    r"\b",
    r"\1",
    r"\p{L}",
    r"\x",
    "[a-z]",
    "[^a]",
    "[",
    "]",
]
_GROUPS = ["(%s)", "(?:%s)", "(?i)%s", "(?=%s)", "(?P<n>%s)", "(%s", "(?s:%s)", "(?x)%s"]
_FIELDS = ["{a}", "{b}", "{}", "{0}", "{", "}", "{{", "}}", "{a!r}", "{a:>99999999}", "{a.b}"]
_FIELDS += ["{a[0]}", "{a:{b}}", "{ a }", "{prompt}", "{max_tokens}", "x", " ", "</s>", "\ud800"]


def regex(choose, depth=3):
    if not depth or choose.random() < 0.2:
        return choose.choice(_ATOMS)
    inner = regex(choose, depth - 1)
    match choose.randrange(6):
        case 0:
            return inner + regex(choose, depth - 1)
        case 1:
            return f"{inner}|{regex(choose, depth - 1)}"
        case 2:
            return choose.choice(_GROUPS) % inner
        case 3:
            return f"({inner}){choose.choice(['*', '+', '?', '*?', '**'])}"
        case 4:
            return inner * choose.choice([2, 30, 300])
    return f"({inner}){{{choose.choice(_NUMBERS)}{choose.choice(['', ',', ',9', ',9999'])}}}"


def value(choose):
    return choose.choice([*_NUMBERS, *_NAMES, None, True, [], {}, [[]], [1, "a"], {"a": None}])


def schema(choose, depth=4):
    if not depth or choose.random() < 0.1:
        return choose.choice([{}, True, {"type": "string"}, {"$ref": choose.choice(_REFERENCES)}])

    def inner():
        return schema(choose, depth - 1)

    def several(make):
        return lambda: [make() for _ in range(choose.randrange(4))]

    def named():
        return {choose.choice(_NAMES[: choose.choice([2, 99])]): inner() for _ in range(2)}

    def one_of(options):
        return lambda: choose.choice(options)

    bounds = [f"{end}{what}" for end in ("min", "max") for what in ("Length", "Items", "imum")]
    keywords = {
        **dict.fromkeys(["properties", "$defs", "patternProperties"], named),
        **dict.fromkeys(["items", "additionalProperties", "not", "if"], inner),
        **dict.fromkeys(["anyOf", "allOf", "oneOf", "prefixItems"], several(inner)),
        **dict.fromkeys([*bounds, "multipleOf", "minProperties"], one_of(_NUMBERS)),
        **dict.fromkeys(["const", "default", "x-guidance"], lambda: value(choose)),
        "enum": several(lambda: value(choose)),
        "required": several(one_of(_NAMES)),
        "$ref": one_of(_REFERENCES),
        "format": one_of(_FORMATS),
        "pattern": lambda: regex(choose),
    }
    found = {"type": choose.choice(_TYPES)}
    if choose.random() < 0.5:
        found = {"type": "object", "properties": named(), "$defs": {"a": inner(), "b": inner()}}
    for key in choose.sample(sorted(keywords), choose.randrange(3)):
        found[key] = value(choose) if choose.random() < 0.1 else keywords[key]()
    return found


def schema_text(choose):
    text, times = json.dumps(schema(choose)), choose.choice([0] * 12 + [40, 400, 1500])
    opening, closing = choose.choice(
        [('{"properties": {"a": ', "}}"), ('{"items": ', "}"), ('{"allOf": [', "]}")]
    )
    return opening * times + text + closing * times


def template(choose):
    return "".join(choose.choices(_FIELDS, k=choose.randrange(5))) * choose.choice([1, 1, 20])


def _tools(choose):
    parameters = schema(choose)
    tool = {"type": "function", "function": {"name": "f", "parameters": parameters}}
    return {"tools": [tool], "tool_choice": choose.choice(["required", "auto"])}


def run(seed, cases, generator, chat, labeller):
    """The models' tasks are text-generation, llm/v1/chat and zero-shot-classification."""
    choose, outcomes = random.Random(seed), Counter()
    row, asked = {"prompt": "Hi", "a": "x", "b": 1}, [{"role": "user", "content": "Hi"}]
    short = {"max_tokens": 24, "temperature": 1, "seed": 1}
    makers = {
        "json_schema": lambda: (generator, [row], short | {"json_schema": schema_text(choose)}),
        "schema": lambda: (generator, [row], short | {"schema": schema_text(choose)}),
        "regex": lambda: (generator, [row], short | {"regex": regex(choose)}),
        "template": lambda: (generator, [row], short | {"template": template(choose)}),
        "tools": lambda: (chat, {"messages": asked, **short, **_tools(choose)}, None),
        "hypothesis_template": lambda: (
            labeller,
            "Hi",
            {"choices": ["a", "b"], "hypothesis_template": template(choose)},
        ),
    }
    for _ in range(cases):
        model, data, params = makers[choose.choice(sorted(makers))]()
        try:
            model.predict(data, params)
            outcomes["answered"] += 1
        except stoker.InputError:
            outcomes["refused"] += 1
        except BaseException as error:
            error.add_note(f"With the seed {seed}: {data!r:.2000} {params!r:.2000}")
            raise
    return outcomes


def run_on_tiny_models(seed, cases, folder):
    decoder = write_tiny(folder / "decoder")
    labeller = write_encoder(folder / "labeller", "zero-shot-classification")
    with (
        running(decoder, on_error="raise") as generator,
        running(decoder, "llm/v1/chat") as chat,
        running(labeller, "zero-shot-classification", on_error="raise") as zero_shot,
    ):
        return run(seed, cases, *map(stoker.Model, (generator, chat, zero_shot)))
