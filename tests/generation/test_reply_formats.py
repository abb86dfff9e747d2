"""Each family's format is found from its chat template, and its replies are read back."""

import pytest

from mlflow_stoker.generation.tool_parsers.format_probe import detect_format, end_tokens
from mlflow_stoker.generation.tool_parsers.parser import FormatParser
from mlflow_stoker.generation.tool_parsers.reply_format import Thinking
from mlflow_stoker.generation.tool_parsers.scanner import parse_json
from tests.support.replies import (
    SCHEMAS,
    SEATS,
    calling,
    characters,
    each_family,
    joined,
    said,
    same,
    seeded,
    tokenizer_of,
)
from tests.support.reply_formats import FAMILIES
from tests.support.tiny import byte_tokenizer


def read(family, pieces, tokenizer=None, **ending):
    tokenizer = tokenizer or tokenizer_of(family)
    opening = (family.reasoning or ("",))[0] * family.opens
    parser = FormatParser(Thinking.after(opening, detect_format(tokenizer)), SCHEMAS)
    found = [each for piece in pieces for each in parser.push(piece)]
    return joined((each.kind, each.text) for each in found + parser.push("", last=True, **ending))


@each_family
def test_a_reply_is_read_back_at_every_split(family):
    tokenizer = tokenizer_of(family)
    for seed in range(8):
        expected = seeded(family, seed)
        pieces = characters(tokenizer, family.written(tokenizer, said(family, *expected)))
        same(read(family, pieces), expected)
    for at in range(len(pieces)):
        same(read(family, ["".join(pieces[:at]), "".join(pieces[at:])]), expected)


@each_family
def test_a_turn_ends_with_its_own_tokens_and_no_others(family):
    assert {*end_tokens(tokenizer_of(family)).values()} == {"</s>", *family.ends}


ALL = [("book.all", {})]
ANALYSIS, NEXT = FAMILIES["gpt-oss"].reasoning


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("Granite 4", '<tool_call>{"name": "book.all"}</tool_call>', ("", "", ALL)),
        ("Granite 4", '<tool_call>{"name": "book.all", "arguments": null}', ("", "", ALL)),
        (
            "Granite 4",
            '<tool_call>{"name": "book", "arguments": "{\\"code\\": \\"12\\", \\"seats\\": 2}"}',
            ("", "", SEATS),
        ),
        ("Granite 4", '{"name":"book","arguments":{"code":12,"seats":"2",}}', ("", "", SEATS)),
        ("Llama 3.1", '<|python_tag|>{"type": "function", "name": "book.all"}', ("", "", ALL)),
        ("Llama 3.1", '{"name": "book", "age": 3}', ("", '{"name": "book", "age": 3}', [])),
        ("Ministral 3", "[TOOL_CALLS]book.all[TOOL_CALLS]book.all[ARGS]", ("", "", ALL * 2)),
        (
            "Mistral Nemo",
            '[TOOL_CALLS][{"name": "book.all", "arguments": {}}, {"name": "book.all"}]',
            ("", "", ALL * 2),
        ),
        ("LFM2.5", "<|tool_call_start|>[book(code='\\x312', seats=2,)]", ("", "", SEATS)),
        (
            "Qwen3.5",
            "</think><tool_call><function=book><parameter=code>12</parameter>\n"
            "<parameter=seats>\n2.0\n</parameter></function>",
            ("", "", SEATS),
        ),
        (
            "Qwen3.5",
            "</think>So.\n<function=book.all>\n</function>\n</tool_call>",
            ("", "So.", ALL),
        ),
        (
            "gpt-oss",
            f"{ANALYSIS}A{NEXT}<|channel|>commentary<|message|>Wait.{NEXT}{ANALYSIS}B{NEXT}"
            "<|channel|>commentary to=functions.book.all <|constrain|>json<|message|>{}",
            ("AB", "Wait.", ALL),
        ),
        (
            "gpt-oss",
            "<|channel|>commentary to=functions.book.all<|channel|>commentary code<|message|>{}",
            ("", "", ALL),
        ),
        ("GLM-4.7", "Hm.<tool_call>book.all</tool_call>", ("Hm.", "", ALL)),
        ("GLM-4.7", "<tool_call>book.all?</think>No.", ("<tool_call>book.all?", "No.", [])),
    ],
)
def test_what_models_write_beside_their_templates_form(name, text, expected):
    family = FAMILIES[name]
    for pieces in ([text], characters(tokenizer_of(family), text)):
        same(read(family, pieces), expected)


@each_family
def test_a_call_of_another_tool_is_content_with_its_tags(family):
    text = calling(family, ("other", {"code": "12"}))
    _, content, calls = read(family, characters(tokenizer_of(family), text))
    assert (content.strip(), calls) == (text.rpartition("</think>")[2].strip(), [])


@each_family
def test_a_value_may_hold_the_tags_that_close_it(family):
    note = 'print("</parameter>", "</param>", "</arg_value>", "</tool_call>", "</think>")'
    calls = [("book", {"note": note, "seats": 2})]
    text = calling(family, *calls)
    same(read(family, characters(tokenizer_of(family), text))[1:], ("", calls))


@each_family
def test_a_call_that_a_limit_cuts_never_has_whole_arguments_with_some_missing(family):
    tokenizer, opening = tokenizer_of(family), (family.reasoning or ("",))[0] * family.opens
    pieces = characters(tokenizer, calling(family, *SEATS))
    for at in range(len(pieces)):
        parser = FormatParser(Thinking.after(opening, detect_format(tokenizer)), SCHEMAS)
        found = parser.push("".join(pieces[:at]), last=True, cut="length")
        assert "broken" not in [each.kind for each in found]
        arguments = "".join(each.text for each in found if each.kind == "arguments")
        assert parse_json(arguments) in (None, SEATS[0][1])


def test_a_template_may_open_reasoning_that_it_never_closes():
    template = "{{ messages[0].content }}{{ '<think>' if add_generation_prompt }}"
    assert detect_format(byte_tokenizer(template)).reasoning == ("<think>", "</think>")


@pytest.mark.parametrize(
    ("name", "start", "repeated"),
    [
        ("Qwen3.5", "</think><tool_call>\n<function=book>\n<parameter=note>\n", "\n</param"),
        ("Qwen3.5", "", "\n"),
        ("Qwen3", "<tool_call>", " "),
        ("Qwen3", "", '[TOOL_CALLS]{"id": ['),
        ("Qwen3", '<tool_call>{"name": "book", "arguments": {"note": "', '\\"a'),
        ("LFM2.5", "<|tool_call_start|>[", "book.all(), "),
    ],
)
def test_the_work_is_linear_in_the_output(name, start, repeated):
    def characters_read(count):
        family, lengths = FAMILIES[name], []
        thinking = Thinking.after("<think>" * family.opens, detect_format(tokenizer_of(family)))
        parser = FormatParser(thinking, SCHEMAS)
        peek = parser.scanner.peek
        parser.scanner.peek = lambda *given: lengths.append(len(text := peek(*given))) or text
        for piece in (start, *[repeated] * count):
            parser.push(piece)
        parser.push("", last=True)
        return sum(lengths)

    assert characters_read(600) < 2.3 * characters_read(300)
