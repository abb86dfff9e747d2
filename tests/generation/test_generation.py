"""Faults that users of text generation meet, each with its right answer, on real weights."""

import json
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import mlflow
import pandas as pd
import pytest
import torch
import transformers

import mlflow_stoker as stoker
from tests.support.engine import usage_of
from tests.support.internals import scorer_of
from tests.support.names import DISTILGPT2, SMOL

COLUMNS = ["text", "finish_reason", "prompt_tokens", "completion_tokens", "error"]
COUNTING = "1, 2, 3,"


@pytest.fixture(scope="module")
def pyfunc(saved):
    return mlflow.pyfunc.load_model(saved(SMOL))


@pytest.fixture(scope="module")
def smol(pyfunc):
    return pyfunc.unwrap_python_model().model


@pytest.fixture(scope="module")
def gpt2(saved):
    with stoker.load_model(saved(DISTILGPT2), max_sequences=4) as model:
        yield model


def one(model, prompt, **params):
    return model.predict(prompt, params).iloc[0]


def test_each_row_has_its_own_limit_and_exact_counts(pyfunc):
    frame = pd.DataFrame({"prompt": [COUNTING, "Hi"], "max_tokens": [2, 8]}, index=["b", "a"])
    result = pyfunc.predict(frame, params={"raw": True, "ignore_eos": True, "max_tokens": 5})
    assert list(result.columns) == COLUMNS
    assert list(result.index) == ["b", "a"]
    assert result.prompt_tokens.tolist() == [8, 1]
    assert result.completion_tokens.tolist() == [2, 8]
    assert result.finish_reason.tolist() == ["length", "length"]


def test_a_gap_in_a_column_takes_the_calls_value(pyfunc):
    frame = pd.DataFrame({"prompt": [COUNTING] * 2, "max_tokens": [2, None]})
    result = pyfunc.predict(frame, params={"raw": True, "max_tokens": 3})
    assert result.completion_tokens.tolist() == [2, 3]


def test_answers_equal_generate_beside_a_long_prompt(smol):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    stock = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    prompts = ["Hi", "Summarise: " + "The tide came in over the flats, and went out again. " * 14]
    result = smol.predict(prompts, {"max_tokens": 14, "temperature": 0, "system": "Be brief."})
    for prompt, row in zip(prompts, result.itertuples(), strict=True):
        turns = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(
            turns, add_generation_prompt=True, return_tensors="pt"
        )
        new = stock.generate(**inputs, max_new_tokens=14)[0, inputs.input_ids.shape[1] :]
        assert row.text == tokenizer.decode(new, skip_special_tokens=True)
        assert (row.prompt_tokens, row.completion_tokens) == (inputs.input_ids.shape[1], len(new))
    assert result.finish_reason[0] == "stop"


@pytest.mark.parametrize("limit", [0, -1])
def test_max_tokens_below_one_is_named(pyfunc, limit):
    with pytest.raises(mlflow.MlflowException, match="max_tokens"):
        pyfunc.predict(pd.DataFrame({"prompt": ["Hi"]}), params={"max_tokens": limit})
    assert "max_tokens" in pyfunc.predict({"prompt": "Hi", "max_tokens": limit}).error[0]


def test_the_leading_space_is_kept(smol):
    assert one(smol, COUNTING, raw=True, max_tokens=9).text == " 4, 5, 6,"


def test_a_stop_string_may_begin_inside_a_token(smol):
    row = one(smol, "What is the capital of France?", stop="pital")
    assert (row.text, row.finish_reason, row.completion_tokens) == ("The ca", "stop", 2)


def test_a_stream_leaks_no_part_of_a_stop_string(pyfunc):
    params = {"raw": True, "stop": ["6, 7"]}
    chunks = list(pyfunc.predict_stream({"prompt": COUNTING}, params))
    assert "".join(chunk["text"] for chunk in chunks) == " 4, 5, "
    assert pyfunc.predict({"prompt": COUNTING}, params).text[0] == " 4, 5, "
    assert [chunk["finish_reason"] for chunk in chunks[-2:]] == [None, "stop"]


def test_a_stream_never_splits_a_character(smol):
    params = {"raw": True, "max_tokens": 12}
    chunks = [chunk["text"] for chunk in smol.predict_stream("🦊猫🦊猫🦊猫", params)]
    assert "".join(chunks) == one(smol, "🦊猫🦊猫🦊猫", **params).text
    assert not chunks[0].isascii()
    assert "\ufffd" not in "".join(chunks[:-2])  # only the last character may be cut short


def test_a_neighbour_does_not_defeat_a_seed(smol):
    params = {"temperature": 0.9, "max_tokens": 12, "raw": True, "ignore_eos": True}
    crowd = smol.predict({"prompt": ["Once upon a time"] * 4, "seed": [None, 7, None, 8]}, params)
    assert crowd.text[1] == one(smol, "Once upon a time", seed=7, **params).text
    assert crowd.text.nunique() > 2


def test_bad_rows_fail_alone_with_one_warning(gpt2, logs):
    prompts = ["Hello", None, "", " \n", "word " * 1499, "\ud800", 7, "Hello"]
    result = gpt2.predict(prompts, {"max_tokens": 2})
    assert result.error.notna().tolist() == [False, *[True] * 6, False]
    assert result.text[0] == result.text[7] != ""
    assert result.iloc[1].tolist() == [None, None, 0, 0, "`prompt` is null."]
    assert all(word in result.error[4] for word in ("1500", "1024", "truncation"))
    assert [message for message in logs if "failed" in message] == [
        "6 of 8 rows failed; see `error`. Row 1: `prompt` is null."
    ]


@pytest.mark.parametrize("empty", [[], pd.Series([], dtype=str)])
def test_an_empty_frame_gives_an_empty_frame(pyfunc, smol, empty):
    for result in (pyfunc.predict(pd.DataFrame({"prompt": empty})), smol.predict(empty)):
        assert (len(result), list(result.columns)) == (0, COLUMNS)


def test_a_huge_prompt_is_refused_before_it_is_tokenized(smol, monkeypatch):
    monkeypatch.setattr(scorer_of(smol).task._generator.renderer, "backend", None)
    assert "5,000,000 characters" in one(smol, "word " * 10**6).error


def test_near_the_limit(gpt2):
    prompt = " word" * 1020
    assert "Lower `max_tokens` to 4" in one(gpt2, prompt, max_tokens=20).error
    row = one(gpt2, prompt)
    assert (row.completion_tokens, row.finish_reason) == (4, "length")


def test_a_system_message_that_cannot_be_used_is_refused(gpt2):
    with pytest.raises(stoker.InputError, match="`system` needs a chat template"):
        gpt2.predict("Hi", {"system": "Be brief."})


def test_concurrent_callers_get_their_own_answers_from_shared_steps(smol):
    prompts, params = (
        [f"{n}, {n + 1}, {n + 2}," for n in range(10, 42)],
        {"raw": True, "max_tokens": 4},
    )
    expected = smol.predict(prompts, params).text.tolist()
    before = usage_of(smol)["steps"]
    with ThreadPoolExecutor(32) as pool:
        answers = list(pool.map(lambda prompt: one(smol, prompt, **params).text, prompts))
    assert answers == expected
    assert len(set(answers)) > 24
    assert usage_of(smol)["steps"] - before < 32


def test_a_schema_is_enforced(smol):
    schema = {
        "type": "object",
        "properties": {"city": {"type": "string"}},
        "required": ["city"],
        "additionalProperties": False,
    }
    row = one(smol, "Which city is the capital of France?", json_schema=schema)
    assert (json.loads(row.text), row.finish_reason) == ({"city": "Paris"}, "stop")
    with pytest.raises(stoker.InputError, match="json_schema"):
        smol.predict("Hi", {"json_schema": '{"type": "nonsense"}'})


def test_memory_does_not_creep(saved, tiny):
    prompts = [f"{n} " * (1 + n * 7 % 23) for n in range(500)]
    with stoker.load_model(saved(tiny()), kv_cache_memory="1MiB") as model:
        first, held = one(model, "first", max_tokens=8).text, []
        tracemalloc.start()
        for round in range(4):
            model.predict([f"{round}{prompt}" for prompt in prompts], {"max_tokens": 2})
            held.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
        assert held[-1] - held[1] < 200_000
        assert usage_of(model)["kv_tokens_used"] == 0
        assert one(model, "first", max_tokens=8).text == first


def test_a_filter_without_a_temperature_is_refused(saved, tiny):
    with stoker.load_model(saved(tiny(), max_tokens=2)) as model:
        for params in ({"top_p": 1}, {"top_p": 0.5, "temperature": 0}):
            assert model.predict("a", params).error[0] is None
        with pytest.raises(stoker.InputError, match="`top_p` applies only to sampling"):
            model.predict(["a", "b"], {"top_p": 0.5})
