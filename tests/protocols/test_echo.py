"""`echo`, against transformers' own log-probabilities."""

import pytest
import torch

import mlflow_stoker as stoker
from mlflow_stoker.cancellation import CancelScope, current_scope
from mlflow_stoker.preprocess.prompts import Prompt
from mlflow_stoker.protocols.openai.completions import EchoedPrompt
from tests.support.engine import running, usage_of
from tests.support.tiny import byte_tokenizer, tiny_model

TEXT = "The tide came in over the flats, and the 猫 slept.</s> On."
TOKENS = byte_tokenizer().encode(TEXT)


@pytest.fixture(scope="module", params=["llama", "bloom"])
def loaded(request, tiny):
    settings = {"max_context": len(TOKENS) + 4, "max_sequences": 8}
    with running(tiny(request.param), "llm/v1/completions", **settings) as scorer:
        yield stoker.Model(scorer), tiny_model(request.param)


@pytest.fixture(scope="module")
def tiny_scorer(tiny):
    with running(tiny(), "llm/v1/completions") as scorer:
        yield scorer


@pytest.mark.parametrize("prompt", [TEXT, TOKENS, TOKENS[:1], [*TOKENS, 5, 6, 7, 8]])
def test_a_prompt_alone_is_scored_whether_or_not_it_is_cached(loaded, prompt):
    model, reference = loaded
    tokens = TOKENS if prompt == TEXT else prompt
    with torch.no_grad():
        logprobs = reference(torch.tensor([tokens])).logits[0].log_softmax(-1)
    expected = [None, *(logprobs[at, token].item() for at, token in enumerate(tokens[1:]))]
    for _ in range(2):
        answer = model.predict({"prompt": prompt, "echo": True, "max_tokens": 0, "logprobs": 1})
        (choice,) = answer["choices"]
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=1e-4)
        assert (choice["finish_reason"], answer["usage"]["total_tokens"]) == ("length", len(tokens))
    best = [max(top.values()) for top in choice["logprobs"]["top_logprobs"][1:]]
    assert best == pytest.approx(logprobs.amax(-1)[:-1].tolist(), abs=1e-4)
    assert choice["text"] == (TEXT if prompt == TEXT else byte_tokenizer().decode(tokens))


@pytest.mark.parametrize("logprobs", [None, 0])
def test_the_completion_follows_unchanged_whole_or_streamed(loaded, logprobs):
    model, prompts = loaded[0], [TEXT, "a"]
    request = {"prompt": prompts, "n": 2, "max_tokens": 3, "temperature": 1, "seed": 0}
    plain = model.predict(request)["choices"]
    request |= {"echo": True, "logprobs": logprobs}
    pieces = [chunk["choices"][0] for chunk in model.predict_stream(request)]
    for index, choice in enumerate(model.predict(request)["choices"]):
        prompt, own = prompts[index // 2], [p for p in pieces if p["index"] == index]
        assert choice["text"] == prompt + plain[index]["text"] == "".join(p["text"] for p in own)
        if logprobs is not None:
            offsets = choice["logprobs"]["text_offset"]
            assert offsets == [
                at for p in own if p["logprobs"] for at in p["logprobs"]["text_offset"]
            ]
            assert offsets[len(byte_tokenizer().encode(prompt))] == len(prompt)


@pytest.mark.parametrize("logprobs", [None, 0])
@pytest.mark.parametrize("max_tokens", [0, 2])
@pytest.mark.parametrize("prompt", [TOKENS, TOKENS[:1]])
def test_the_counters_agree_with_usage(tiny_scorer, prompt, max_tokens, logprobs):
    request = {"prompt": prompt, "echo": True, "max_tokens": max_tokens, "logprobs": logprobs}
    before = usage_of(tiny_scorer)
    usage = stoker.Model(tiny_scorer).predict(request)["usage"]
    after = usage_of(tiny_scorer)
    for name in ("prompt_tokens", "completion_tokens"):
        assert after[name] - before[name] == usage[name]
    rows = tiny_scorer.task.begin(request, tiny_scorer.task.Params()).jobs
    assert len(rows) == (2 if max_tokens and logprobs is not None else 1)


def test_cached_tokens_are_counted(tiny):
    with running(tiny(), "llm/v1/completions") as scorer:
        usages = [
            stoker.Model(scorer).predict({"prompt": "x" * 40, "max_tokens": 1})["usage"]
            for _ in range(2)
        ]
    first, second = (usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    assert first == 0 and 32 <= second <= 40  # whole blocks, and never the last token


def test_a_request_has_a_limit_on_all_of_its_prompts(tiny_scorer, monkeypatch):
    monkeypatch.setattr("mlflow_stoker.protocols.openai.completions._MOST_TOKENS", 100)
    model, request = stoker.Model(tiny_scorer), {"echo": True, "max_tokens": 0}
    assert len(model.predict(request | {"prompt": ["nine more"] * 10})["choices"]) == 10
    with pytest.raises(stoker.InputError, match="first 11 of `prompt` come to more than 100"):
        model.predict(request | {"prompt": ["nine more"] * 2048})


def test_an_echoed_prompt_is_tokenized_within_the_call():
    tokenizer, scope = byte_tokenizer().backend_tokenizer, CancelScope()
    scope.cancel()
    previous = current_scope.set(scope)
    try:
        for given in (TEXT, TOKENS):
            with pytest.raises(stoker.ClosedError):
                EchoedPrompt.of(Prompt(tuple(TOKENS), True), given, tokenizer)
    finally:
        current_scope.reset(previous)
