"""Chat, Responses and Messages through the official clients, which validate every reply strictly.

The model recites a script, so each test knows what was written."""

import json

import anthropic
import openai
import pytest

import mlflow_stoker as stoker
from tests.support.protocols import (
    ARGUMENTS,
    ASKED,
    BODIES,
    CALL,
    CHAT,
    FUNCTION,
    MESSAGE,
    REASONING,
    RESPONSE,
    SCRIPT,
    TEMPLATE,
    TOOLS,
    reciting,
    serving,
)
from tests.support.tiny import byte_tokenizer


@pytest.fixture(scope="module", params=[False, True], ids=["plain tags", "special tags"])
def scripted(request, tmp_path_factory):
    with reciting(tmp_path_factory.mktemp("scripted"), SCRIPT, request.param) as clients:
        yield clients


@pytest.fixture(scope="module")
def random(tiny):
    with serving(tiny(template=TEMPLATE), origins=["http://localhost:3000"]) as clients:
        yield clients


def test_chat_parts_reasoning_content_and_calls(scripted):
    choice = scripted.chat(tools=TOOLS, logprobs=True)
    message = choice.message
    assert (message.reasoning, message.content) == ("Let me see.", "One moment.")
    assert (choice.finish_reason, message.to_dict()["refusal"]) == ("tool_calls", None)
    assert json.loads(message.tool_calls[0].function.arguments) == ARGUMENTS
    assert [token.token for token in choice.logprobs.content] == ["One", " moment."]


def test_the_older_form_of_tools_is_answered_in_kind(scripted):
    (choice,) = scripted.openai.chat.completions.create(**CHAT, functions=[FUNCTION]).choices
    assert (choice.finish_reason, choice.message.tool_calls) == ("function_call", None)
    assert json.loads(choice.message.function_call.arguments) == ARGUMENTS
    turns = [*ASKED, choice.message.to_dict(), {"role": "function", "name": "add", "content": "9"}]
    prompt = scripted.prompt("/v1/chat/completions", {"messages": turns, "functions": [FUNCTION]})
    assert "<tool_response>9" in prompt


def test_responses(scripted):
    whole = scripted.openai.responses.create(**RESPONSE)
    reasoning_text, _, call = whole.output
    assert (reasoning_text.content[0].text, whole.output_text) == ("Let me see.", "One moment.")
    assert (call.name, json.loads(call.arguments), whole.status) == ("add", ARGUMENTS, "completed")
    assert whole.usage.output_tokens_details.reasoning_tokens == len(REASONING)
    events = list(scripted.openai.responses.create(**RESPONSE, stream=True))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    deltas = [event.delta for event in events if event.type.endswith(".delta")]
    assert "".join(deltas) == f"Let me see.One moment.{call.arguments}"
    assert len(deltas) == 7
    with scripted.openai.responses.stream(**RESPONSE) as stream:
        assert stream.get_final_response().output[2].arguments == call.arguments

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "9"}
    items = [*ASKED, *(item.to_dict() for item in whole.output), result]
    prompt = scripted.prompt("/v1/responses", {"input": items, "instructions": "Be brief."})
    assert prompt.startswith(
        "[system]Be brief.\n[user]Add.\n[assistant]Let me see.One moment.<tool"
    )
    assert prompt.endswith("<tool_response>9</tool_response>\n[assistant]")


def test_messages(scripted):
    whole = scripted.anthropic.messages.create(**MESSAGE)
    reasoning_text, text, call = whole.content
    assert (reasoning_text.thinking, text.text, call.input) == (
        "Let me see.",
        "One moment.",
        ARGUMENTS,
    )
    with scripted.anthropic.messages.stream(**MESSAGE) as stream:
        joined = stream.get_final_message()
    assert (joined.content[0].thinking, joined.content[1].text) == (
        reasoning_text.thinking,
        text.text,
    )
    assert (joined.content[2].input, joined.usage.to_dict()) == (ARGUMENTS, whole.usage.to_dict())
    assert joined.stop_reason == whole.stop_reason == "tool_use"
    counted = scripted.anthropic.messages.count_tokens(**CHAT, tools=MESSAGE["tools"])
    assert counted.input_tokens == whole.usage.input_tokens
    stopped = scripted.anthropic.messages.create(**MESSAGE, stop_sequences=["mom"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "mom")

    result = {"type": "tool_result", "tool_use_id": call.id, "content": "9"}
    reply = {"role": "assistant", "content": whole.to_dict()["content"]}
    turns = [*ASKED, reply, {"role": "user", "content": [result]}]
    prompt = scripted.prompt("/v1/messages", {"messages": turns, "max_tokens": 1, "system": "Hm."})
    assert prompt.startswith(
        "[system]Hm.\n[user]Add.\n[assistant]Let me see.One moment.<tool_call>"
    )
    assert prompt.endswith("<tool_response>9</tool_response>\n[assistant]")


def test_a_call_that_is_cut_short_says_so(scripted):
    limit = len(SCRIPT) - 2
    assert scripted.chat(tools=TOOLS, max_tokens=limit).finish_reason == "length"
    assert scripted.chat(tools=TOOLS, stop='"b"').finish_reason == "length"
    response = scripted.openai.responses.create(**RESPONSE, max_output_tokens=limit)
    assert response.status == response.output[-1].status == "incomplete"
    message = scripted.anthropic.messages.create(**MESSAGE | {"max_tokens": limit})
    assert (message.stop_reason, message.content[-1].input) == ("max_tokens", {"a": 12})


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "add"}}])
@pytest.mark.parametrize("limit", [1, 3, 9, 13, 14, 20, 28, 29, 30])
def test_a_forced_call_that_is_cut_early_is_never_content(random, choice, limit):
    named = limit >= len('{"name": "add"')  # a token is a byte
    direct = {"chat_template_kwargs": {"enable_thinking": False}}
    whole = random.chat(tools=TOOLS, tool_choice=choice, max_tokens=limit, extra=direct)
    assert (whole.finish_reason, whole.message.content or "") == ("length", "")
    assert [call.function.name for call in whole.message.tool_calls or []] == ["add"] * named
    forced = MESSAGE | {"max_tokens": limit, "tool_choice": {"type": "any"}, "extra_body": direct}
    with random.anthropic.messages.stream(**forced) as stream:
        for message in (stream.get_final_message(), random.anthropic.messages.create(**forced)):
            assert message.stop_reason == "max_tokens"
            assert [block.type for block in message.content] == ["tool_use"] * named
    response = random.openai.responses.create(
        **RESPONSE, tool_choice="required", max_output_tokens=limit, extra_body=direct
    )
    assert (response.status, response.output_text) == ("incomplete", "")


@pytest.mark.parametrize("spare", [-9000, 0, 2])
@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("/v1/chat/completions", "max_tokens"),
        ("/v1/chat/completions", "max_completion_tokens"),
        ("/v1/responses", "max_output_tokens"),
        ("/v1/messages", "max_tokens"),
    ],
)
def test_an_overflow_names_the_callers_own_limit(random, path, name, spare):
    body = {"input": "Add."} if path == "/v1/responses" else CHAT
    error = random.post(path, body | {name: random.scorer.plan.max_context - spare}).json()["error"]
    assert error["code"] == "context_length_exceeded"
    assert "prompt is too long" in error["message"] and f"Lower `{name}`" in error["message"]


@pytest.mark.parametrize(
    ("path", "fields", "words", "absent"),
    [
        ("/v1/responses", {"input": ""}, "`input` is empty", "content"),
        ("/v1/chat/completions", {"truncate_prompt_tokens": 3}, "_tokens=3", "max_context"),
        ("/v1/chat/completions", {"repetition_penalty": 0}, "equal to 1e-30.", "000"),
        ("/v1/chat/completions", {"temperature": 1e31}, "equal to 1e+30.", "000"),
        ("/v1/absent", {}, "/v1/completions", "rerank"),
    ],
)
def test_a_refusal_names_its_cause(random, path, fields, words, absent):
    message = random.post(path, BODIES.get(path, {}) | fields).json()["error"]["message"]
    assert words in message and absent not in message


def test_a_call_that_is_not_json_is_content_or_ends_its_stream(tmp_path):
    with reciting(tmp_path, pieces := [CALL[0], ": oops}}"]) as clients:
        create = clients.openai.chat.completions.create
        assert create(**CHAT, tools=TOOLS).choices[0].message.content == "".join(pieces)
        for call, body in (
            (create, CHAT | {"tools": TOOLS}),
            (clients.openai.responses.create, RESPONSE),
            (clients.anthropic.messages.create, MESSAGE),
        ):
            with pytest.raises((openai.APIError, anthropic.APIError), match="not valid JSON"):
                list(call(**body, stream=True))


def test_a_constraint_binds_only_the_answer(scripted):
    choice = scripted.chat(extra={"structured_outputs": {"choice": ["One", "Two"]}})
    assert (choice.message.reasoning, choice.message.content) == ("Let me see.", "One")
    off = scripted.chat(reasoning_effort="none", extra={"structured_outputs": {"regex": "[ab]"}})
    assert (off.message.content in "ab", hasattr(off.message, "reasoning")) == (True, False)


def test_the_reasoning_column_comes_with_its_param(scripted):
    model, params = stoker.Model(scripted.scorer), {"chat_template_kwargs": {}, "max_tokens": 7}
    assert "reasoning" not in model.predict("Add.")
    row = model.predict("Add.", params).iloc[0]
    assert (row.reasoning, row.text) == ("Let me see.", "One moment.")
    chunks = list(model.predict_stream("Add.", params))
    assert ["".join(c[n] for c in chunks) for n in ("reasoning", "text")] == [
        row.reasoning,
        row.text,
    ]
    row = model.predict("Add.", params | {"json_schema": {"enum": [7]}}).iloc[0]
    assert (row.reasoning, row.text) == ("Let me see.", "7")


@pytest.mark.parametrize("special", [False, True])
def test_tools_beside_a_schema_mean_a_call_or_the_schema(tmp_path, special):
    call = '{"name": "add", "arguments": {"a": 12}}'
    shape = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"enum": [7]}}}
    with reciting(tmp_path, ["<tool_call>", call, "</tool_call>"], special) as clients:
        called = clients.chat(tools=TOOLS, response_format=shape).message
        assert (json.loads(called.tool_calls[0].function.arguments), called.content) == (
            {"a": 12},
            None,
        )
        seven = {str(byte_tokenizer().convert_tokens_to_ids("7")): 100}
        answer = clients.chat(tools=TOOLS, response_format=shape, logit_bias=seven).message
        assert (answer.content, answer.tool_calls) == ("7", None)


def test_allowed_tools_and_null_parameters(random):
    tools = [{"type": "function", "function": {"name": n, "parameters": None}} for n in "ab"]
    for tool in tools:
        allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [tool]}}
        (call,) = random.chat(
            tools=tools, tool_choice=allowed, stop="x", reasoning_effort="none"
        ).message.tool_calls
        assert (call.function.name, call.function.arguments) == (tool["function"]["name"], "{}")


@pytest.mark.parametrize(
    ("fields", "content", "reason"),
    [
        ({"structured_outputs": {"json": {"const": [1, 2]}}, "stop": "x"}, "[1, 2]", "stop"),
        ({"structured_outputs": {"json": {"const": [1, 2]}}, "stop": ","}, "[1", "length"),
        ({"response_format": {"type": "json_object", "value": {"const": 3}}}, "3", "stop"),
        ({"response_format": {"type": "regex", "value": "a{3}"}, "store": True}, "aaa", "stop"),
    ],
)
def test_constraints(random, fields, content, reason):
    choice = random.chat(extra=fields, reasoning_effort="none")
    assert (choice.message.content, choice.finish_reason) == (content, reason)


def test_sampling_as_other_servers_spell_it(random):
    def text(**fields):
        return random.chat(max_tokens=8, seed=1, extra=fields).message.content

    assert text(temperature=2, top_p=0) == text() != text(temperature=2)
    assert text(temperature=2, top_k=-1) == text(temperature=2)
    body = CHAT | {"max_tokens": 1, "stream": True, "stream_options": {"include_usage": None}}
    assert random.post("/v1/chat/completions", body).text.endswith("[DONE]\n\n")


def test_fields_that_shape_the_prompt(random):
    def chat(**fields):
        return random.prompt("/v1/chat/completions", CHAT | fields)

    begun = {"messages": [*ASKED, {"role": "assistant", "content": "So"}]}
    assert chat(**begun, continue_final_message=True).endswith("[assistant]So")
    assert random.prompt("/v1/messages", begun | {"max_tokens": 1}).endswith("[assistant]So")
    assert chat(chat_template_kwargs={"enable_thinking": False}).endswith("</think>")
    assert chat(reasoning_effort="high").endswith("[assistant]")
    assert chat(truncate_prompt_tokens=20) == "[user]d.\n[assistant]"
    long = {"prompt": "x" * 600 + "end", "truncate_prompt_tokens": 4}
    assert random.prompt("/v1/completions", long) == "<s>end"


@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        ("/v1/chat/completions", {"chat_template_kwargs": {"chat_template": "x"}}, "chat_template"),
        ("/v1/chat/completions", {"structured_outputs": {"regex": "a", "choice": ["a"]}}, "one of"),
        ("/v1/chat/completions", {"messages": [ASKED[0]] * 200}, "prompt is too long"),
        ("/v1/responses", {"input": "x" * 99_999}, "prompt is too long"),
        ("/v1/responses", {"previous_response_id": "resp_1"}, "Nothing is stored"),
        ("/v1/responses", {"tools": [{"type": "web_search"}]}, "'function'"),
        ("/v1/messages", {"max_tokens": None}, "max_tokens"),
        ("/v1/messages", {"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "image"),
        ("/tokenize", {"messages": ASKED}, "either"),
        ("/detokenize", {"tokens": [2**70]}, "from 0 to 258"),
    ],
)
def test_refusals_name_their_cause(random, path, fields, named):
    response = random.post(path, BODIES[path] | fields)
    assert (response.status_code, named in response.json()["error"]["message"]) == (400, True)


@pytest.mark.parametrize("path", BODIES)
def test_each_route_needs_the_key(random, path):
    refusal = random.http.post(path, json=BODIES[path], headers={"x-api-key": "wrong"})
    assert refusal.status_code == 401
    if "messages" in path:
        body = anthropic.types.ErrorResponse.model_validate(refusal.json())
        assert body.error.type == "authentication_error"
    assert random.post(path, BODIES[path]).status_code == 200


def test_tokenize_and_back(random):
    tokens = random.post("/tokenize", {"prompt": "a 猫"}).json()["tokens"]
    assert tokens == byte_tokenizer().encode("a 猫")
    assert random.post("/detokenize", {"tokens": tokens}).json()["prompt"] == "<s>a 猫"
    long = {"messages": [{"role": "user", "content": "x" * 1000}]}
    assert random.post("/tokenize", long).json()["count"] == 1018


def test_completions_report_the_chosen_token_among_the_likeliest(random):
    fields = {"prompt": "a", "logprobs": 1, "temperature": 5, "seed": 0, "max_tokens": 8}
    found = random.openai.completions.create(model="any", **fields).choices[0].logprobs
    assert [
        t[n] for t, n in zip(found.top_logprobs, found.tokens, strict=True)
    ] == found.token_logprobs
    assert max(map(len, found.top_logprobs)) == 2


def test_only_the_origins_that_are_given_may_call_from_a_browser(random, scripted):
    def allowed(clients, origin):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        response = clients.http.options("/v1/messages", headers=headers)
        return response.headers.get("access-control-allow-origin") == origin

    assert allowed(random, "http://localhost:3000")
    assert not allowed(random, "http://localhost:4000")
    assert not allowed(scripted, "http://localhost:3000")


def test_embeddings_take_blanks_and_the_models_own_ids(tiny):
    with serving(tiny("bert"), "feature-extraction", truncation="error") as clients:

        def embed(input, **fields):
            body = clients.post("/v1/embeddings", {"input": input, **fields}).json()
            return body["data"][0]["embedding"] if "data" in body else body["message"]

        ids = clients.post("/tokenize", {"prompt": "cat"}).json()["tokens"]
        cut = embed("cat" + "s" * 900, truncate_prompt_tokens=4)
        assert embed(ids) == embed("cat") == cut
        assert embed(["cat", "", " "]) == pytest.approx(cut, abs=1e-5)
        assert "check_embedding_ctx_length" in embed(ids[1:])
        assert "check_embedding_ctx_length" in embed([[1, 15339]])
        assert "blank" in embed(["", " "])


def test_rerank(tiny):
    ranker = tiny("bert", auto="AutoModelForSequenceClassification", num_labels=1)
    with serving(ranker, "text-ranking") as clients:

        def rank(path, documents, **fields):
            body = clients.post(path, {"query": "q", "documents": documents, **fields}).json()
            return body["results"], body["usage"]["prompt_tokens"]

        expected = rank("/v1/rerank", ["ab", "", "cd"])
        assert rank("/v2/rerank", ["abxy", "", "cd"], max_tokens_per_doc=2) == expected
        assert rank("/rerank", ["abxy", "", "cdz"], truncate_prompt_tokens=5) == expected
