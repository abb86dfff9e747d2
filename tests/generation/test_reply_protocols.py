"""Each family's reasoning and calls, through each protocol. The tests dictate what is written."""

import json

import pytest

from mlflow_stoker.engine.batch import Token
from mlflow_stoker.engine.events import Delta
from tests.support.internals import begin_request
from tests.support.replies import (
    ASKED,
    SCHEMAS,
    SEATS,
    calling,
    characters,
    dictated,
    each_family,
    joined,
    said,
    same,
    seeded,
    tools,
)
from tests.support.reply_formats import FAMILIES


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
    events, whole = dictated(begin_request(scorer, "/v1/responses", body, stream=True), pieces)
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
    events, whole = dictated(begin_request(scorer, "/v1/messages", body, stream=True), pieces)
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


@pytest.mark.parametrize("family", [FAMILIES["Qwen3"]])
def test_a_response_template_of_the_same_form_loses_no_call(scorer, tokenizer, monkeypatch, family):
    calls = {"open": "<tool_call>", "close": "</tool_call>", "content": "json", "repeats": True}
    thinking = {"open": "<think>", "close": "</think>"}
    fields = {"thinking": thinking, "tool_calls": calls, "content": {}}
    declared = {"start_anchor": "assistant\n", "fields": fields}
    monkeypatch.setattr(tokenizer, "response_template", declared, raising=False)
    made = [("book", {"note": "</tool_call>"})]
    same(through_chat(scorer, ["<think>Hm.", calling(family, *made)]), [("Hm.", "", made)] * 2)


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
