"""`stoker serve` through the real `openai` client, which validates every response strictly."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import numpy as np
import openai
import pydantic
import pytest
from openai.types import Completion, CreateEmbeddingResponse
from openai.types.chat import ChatCompletionChunk

import mlflow_stoker as stoker
from tests.clients.examples import aimed, answered, examples
from tests.support.cases import check_real_rows
from tests.support.names import MINILM, MS_MARCO, SMOL
from tests.support.servers import server, stoker_serve
from tests.support.tools import TOOLS

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
ANSWER = "The capital of France is Paris."


def client_of(running, strict=True):
    return openai.OpenAI(
        base_url=f"{running.url}/v1",
        api_key="unused",
        max_retries=0,
        _strict_response_validation=strict,
    )


@pytest.fixture(scope="module")
def smol():
    with server("stoker", "serve", SMOL, "--max-context", 1024) as running:
        yield running


@pytest.fixture(scope="module")
def client(smol):
    return client_of(smol)


def chat(client, messages=QUESTION, **fields):
    return client.chat.completions.create(model="any", messages=messages, **fields)


def test_models(client):
    assert [model.id for model in client.models.list()] == [SMOL]
    assert client.models.retrieve(SMOL).id == SMOL


def test_chat_with_content_parts_and_logprobs(client):
    parts = [{"role": "user", "content": [{"type": "text", "text": QUESTION[0]["content"]}]}]
    (choice,) = chat(client, parts, logprobs=True, top_logprobs=2, max_completion_tokens=30).choices
    assert (choice.message.content, choice.finish_reason) == (ANSWER, "stop")
    tokens = choice.logprobs.content
    assert b"".join(bytes(token.bytes) for token in tokens).decode() == ANSWER
    assert all(t.logprob == t.top_logprobs[0].logprob > t.top_logprobs[1].logprob for t in tokens)


def test_a_stream_of_several_choices_equals_the_whole_response(client):
    fields = {"n": 3, "seed": 5, "temperature": 1.5, "max_tokens": 8, "stop": ["."]}
    whole = chat(client, **fields)
    *chunks, last = chat(client, **fields, stream=True, stream_options={"include_usage": True})
    for choice in whole.choices:
        own = [c for chunk in chunks for c in chunk.choices if c.index == choice.index]
        assert "".join(c.delta.content or "" for c in own) == choice.message.content
        assert (own[0].delta.role, own[-1].finish_reason) == ("assistant", choice.finish_reason)
    assert len({choice.message.content for choice in whole.choices}) > 1
    assert isinstance(last, ChatCompletionChunk)
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)


def test_completions(smol, client):
    fields = {"model": "any", "max_tokens": 9, "stop": "6, 7"}
    whole = client.completions.create(prompt=["1, 2, 3,", "a, b, c,"], logprobs=1, **fields)
    assert whole.choices[0].text == " 4, 5, 6,"
    assert "".join(whole.choices[1].logprobs.tokens) == whole.choices[1].text
    # The client's type for these chunks forbids the null finish_reason that OpenAI itself sends.
    chunks = list(
        client_of(smol, strict=False).completions.create(prompt="1, 2, 3,", stream=True, **fields)
    )
    for chunk in (chunk.to_dict() for chunk in chunks):  # so all but that null is validated here
        chunk["choices"][0]["finish_reason"] = chunk["choices"][0]["finish_reason"] or "stop"
        Completion.model_validate(chunk, strict=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == whole.choices[0].text
    biased = client.completions.create(
        model="any", prompt="1", max_tokens=3, logit_bias={"28": 100}
    )
    assert biased.choices[0].text == ",,,"


def test_limits_counts_spaces_and_stop_strings_in_a_table(smol):
    def score(rows, **params):
        return smol.call("/invocations", {"inputs": rows, "params": params})[1]["predictions"]

    check_real_rows(score)


def test_a_stream_holds_back_stop_strings_and_parts_of_characters(smol):
    def both(prompt, **fields):
        create = client_of(smol, strict=False).completions.create
        chunks = list(create(model="any", prompt=prompt, stream=True, **fields))
        whole = create(model="any", prompt=prompt, **fields).choices[0].text
        return [chunk.choices[0].text for chunk in chunks], whole

    chunks, whole = both("1, 2, 3,", stop="6, 7")
    assert "".join(chunks) == whole == " 4, 5, "
    chunks, whole = both("🦊猫🦊猫🦊猫", max_tokens=12)
    assert "".join(chunks) == whole
    assert not chunks[0].isascii()
    assert "\ufffd" not in "".join(chunks[:-2])  # only the last character may be cut short


@pytest.mark.parametrize("name", ["OpenAI", "Anthropic"])
def test_the_manuals_example_of_a_client(smol, name, capsys):
    exec(aimed(examples()[name], lambda _: smol.url), {"__name__": "example"})
    assert answered(capsys.readouterr().out)


def test_forced_calls_have_arguments_that_their_functions_take(client):
    def call(tool):
        function, question, described = tool
        turns = [{"role": "user", "content": question}]
        (choice,) = chat(
            client, turns, tools=[described], tool_choice="required", max_tokens=64
        ).choices
        if choice.finish_reason == "tool_calls":
            function(**json.loads(choice.message.tool_calls[0].function.arguments))
        return choice.finish_reason

    with ThreadPoolExecutor(len(TOOLS)) as pool:
        reasons = list(pool.map(call, TOOLS))
    assert set(reasons) <= {"tool_calls", "length"}
    assert reasons.count("tool_calls") >= 6


class Place(pydantic.BaseModel):
    city: Literal["Paris", "Rome"]


class Forecast(pydantic.BaseModel):
    """Get the weather."""

    place: Place
    unit: Literal["C", "F"]


def test_structured_output(client):
    parsed = client.chat.completions.parse(model="any", messages=QUESTION, response_format=Place)
    assert parsed.choices[0].message.parsed == Place(city="Paris")


@pytest.mark.parametrize(
    "choice", ["required", {"type": "function", "function": {"name": "Forecast"}}]
)
def test_a_tool_call_and_its_follow_up(client, choice):
    tools = [openai.pydantic_function_tool(Forecast)]
    turns = [{"role": "user", "content": "What is the weather in Paris?"}]
    first = chat(client, turns, tools=tools, tool_choice=choice).choices[0]
    (call,) = first.message.tool_calls
    assert (first.finish_reason, first.message.content, call.function.name) == (
        "tool_calls",
        None,
        "Forecast",
    )
    assert Forecast.model_validate_json(call.function.arguments).place.city == "Paris"

    deltas = [
        c.choices[0].delta
        for c in chat(client, turns, tools=tools, tool_choice=choice, stream=True)
    ]
    assert not any(delta.content for delta in deltas)
    pieces = [c.function.arguments for d in deltas for c in d.tool_calls or []]
    assert len(pieces) > 5
    assert "".join(pieces) == call.function.arguments

    turns += [
        first.message,
        {"role": "tool", "tool_call_id": call.id, "content": "It is 17 degrees."},
    ]
    second = chat(client, turns, tools=tools, tool_choice="none", max_tokens=30).choices[0]
    assert "17" in second.message.content


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"reasoning_effort": "high"}, "reasoning_effort"),
        ({"extra_body": {"best_of": 2}}, "best_of"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": 5000, "stream": True}, "max_context"),
        ({"n": 129}, "n=129"),
        ({"stop": ["x"] * 65}, "stop"),
        ({"tool_choice": "required"}, "tools"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]},
            "image_url",
        ),
        (
            {
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"schema": {"enum": ["x" * 200_000]}},
                }
            },
            "100000",
        ),
    ],
)
def test_refusals_name_the_field(client, fields, named):
    with pytest.raises(openai.BadRequestError) as refusal:
        chat(client, **fields)
    assert named in refusal.value.body["message"]
    assert refusal.value.type == "invalid_request_error"


def test_a_route_that_the_model_cannot_serve(client):
    with pytest.raises(openai.BadRequestError, match="Its task is text-generation"):
        client.embeddings.create(model="any", input="a")


def test_embeddings(saved):
    with stoker.load_model(saved(MINILM)) as model:
        expected = np.stack(model.predict(["cat", "dog"]).embedding.tolist())
    with stoker_serve(saved(MINILM)) as running:
        for strict, options in ((True, {"encoding_format": "float"}), (False, {})):
            # Left to itself the client asks for base64, which its own strict types do not allow.
            reply = client_of(running, strict).embeddings.create(
                model="any", input=["cat", "dog"], **options
            )
            np.testing.assert_allclose([item.embedding for item in reply.data], expected, atol=1e-6)
            CreateEmbeddingResponse.model_validate(reply.to_dict(), strict=True)  # once decoded
        status, reply = running.call("/invocations", {"inputs": ["cat", None]})
    assert status == 200, reply
    assert [row["embedding"] is None for row in reply["predictions"]] == [False, True]


def test_rerank(saved):
    documents = [
        "Bananas are yellow.",
        {"text": "Paris is the capital of France."},
        "France is large.",
    ]
    body = {
        "query": QUESTION[0]["content"],
        "documents": documents,
        "top_n": 2,
        "return_documents": True,
    }
    with stoker_serve(saved(MS_MARCO)) as running:
        status, reply = running.call("/v1/rerank", json.dumps(body))
    assert (status, [result["index"] for result in reply["results"]]) == (200, [1, 2])
    assert reply["results"][0]["document"] == documents[1]
