"""Each family's reasoning and calls, through each protocol. The tests dictate what is written."""

import json
import random
import re
from functools import cache

import jsonschema
import numpy as np
import pytest

import mlflow_stoker as stoker
from mlflow_stoker.engine.batch import Token
from mlflow_stoker.engine.events import Delta, Finished
from mlflow_stoker.generation.tool_parsers.format_probe import detect_format, end_tokens
from mlflow_stoker.generation.tool_parsers.parser import FormatParser
from mlflow_stoker.generation.tool_parsers.reply_format import Thinking
from mlflow_stoker.generation.tool_parsers.scanner import parse_json
from mlflow_stoker.protocols.anthropic.messages import Messages
from mlflow_stoker.protocols.openai.responses import Responses
from tests.support.engine import running
from tests.support.reply_formats import FAMILIES, Family, each_argument
from tests.support.tiny import byte_tokenizer, write_reciting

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


def read(family, pieces, tokenizer=None, **ending):
    tokenizer = tokenizer or tokenizer_of(family)
    opening = (family.reasoning or ("",))[0] * family.opens
    parser = FormatParser(Thinking.after(opening, detect_format(tokenizer)), SCHEMAS)
    found = [each for piece in pieces for each in parser.push(piece)]
    return joined((each.kind, each.text) for each in found + parser.push("", last=True, **ending))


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


@pytest.fixture(scope="module")
def scorer(tmp_path_factory):
    tokenizer = byte_tokenizer()
    for family in FAMILIES.values():
        family.add_tokens(tokenizer)
    folder = write_reciting(tmp_path_factory.mktemp("formats"), tokenizer, ["a"])
    with running(folder, "llm/v1/chat") as scorer:
        yield scorer


@pytest.fixture
def tokenizer(scorer, family, monkeypatch):
    tokenizer = scorer.task.generator.renderer.tokenizer
    monkeypatch.setattr(tokenizer, "chat_template", family.template)
    return tokenizer


def dictated(processor, pieces):
    events = [*(Delta(0, piece, Token(3)) for piece in pieces), Finished(0, "".join(pieces), 1)]
    return [chunk for event in events for chunk in processor.feed(0, event)], processor.result()


def tools(schemas=SCHEMAS, **more):
    return [
        {"type": "function", "function": {"name": name, "parameters": schema, **more}}
        for name, schema in schemas.items()
    ]


def through_chat(scorer, pieces):
    def found(message):
        yield from ((kind, message.get(kind) or "") for kind in ("reasoning", "content"))
        for call in message.get("tool_calls", []):
            yield from call["function"].items()

    body = {"messages": ASKED, "tools": tools()}
    chunks, whole = dictated(scorer.task.begin(body, scorer.defaults, stream=True), pieces)
    (choice,) = whole["choices"]
    assert choice["finish_reason"] == (
        "tool_calls" if "tool_calls" in choice["message"] else "stop"
    )
    streamed = (each for chunk in chunks for each in found(chunk["choices"][0]["delta"]))
    return joined(found(choice["message"])), joined(streamed)


def through_responses(scorer, pieces):
    kinds = {"reasoning_text": "reasoning", "output_text": "content"}

    def found(item):
        yield from ((kinds[part["type"]], part["text"]) for part in item.get("content", []))
        yield from ((kind, item[kind]) for kind in ("name", "arguments") if kind in item)

    def streamed(event):
        if event["type"] == "response.output_item.added":
            yield from found(event["item"])
        elif "delta" in event:
            yield kinds.get(event["type"].split(".")[1], "arguments"), event["delta"]

    body = {"input": ASKED, "tools": [{"type": "function", **t["function"]} for t in tools()]}
    task = Responses(scorer.engine_config, "m", scorer.task)
    events, whole = dictated(task.begin(body, scorer.defaults, stream=True), pieces)
    return (
        joined(each for item in whole["output"] for each in found(item)),
        joined(each for event in events for each in streamed(event)),
    )


def through_messages(scorer, pieces):
    kinds = {
        "thinking": "reasoning",
        "text": "content",
        "name": "name",
        "partial_json": "arguments",
    }

    def found(blocks, inputs):
        for block in blocks:
            yield from ((kinds[key], text) for key, text in block.items() if key in kinds)
            if inputs and "input" in block:
                yield "arguments", json.dumps(block["input"])

    offered = [{"name": name, "input_schema": schema} for name, schema in SCHEMAS.items()]
    body = {"messages": ASKED, "tools": offered, "max_tokens": 9}
    task = Messages(scorer.engine_config, "m", scorer.task)
    events, whole = dictated(task.begin(body, scorer.defaults, stream=True), pieces)
    blocks = (event.get("content_block") or event.get("delta") or {} for event in events)
    return joined(found(whole["content"], True)), joined(found(blocks, False))


@each_family
@pytest.mark.parametrize("through", [through_chat, through_responses, through_messages])
def test_a_reply_is_read_back_through_each_protocol(scorer, tokenizer, family, through):
    reasoning_text, *_ = calling = seeded(family, 9)
    for expected in (calling, (reasoning_text, "Four, {or} <so>.\n", [])):
        text = family.written(tokenizer, said(family, *expected))
        for pieces in ([text], characters(tokenizer, text)):
            same(through(scorer, pieces), [expected, expected])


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


ALL = [("book.all", {})]
SEATS = [("book", {"code": "12", "seats": 2})]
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


def calling(family, *calls):
    return family.written(tokenizer_of(family), said(family, "Hm." * family.opens, "", calls))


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


@pytest.mark.parametrize("family", [FAMILIES["Qwen3"]])
def test_a_response_template_of_the_same_form_loses_no_call(scorer, tokenizer, monkeypatch, family):
    calls = {"open": "<tool_call>", "close": "</tool_call>", "content": "json", "repeats": True}
    thinking = {"open": "<think>", "close": "</think>"}
    fields = {"thinking": thinking, "tool_calls": calls, "content": {}}
    declared = {"start_anchor": "assistant\n", "fields": fields}
    monkeypatch.setattr(tokenizer, "response_template", declared, raising=False)
    made = [("book", {"note": "</tool_call>"})]
    same(through_chat(scorer, ["<think>Hm.", calling(family, *made)]), [("Hm.", "", made)] * 2)


@pytest.mark.parametrize(
    "family", [Family("<run {{ name }}>" + each_argument("<{{ k }}>{{ v }}</{{ k }}>") + "</run>")]
)
def test_a_form_that_cannot_be_read_is_refused_or_held_to_json(scorer, tokenizer, family):
    with pytest.raises(stoker.InputError, match=r"`tools`.*<run f><city>Oslo</city>"):
        constraint_of(scorer, tools=tools())
    call = '{"name": "book.all", "arguments": {}}'
    assert allows(scorer, tokenizer, call, tools=tools(), tool_choice="required")


@pytest.mark.parametrize("family", [FAMILIES["Command A"]])
def test_a_response_template_is_followed_as_the_reply_streams(
    scorer, tokenizer, monkeypatch, family
):
    call = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    fields = {
        "thinking": {"open": "<|inner_prefix|>", "close": "<|inner_suffix|>"},
        "content": {"open": "<|START_RESPONSE|>", "close": "<|END_RESPONSE|>"},
        "tool_calls": {
            "open_pattern": r"<\|tool_call>(?P<name>[\w.]+)\n",
            "close": "<tool_call|>",
            "content": "kv-lines",
            "repeats": True,
            "transform": call,
        },
    }
    declared = {"start_anchor": "assistant\n", "fields": fields}
    monkeypatch.setattr(tokenizer, "response_template", declared, raising=False)
    text = "<|inner_prefix|>Hm.<|inner_suffix|><|START_RESPONSE|>So.<|END_RESPONSE|>"
    pieces = characters(tokenizer, f"{text}<|tool_call>book\ncode: 12\nseats: 2<tool_call|>")
    for through in (through_chat, through_responses, through_messages):
        same(through(scorer, pieces), [("Hm.", "So.", SEATS)] * 2)
        same(through(scorer, list("No tags.")), [("", "No tags.", [])] * 2)
    processor = scorer.task.begin(
        {"messages": ASKED, "tools": tools()}, scorer.defaults, stream=True
    )
    chunks = processor.feed(0, Delta(0, text, Token(3)))
    assert chunks[-1]["choices"][0]["delta"] == {"content": "So."}
    assert processor.jobs[0].detokenizer.push(tokenizer.convert_tokens_to_ids("<|tool_call>"))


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
