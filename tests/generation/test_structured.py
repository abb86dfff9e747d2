"""Schemas and tools, with outputs that the tests dictate or that are wholly random."""

import json

import jsonschema
import pytest

import mlflow_stoker as stoker
from mlflow_stoker.engine.batch import Token
from mlflow_stoker.engine.events import Delta, Finished
from tests.support.engine import running
from tests.support.tiny import TEMPLATE, byte_tokenizer

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "tags": {"type": "array", "items": {"enum": ["a", "猫"]}, "maxItems": 3},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": SCHEMA, "strict": True}}]
CALL = '{"name": "add", "arguments": {"name": "Al", "age": 3}}'
REQUEST = {"messages": [{"role": "user", "content": "Hi"}], "tools": TOOLS}


def test_200_sampled_rows_all_fit_their_schema(saved, tiny):
    with stoker.load_model(saved(tiny())) as model:
        rows = [{"prompt": "Go", "seed": seed} for seed in range(200)]
        result = model.predict(rows, {"json_schema": SCHEMA, "temperature": 2.0})
    assert (result.finish_reason == "stop").all()
    assert result.text.nunique() > 190
    for text in result.text:
        jsonschema.validate(json.loads(text), SCHEMA)


@pytest.fixture(scope="module")
def chat(tiny):
    with running(tiny(max_position_embeddings=2048), "llm/v1/chat") as scorer:
        yield scorer


def respond(chat, text):
    """The whole choice, and the streamed deltas, had the model written `text`."""
    processor = chat.task.begin(REQUEST, chat.defaults, stream=True)
    tokens = byte_tokenizer().encode(text, add_special_tokens=False)
    events = [Delta(0, letter, Token(token)) for letter, token in zip(text, tokens, strict=True)]
    chunks = [c for event in [*events, Finished(0, text, 1)] for c in processor.feed(0, event)]
    return processor.result()["choices"][0], [chunk["choices"][0]["delta"] for chunk in chunks]


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        (f"Sure. <tool_call>\n{CALL}\n</tool_call><tool_call>{CALL}</tool_call>", "Sure. ", 2),
        (CALL.replace("arguments", "parameters"), None, 1),
        (f"[{CALL}]", None, 1),
        ("1 < 2, and {that} is [all].", "1 < 2, and {that} is [all].", 0),
        (CALL.replace("add", "other"), CALL.replace("add", "other"), 0),
    ],
)
def test_calls_that_the_model_chooses_to_make(chat, text, content, calls):
    choice, deltas = respond(chat, text)
    assert (choice["message"]["content"], len(choice["message"].get("tool_calls", []))) == (
        content,
        calls,
    )
    assert choice["finish_reason"] == ("tool_calls" if calls else "stop")
    assert "".join(delta.get("content", "") for delta in deltas) == (content or "")
    assert sum("id" in call for delta in deltas for call in delta.get("tool_calls", [])) == calls


def test_a_strict_tool_never_gets_arguments_that_do_not_fit(chat):
    with pytest.raises(stoker.EngineError, match="strict tool add"):
        respond(chat, CALL.replace("3", "-3"))


def test_a_tokenizers_own_parser_is_used(chat, monkeypatch):
    template = {
        "defaults": {"role": "assistant"},
        "start_anchor": "[assistant]",
        "fields": {
            "tool_calls": {"open": "CALL ", "close": ";", "content": "json", "repeats": True},
            "content": {"content": "text"},
        },
    }
    monkeypatch.setattr(
        chat.task.services.generator.renderer.tokenizer,
        "response_template",
        template,
        raising=False,
    )
    choice, _ = respond(chat, f"CALL {CALL};")
    assert json.loads(choice["message"]["tool_calls"][0]["function"]["arguments"])["age"] == 3


@pytest.mark.parametrize(
    ("template", "shown"),
    [
        (TEMPLATE, '<tools>[{"type": "function"'),
        ("{{ tools[0].function.name }}!" + TEMPLATE, "add!"),
    ],
)
def test_tools_reach_the_prompt_whether_or_not_the_template_knows_them(
    chat, monkeypatch, template, shown
):
    monkeypatch.setattr(chat.task.services.generator.renderer.tokenizer, "chat_template", template)
    (job,) = chat.task.begin(REQUEST, chat.defaults).jobs
    assert shown in byte_tokenizer().decode(job.request.tokens)
