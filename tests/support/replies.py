"""Replies with reasoning and calls, as each family writes them, and the tools that they call."""

import json
import random
import re
from functools import cache

import pytest

from mlflow_stoker.engine.batch import Token
from mlflow_stoker.engine.events import Delta, Finished
from tests.support.reply_formats import FAMILIES

PLACE = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "stops": {"type": "array", "items": {}}},
}
SCHEMAS = {
    "book": {
        "type": "object",
        "properties": {
            "code": {"type": "string", "maxLength": 4},
            "note": {"type": "string"},
            "paid": {"type": "boolean"},
            "place": {"$ref": "#/$defs/Place"},
            "seats": {"anyOf": [{"type": "integer", "minimum": 1}, {"type": "null"}]},
        },
        "required": ["code", "seats"],
        "$defs": {"Place": PLACE},
    },
    "book.all": {"type": "object", "properties": {}},
}
NOTES = ['a "b" \\ c\'s', "  two\nlines\n", "Zürich, 東京 🦊", '{"x": [1]} <b>', ""]
ASKED = [{"role": "user", "content": "Go."}]
each_family = pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)


def said(family, reasoning_text="", text="", calls=()):
    """As the template takes it. Kimi's ids name their functions."""
    named = "c.id }}<|tool_call_argument" in family.call
    listed = [
        {
            "id": f"functions.{name}:{at}" if named else f"abcdefgh{at}",
            "function": {"name": name, "arguments": arguments},
        }
        for at, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", family.key: reasoning_text, "content": text, "tool_calls": listed}


def seeded(family, seed):
    choose = random.Random(seed)
    arguments = {
        "code": choose.choice(["007", "12", "true", "null"]),
        "note": choose.choice(NOTES),
        "paid": choose.random() < 0.5,
        "place": {"city": choose.choice(NOTES), "stops": [1.5, {"é": None}, [False]]},
        "seats": choose.choice([None, 21]),
    }
    calls = [("book", arguments), ("book.all", {}), ("book", {"code": "", "seats": 2})]
    choose.shuffle(calls)
    text = "One <moment>, [s'il] vous plaît." * family.text_with_calls
    return "Hm, 2 < 3.\nSo…" * bool(family.reasoning), text, calls


def characters(tokenizer, text):
    """The smallest pieces that can arrive: a special token comes whole."""
    special = [t.content for t in tokenizer.added_tokens_decoder.values() if t.special]
    return re.findall("|".join([*map(re.escape, special), "."]), text, re.DOTALL)


@cache
def tokenizer_of(family):
    return family.tokenizer()


def joined(found):
    texts, calls = {"reasoning": "", "content": ""}, []
    for kind, text in found:
        if kind == "name":
            calls.append([text, ""])
        elif kind == "arguments":
            calls[-1][1] += text
        else:
            texts[kind] += text
    return *texts.values(), [(name, json.loads(arguments)) for name, arguments in calls]


def same(got, expected):
    """As JSON, in which true is not 1."""
    assert json.dumps(got, sort_keys=True) == json.dumps(expected, sort_keys=True)


def dictated(processor, pieces):
    events = [*(Delta(0, piece, Token(3)) for piece in pieces), Finished(0, "".join(pieces), 1)]
    return [chunk for event in events for chunk in processor.feed(0, event)], processor.result()


def tools(schemas=SCHEMAS, **more):
    return [
        {"type": "function", "function": {"name": name, "parameters": schema, **more}}
        for name, schema in schemas.items()
    ]


SEATS = [("book", {"code": "12", "seats": 2})]


def calling(family, *calls):
    return family.written(tokenizer_of(family), said(family, "Hm." * family.opens, "", calls))
