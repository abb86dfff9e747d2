"""Forced and strict calls are held to their schemas, in the form that each family writes."""

import json
import random
import re

import jsonschema
import numpy as np
import pytest

import mlflow_stoker as stoker
from tests.support.replies import (
    ASKED,
    dictated,
    each_family,
    said,
    tools,
)
from tests.support.reply_formats import FAMILIES, Family, each_argument

BOUNDED = {
    "type": "object",
    "properties": {
        "day": {"type": "string", "format": "date"},
        "kind": {"enum": ["7", "猫", 8, None]},
        "code": {"type": "string", "pattern": "^[a-c]{2}$"},
        "word": {"type": ["string", "null"], "minLength": 1, "maxLength": 3},
        "sizes": {
            "type": "array",
            "items": {"type": "integer", "minimum": 0, "maximum": 9},
            "minItems": 1,
            "maxItems": 2,
        },
        "one": {"type": "array", "items": {"type": "null"}, "maxItems": 1},
        "inner": {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]},
    },
    "required": ["kind", "sizes", "inner"],
}


def constraint_of(scorer, **fields):
    processor = scorer.task.begin({"messages": ASKED, **fields}, scorer.defaults)
    return processor, processor.jobs[0].request.sampling.constraint


def bits(mask):
    return np.unpackbits(mask, bitorder="little")


def allows(scorer, tokenizer, text, **fields):
    tokens = [*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id]
    _, constraint = constraint_of(scorer, **fields)
    return all(bits(constraint(tokens[:at]))[token] for at, token in enumerate(tokens))


@each_family
@pytest.mark.parametrize("choice", ["required", "auto"])
def test_a_forced_or_strict_call_is_held_in_the_models_own_form(scorer, tokenizer, family, choice):
    def allowed(**arguments):
        calls = [("book", {"code": "é<", "note": "a\nb", "paid": True, **arguments})]
        calls *= 2 if choice == "auto" else 1
        message = said(family, "Hm." * bool(family.reasoning), "", calls)
        text = family.written(tokenizer, message).lstrip("\n")
        text = re.sub(r"\n{3,}", "\n\n", text)  # here each line break is a token
        return allows(scorer, tokenizer, text, tools=tools(strict=True), tool_choice=choice)

    assert allowed(seats=21)
    assert allowed(seats=None)
    assert not allowed()
    assert not allowed(seats=0)
    assert not allowed(seats="many")
    assert not allowed(code="12345", seats=1)
    assert not allowed(seats=1, zeal=1)
    answer = family.written(tokenizer, said(family, "Hm." * family.opens, "book: no."))
    fields = {"tools": tools(strict=True), "tool_choice": choice}
    assert allows(scorer, tokenizer, answer, **fields) == (choice == "auto")


@each_family
def test_whatever_a_forced_call_may_write_fits_its_schema(scorer, tokenizer, family):
    for seed in range(6):
        fields = {"tools": tools({"f": BOUNDED}), "tool_choice": "required"}
        processor, constraint = constraint_of(scorer, reasoning_effort="none", **fields)
        choose, tokens, detokenizer = random.Random(seed), [], processor.jobs[0].detokenizer
        while (token := choose.choice(bits(constraint(tokens)).nonzero()[0])) not in (0, 2):
            tokens.append(int(token))
        (choice,) = dictated(processor, [*map(detokenizer.push, tokens), detokenizer.flush()])[1][
            "choices"
        ]
        (call,) = choice["message"]["tool_calls"]
        checker = jsonschema.FormatChecker()
        jsonschema.validate(
            json.loads(call["function"]["arguments"]), BOUNDED, format_checker=checker
        )


@pytest.mark.parametrize("family", [FAMILIES["gpt-oss"], FAMILIES["Command A"]])
@pytest.mark.parametrize("reasoning_text", ["", "Hm."])
def test_a_schema_binds_the_answer_within_its_markup(scorer, tokenizer, family, reasoning_text):
    shape = {"response_format": {"type": "json", "value": {"const": 7}}}
    for text in "78":
        written = family.written(tokenizer, said(family, reasoning_text, text))
        assert allows(scorer, tokenizer, written, **shape) == (text == "7")
        assert allows(scorer, tokenizer, written, tools=tools(), **shape) == (text == "7")


@pytest.mark.parametrize(
    "family", [Family("<run {{ name }}>" + each_argument("<{{ k }}>{{ v }}</{{ k }}>") + "</run>")]
)
def test_a_form_that_cannot_be_read_is_refused_or_held_to_json(scorer, tokenizer, family):
    with pytest.raises(stoker.InputError, match=r"`tools`.*<run f><city>Oslo</city>"):
        constraint_of(scorer, tools=tools())
    call = '{"name": "book.all", "arguments": {}}'
    assert allows(scorer, tokenizer, call, tools=tools(), tool_choice="required")
