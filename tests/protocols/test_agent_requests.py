"""The fields of the official request types, and the conversations that coding agents send."""

import json
import typing
from collections import abc

import pytest
from anthropic.types import message_count_tokens_params, message_create_params
from anthropic.types.beta import message_create_params as beta_create_params
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses import response_create_params
from pydantic import BaseModel
from typing_extensions import get_type_hints, is_typeddict

from mlflow_stoker.errors import InputError
from mlflow_stoker.generation.tools import Function, Toolbox
from mlflow_stoker.protocols.anthropic import CountTokensRequest, MessagesRequest
from mlflow_stoker.protocols.openai.chat import ChatRequest
from mlflow_stoker.protocols.openai.completions import CompletionRequest
from mlflow_stoker.protocols.openai.responses import ResponsesRequest
from tests.support.engine import running
from tests.support.images import data_url, picture
from tests.support.protocols import ASKED, BODIES, SCRIPT, TEMPLATE, TOOLS, reciting
from tests.support.reply_formats import FAMILIES
from tests.support.tiny import TEMPLATE as PLAIN
from tests.support.vision_language import write_vision_language

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
# Keys that our types leave out. They label, cache or bill, or are about blocks that are refused.
INERT = {"cache_control", "prompt_cache_breakpoint", "id", "status", "signature", "phase"}
INERT |= {"annotations", "logprobs", "encrypted_content", "citations", "caller", "toolset_name"}
INERT |= {"async", "media_type", "data", "file_id", "name", "namespace", "refusal", "tool_call_id"}
INERT |= {"mode", "ttl", "comparison_response_id"}  # of OpenAI's cache
# These shape an edit of the context, which is refused once its trigger is reached.
INERT |= {"clear_at_least", "clear_tool_inputs", "exclude_tools", "instructions"}
INERT |= {"pause_after_compaction"}
# An unknown key is refused by its name. These would change the answer.
REFUSED = {"task_budget", "custom"}


def members(annotation):
    """The objects and literal values that a type is made of."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Annotated:
        arguments = arguments[:1]
    if origin is typing.Literal or not arguments:
        return list(arguments) or [annotation]
    return [] if origin in (dict, abc.Mapping) else [m for each in arguments for m in members(each)]


def fields_of(model):
    return {field.alias or name: field.annotation for name, field in model.model_fields.items()}


def unaccounted(theirs, ours, path):
    """The keys of an official object that we neither read nor know to be inert or refused."""
    own, known = fields_of(ours), {*getattr(ours, "inert", ()), *getattr(ours, "refused", ())}
    lenient = ours.model_config.get("extra") != "forbid"
    for key, annotation in get_type_hints(theirs).items():
        if key not in own:
            if key not in known | (INERT if lenient else REFUSED):
                yield f"{path}.{key}"
            continue
        models = [m for m in members(own[key]) if isinstance(m, type) and issubclass(m, BaseModel)]
        for inner in filter(is_typeddict, members(annotation)):
            kinds = {*members(get_type_hints(inner).get("type", None))}
            for model in models:  # an object of a type that we lack is refused by that type
                if {*members(fields_of(model).get("type"))} & {*kinds, str}:
                    yield from unaccounted(inner, model, f"{path}.{key}")


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (chat_create_params.CompletionCreateParamsStreaming, ChatRequest),
        (completion_create_params.CompletionCreateParamsStreaming, CompletionRequest),
        (response_create_params.ResponseCreateParamsStreaming, ResponsesRequest),
        (message_create_params.MessageCreateParamsStreaming, MessagesRequest),
        (beta_create_params.MessageCreateParamsStreaming, MessagesRequest),
        (message_count_tokens_params.MessageCountTokensParams, CountTokensRequest),
    ],
)
def test_each_official_field_is_read_inert_or_refused_by_name(theirs, ours):
    assert sorted({*unaccounted(theirs, ours, "")}) == []
    for name in ours.refused:
        with pytest.raises(InputError, match=f"`{name}` is not supported"):
            ours.parse({name: "anything"})


@pytest.fixture(scope="module")
def clients(tmp_path_factory):
    with reciting(tmp_path_factory.mktemp("agents"), SCRIPT) as clients:
        yield clients


@pytest.fixture
def use(clients, monkeypatch):
    """Gives the model another chat template."""
    tokenizer = clients.scorer.engine_config.checkpoint.tokenizer
    return lambda template: monkeypatch.setattr(tokenizer, "chat_template", template)


def answer(clients, path, **fields):
    response = clients.post(path, BODIES[path] | fields)
    assert response.status_code == 200, response.text
    return response.json()


TOOL = {"name": "add", "input_schema": {"type": "object"}}
FUNCTION = {"type": "function", "name": "add"}


def edits(kind, **more):
    return {"context_management": {"edits": [{"type": f"{kind}_20251015", **more}]}}


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"verbosity": "medium", "prediction": {"type": "content", "content": "a"}}),
        (CHAT, {"cache_salt": "a"}),
        (RESPONSES, {"reasoning": {"context": "auto", "mode": "standard"}, "cache_salt": "a"}),
        (RESPONSES, {"include": ["web_search_call.results"], "client_metadata": {"a": "b"}}),
        (RESPONSES, {"context_management": [{"type": "compaction", "compact_threshold": 9999}]}),
        (MESSAGES, edits("clear_thinking", keep="all") | {"cache_salt": "a"}),
        (MESSAGES, edits("clear_tool_uses") | {"output_config": {"effort": "high"}}),
    ],
)
def test_a_field_that_asks_for_nothing_changes_nothing(clients, path, fields):
    assert clients.prompt(path, BODIES[path] | fields) == clients.prompt(path, BODIES[path])
    answer(clients, path, **fields)


@pytest.mark.parametrize("path", [CHAT, "/v1/completions", RESPONSES, MESSAGES])
def test_each_route_takes_a_salt_for_the_cache(clients, path):
    body = BODIES.get(path, {"prompt": "a"})
    salts = [
        clients.begin(path, body | {"cache_salt": s}).jobs[0].request.cache_salt for s in "aab"
    ]
    assert salts[0] == salts[1] != salts[2]


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


def namespace(name, count):
    tools = [FUNCTION | {"name": f"add{n}"} for n in range(count)]
    return {"type": "namespace", "name": name, "tools": tools}


RESULT = {"type": "tool_result", "tool_use_id": "x"}
CALL = {"function": {"name": "add", "arguments": "{}"}}
LONG = {"parameters": {"description": "a" * 99_000}}


@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        (CHAT, {"verbosity": "low"}, "`verbosity`"),
        (CHAT, {"messages": [{"role": "assistant", "tool_calls": [CALL] * 4097}]}, "4,096"),
        (MESSAGES, {"messages": [{"role": "user", "content": [RESULT] * 4097}]}, "4,096"),
        (RESPONSES, {"tools": [namespace("a" * 125, 1)]}, "128 characters"),
        (RESPONSES, {"tools": [namespace("a", 128), FUNCTION]}, "128 functions"),
        (RESPONSES, {"reasoning": {"mode": "pro"}}, "reasoning.mode"),
        (RESPONSES, {"include": ["message.output_text.logprobs"]}, "include"),
        (
            RESPONSES,
            {"tools": [FUNCTION | {"allowed_callers": ["programmatic"]}]},
            "allowed_callers",
        ),
        (
            RESPONSES,
            {"context_management": [{"type": "compaction", "compact_threshold": 5}]},
            "than 5",
        ),
        (MESSAGES, edits("compact", trigger={"type": "input_tokens", "value": 5}), "context_manag"),
        (MESSAGES, {"output_config": {"task_budget": {"total": 5}}}, "task_budget"),
    ],
)
def test_a_field_that_would_change_the_answer_is_named(clients, path, fields, named):
    response = clients.post(path, BODIES[path] | fields)
    assert (response.status_code, named in response.json()["error"]["message"]) == (400, True)


def test_anthropics_tool_runner_goes_on_without_a_thread(clients):
    runner = clients.anthropic.beta.messages.tool_runner(**BODIES[MESSAGES], max_iterations=1)
    assert next(iter(runner)).stop_reason == "tool_use"


def test_the_schemas_of_tools_have_limits():
    def toolbox(*functions):
        tools = [{"type": "function", "function": function} for function in functions]
        return ChatRequest.parse({"messages": ASKED, "tools": tools}).to_conversation().toolbox

    assert toolbox({"name": "f", "parameters": nested(63)})
    with pytest.raises(InputError, match="64 levels"):
        toolbox({"name": "f", "parameters": nested(64)})
    with pytest.raises(InputError, match="1,000,000 characters"):
        toolbox(*(LONG | {"name": f"f{n}"} for n in range(11)))


def test_checking_a_strict_call_has_a_bounded_cost():
    def misfit(value, **definitions):
        schema = {"properties": {"a": {"$ref": "#/$defs/d0"}}, "$defs": definitions}
        function = Function(name="f", parameters=schema, strict=True)
        return str(
            Toolbox({"f": function}, forced=False, parallel=True).check_call("f", {"a": value})
        )

    assert "does not match" in misfit("a" * 99 + "!", d0={"pattern": "^(a+)+$"})
    chain = {f"d{n}": {"anyOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(40)}
    assert "20,000 steps" in misfit(1, **chain, d40={"type": "string"})


def blocks(clients, **fields):
    content = answer(clients, MESSAGES, **fields)["content"]
    return [(block["type"], block.get("thinking", block.get("text"))) for block in content]


def test_a_budget_ends_the_reasoning(clients):
    rest = [("text", "One moment."), ("tool_use", None)]
    for budget, reasoning_text in ((1, "Let me"), (9, "Let me see.")):
        thinking = {"type": "enabled", "budget_tokens": budget}
        assert blocks(clients, thinking=thinking) == [("thinking", reasoning_text), *rest]
    omitted = {"type": "adaptive", "display": "omitted"}
    assert blocks(clients, thinking=omitted) == [("thinking", ""), *rest]


@pytest.mark.parametrize("rule", ["", "{{ raise_exception('no') if reasoning_effort == 'none' }}"])
def test_a_model_with_no_switch_can_be_kept_from_reasoning(clients, use, rule):
    use(rule + PLAIN)
    assert [kind for kind, _ in blocks(clients, thinking={"type": "disabled"})] == [
        "text",
        "tool_use",
    ]


def test_no_tokens_only_fill_the_cache(clients):
    reply = answer(clients, MESSAGES, max_tokens=0)
    assert (reply["content"], reply["stop_reason"]) == ([], "max_tokens")
    assert reply["usage"]["output_tokens"] == 0


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def test_what_a_request_asks_to_show_or_hide(clients):
    def reasoning_text(text):
        return turn("assistant", [{"type": "thinking", "thinking": text, "signature": ""}])

    source = {"type": "text", "media_type": "text/plain", "data": "Ebb."}
    turns = [
        turn("user", [{"type": "document", "title": "Tides", "source": source}]),
        turn("system", "Gone.", clear_at="next_user_message"),
        *(reasoning_text("Old."), *ASKED, reasoning_text("New."), *ASKED),
    ]
    tools = [TOOL | {"input_examples": [{"a": 123}]}]
    body = {"messages": turns, "max_tokens": 1, "tools": tools} | edits("clear_thinking")
    prompt = clients.prompt(MESSAGES, body)
    shown = [text for text in ("Tides\n\nEbb.", "123", "Gone.", "Old.", "New.") if text in prompt]
    assert shown == ["Tides\n\nEbb.", "123", "New."]


@pytest.mark.parametrize(
    "rule", ["{{ raise_exception('first') if m.role == 'system' }}", "{% if m.role == 'system' %}"]
)
def test_system_turns_join_the_first_if_the_template_allows_one(clients, use, rule):
    turns = [turn("developer", "A"), turn("developer", "B"), *ASKED, turn("system", "C")]
    assert clients.prompt(RESPONSES, {"input": turns}).endswith("[system]C\n[assistant]")
    rule += "{% continue %}{% endif %}" * rule.startswith("{%")
    use(TEMPLATE.replace("[{{ m", "{% if not loop.first %}" + rule + "{% endif %}[{{ m"))
    messages = {"system": "A\n\nB", "messages": turns[2:], "max_tokens": 1}
    bodies = {CHAT: {"messages": turns}, RESPONSES: {"input": turns}, MESSAGES: messages}
    for path, body in bodies.items():
        assert clients.prompt(path, body) == "[system]A\n\nB\n\nC\n[user]Add.\n[assistant]"


def test_a_model_of_text_is_told_of_an_image_in_a_result(clients):
    image = {"type": "image", "source": {"type": "base64", "data": "AAAA"}}
    result = {"type": "tool_result", "tool_use_id": "x", "content": [image], "is_error": True}
    prompt = clients.prompt(MESSAGES, {"messages": [turn("user", [result])], "max_tokens": 1})
    assert "Error: \n[An image, which you cannot see.]" in prompt
    output = [{"type": "input_image", "image_url": "data:image/png;base64,AAAA"}]
    item = {"type": "function_call_output", "call_id": "x", "output": output}
    assert "cannot see" in clients.prompt(RESPONSES, {"input": [item]})


def test_a_function_in_a_namespace(clients):
    tools = [{"type": "namespace", "name": "sums", "description": "Sums.", "tools": [FUNCTION]}]
    fields = {"tools": tools, "tool_choice": "required", "reasoning": {"effort": "none"}}
    (call,) = clients.openai.responses.create(**BODIES[RESPONSES] | fields).output
    assert (call.namespace, call.name) == ("sums", "add")
    prompt = clients.prompt(RESPONSES, {"input": [*ASKED, call.to_dict()], "tools": tools})
    assert prompt.count('"sums.add"') == 2


SINGLE = "{{ raise_exception('one call') if m.tool_calls and m.tool_calls | length > 1 }}"


@pytest.mark.parametrize(
    ("template", "shown"),
    [
        (FAMILIES["LFM2.5"].template, "<think>Hm.</think><|tool_call_start|>[add(a=1), add(a=2)]"),
        (FAMILIES["Kimi-K2"].template, "functions.add:1<|tool_call_argument_begin|>"),
        (
            FAMILIES["Llama 3.1"].template.replace("{% set role,", SINGLE + "{% set role,"),
            'tool\nR1<|eot_id|><|im_start|>assistant\n{"name": "add", "parameters": {"a": 2}}',
        ),
        (
            FAMILIES["DeepSeek-V3"].template.replace("arguments | tojson", "'' + arguments"),
            '```json\n{"a": 2}\n```',
        ),
        ("{{ tools | length }}" + PLAIN, '{"a": 2}}</tool_call>\n[tool]R1'),
    ],
)
def test_a_reply_can_come_back_as_its_template_needs_it(clients, use, template, shown):
    use(template)
    calls = [
        {"id": f"c{a}", "function": {"name": "add", "arguments": json.dumps({"a": a})}}
        for a in (1, 2)
    ]
    results = [turn("tool", f"R{a}", tool_call_id=f"c{a}") for a in (1, 2)]
    turns = [*ASKED, turn("assistant", None, tool_calls=calls, reasoning="Hm."), *results]
    assert shown in clients.prompt(CHAT, {"messages": turns, "tools": TOOLS})


def test_text_and_reasoning_before_a_call_can_come_back_where_a_template_takes_one(clients, use):
    rule = "{{ raise_exception('both') if m.tool_calls and m.content and m.thinking }}"
    use(FAMILIES["gpt-oss"].template.replace("{% set role,", rule + "{% set role,"))
    said = turn("assistant", "Wait.", tool_calls=[CALL], reasoning_content="Hm.")
    turns = [*ASKED, said, turn("tool", "3")]
    assert "Wait. to=functions.add" in clients.prompt(CHAT, {"messages": turns, "tools": TOOLS})


def test_tools_are_described_where_a_template_reads_them_only_from_a_message(clients, use):
    use(TEMPLATE.replace("{{ m.content }}", "{{ m.content }}{{ m['tools'] }}"))
    assert '"name": "add"' in clients.prompt(CHAT, {"messages": ASKED, "tools": TOOLS})


@pytest.mark.parametrize("in_results", [True, False])
def test_an_image_in_a_result_reaches_a_model_that_sees(tmp_path, in_results):
    with running(write_vision_language(tmp_path, "llava"), "llm/v1/chat") as scorer:
        tokenizer = scorer.task.services.generator.renderer.tokenizer
        tokenizer.chat_template = (
            "{% for m in messages %}[{{ m.role }}]{% if m.content is string %}{{ m.content }}"
            "{% else %}{% for p in m.content %}{{ p.text }}"
            "{{ '<image>' if p.type == 'image' and (m.role == 'user' or " + str(in_results) + ") }}"
            "{% endfor %}{% endif %}{% endfor %}{# tools #}"
        )
        image = {"type": "image_url", "image_url": {"url": data_url(picture(0))}}
        result = turn("tool", [{"type": "text", "text": "Here:"}, image])
        (job,) = scorer.task.begin({"messages": [*ASKED, result]}, scorer.defaults).jobs
    moved = "" if in_results else "\n[An image, which follows.][user]"
    assert f"[tool]Here:{moved}<image>" in tokenizer.decode(job.request.tokens)
    assert len(job.request.media) == 1
