"""Reasoning and calls are read the same however the text arrives, and tools' schemas are closed."""

from itertools import groupby

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlflow_stoker.generation.tool_parsers.format_probe import detect_format
from mlflow_stoker.generation.tool_parsers.parser import FormatParser
from mlflow_stoker.generation.tool_parsers.reply_format import ReplyFormat, Thinking
from mlflow_stoker.generation.tool_parsers.schemas import close_schema, parameter_types
from tests.support.reply_formats import FAMILIES

CALL = '{"name": "f", "arguments": {"a": ["}\\"\\\\"]}}'
BITS = [CALL, CALL[:30], '{"arguments": {}, "name": "f"}', '{"name": "g"}', *"[],\n a{<"]
BITS += ["<tool_call>", "</tool_call>", "[TOOL_CALLS]", "<think>", "</think>"]
BITS += ["<tool_call>\n<function=f>", "<parameter=a>", "</parameter>", "</function>", "f", "'\\x"]
BITS += ["<|tool_call_start|>[f(", "a=", ")", "<|tool_call>call:f{a:", '<|"|>', "}"]
TEXTS = st.lists(st.sampled_from(BITS), max_size=9).map("".join)
FORMATS = [detect_format(FAMILIES[name].tokenizer()) for name in ("Qwen3.5", "LFM2.5", "Gemma 4")]
FORMATS += [ReplyFormat(("<think>", "</think>"))]


def read(pieces, format, opened):
    parser = FormatParser(Thinking(format, format.reasoning, opened), {"f": {}})
    found = [each for piece in pieces for each in parser.push(piece)]
    found = [each for each in [*found, *parser.push("", last=True)] if each.text]
    return [(k, "".join(f.text for f in run)) for k, run in groupby(found, lambda f: f.kind)]


@settings(max_examples=500, deadline=None)
@given(TEXTS, st.sampled_from(FORMATS), st.booleans())
def test_what_is_read_does_not_depend_on_the_pieces(text, format, opened):
    assert read(list(text), format, opened) == read([text], format, opened)


def having(*names, **more):
    return {"type": "object", "properties": {name: {} for name in names}, **more}


@pytest.mark.parametrize(
    ("schema", "fits", "invented"),
    [
        (having(), {}, {"x": 1}),
        (having("a", required=["b"]), {"b": 1}, {"b": 1, "x": 1}),
        (having("a", additionalProperties=True), {"x": 1}, None),
        ({"properties": {"properties": having()}}, {"properties": {"x": 1}}, {"x": 1}),
        (
            {"$defs": {"A": having("a")}, "properties": {"p": {"items": {"$ref": "#/$defs/A"}}}},
            {"p": [{"a": 1}]},
            {"p": [{"x": 1}]},
        ),
        ({"anyOf": [having("a"), having("b")]}, {"b": 1}, {"x": 1}),
        (
            {"$defs": {"A": having("a")}, "allOf": [{"$ref": "#/$defs/A"}, having("b")]},
            {"a": 1, "b": 1},
            None,
        ),
        ({"properties": {"p": {"const": having("a")}}}, {"p": having("a")}, {"x": 1}),
    ],
)
def test_a_tools_objects_are_closed_unless_they_say_otherwise(schema, fits, invented):
    validator = jsonschema.Draft202012Validator(close_schema(schema))
    assert validator.is_valid(fits)
    assert invented is None or not validator.is_valid(invented)


def test_a_reference_to_an_anchor_is_not_taken_for_the_whole_schema():
    schema = {"type": "object", "properties": {"a": {"$ref": "#name"}, "b": {"$ref": "#"}}}
    assert [parameter_types(schema, key) for key in "ab"] == [set(), {"object"}]
