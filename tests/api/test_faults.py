"""Faults in a running model. Those that a row can bring on are in tests/support/cases.py."""

import itertools
import signal
import threading

import pytest
import torch

import mlflow_stoker as stoker
from mlflow_stoker.runners.decoder import DecoderRunner
from mlflow_stoker.runners.encoder import EncoderRunner
from tests.support import faults
from tests.support.batch import assert_same, comparable
from tests.support.engine import usage_of
from tests.support.servers import wait_until

TEXTS = ["tide", "the tide came in over the flats", "the tide went out"]
LONG = {"max_tokens": 400, "ignore_eos": True}
FAILURES = {
    "exception": lambda: ValueError("injected"),
    "out of memory": lambda: torch.OutOfMemoryError("CUDA out of memory (injected)"),
}


def idle(model):
    usage = usage_of(model)
    return not (usage["running"] or usage["waiting"] or usage.get("kv_tokens_used"))


@pytest.fixture
def after_forward(monkeypatch):
    """Runs a function after each forward pass of a whole model, when its keys are written."""
    handles = []

    def install(function):
        def hook(module, *_):
            if type(module).__name__.endswith("ConditionalGeneration"):
                function()

        def then(stock):
            def run(*arguments, **options):
                found = stock(*arguments, **options)
                function()
                return found

            return run

        monkeypatch.setattr(DecoderRunner, "logits", then(DecoderRunner.logits))
        monkeypatch.setattr(EncoderRunner, "execute", then(EncoderRunner.execute))
        handles.append(torch.nn.modules.module.register_module_forward_hook(hook))

    yield install
    for handle in handles:
        handle.remove()


@pytest.mark.parametrize("failure", FAILURES)
@pytest.mark.parametrize("kind", ["llama", "t5", "bert"])
def test_a_failure_in_any_step_costs_at_most_one_row(saved, tiny, after_forward, kind, failure):
    params = None if kind == "bert" else {"max_tokens": 3, "ignore_eos": True}
    countdown = [0]

    def fail_once():
        countdown[0] -= 1
        if countdown[0] == 0:
            raise FAILURES[failure]()

    with stoker.load_model(saved(tiny(kind)), max_batch_tokens=48) as model:
        wanted = comparable(model.predict(TEXTS, params))
        after_forward(fail_once)
        for step in itertools.count(1):
            countdown[0] = step
            found = comparable(model.predict(TEXTS, params))
            if countdown[0] > 0:
                break
            good = [n for n, row in enumerate(found) if row["error"] is None]
            assert_same([found[n] for n in good], [wanted[n] for n in good])
            errors = [row["error"] for row in found if row["error"]]
            assert len(errors) <= 1
            assert all("injected" in error or "out of memory" in error for error in errors)
            wait_until(lambda: idle(model))
    assert step > 1
    assert_same(found, wanted)


@pytest.mark.parametrize("max_batch_tokens", [16, 512])
def test_nan_in_one_row_spoils_no_prefix_for_others(saved, fragile, max_batch_tokens):
    """Attention spreads a NaN to the earlier tokens of its step, which other rows share."""
    params = {"max_tokens": 4, "system": "Be brief."}
    with stoker.load_model(saved(fragile, ignore_eos=True), prefix_cache=False) as model:
        wanted = model.predict(TEXTS, params).text.tolist()
    bad = f"the ti{faults.POISONS}de came in, and it went out again"
    uri = saved(fragile, ignore_eos=True)
    with stoker.load_model(uri, max_batch_tokens=max_batch_tokens) as model:
        together = model.predict([bad, *TEXTS], params)
        assert "NaN" in together.error[0]
        assert together.text[1:].tolist() == wanted
        assert model.predict(TEXTS, params).text.tolist() == wanted
        hits = usage_of(model)["prefix_hit_tokens"]
        model.predict(TEXTS[0], params)
        assert usage_of(model)["prefix_hit_tokens"] > hits


@pytest.mark.parametrize("streamed", [False, True])
def test_ctrl_c_stops_the_work_and_the_next_call_is_right(saved, tiny, after_forward, streamed):
    """A notebook's interrupt is a SIGINT, which reaches the thread that waits in `predict`."""
    steps, interrupted = itertools.count(), threading.Event()

    def interrupt():
        if next(steps) == 5:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            interrupted.wait(60)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with stoker.load_model(saved(tiny())) as model:
            wanted = model.predict("a", {"max_tokens": 4}).text[0]
            after_forward(interrupt)
            with pytest.raises(KeyboardInterrupt):
                list(model.predict_stream("a", LONG)) if streamed else model.predict(TEXTS, LONG)
            interrupted.set()
            wait_until(lambda: idle(model))
            assert next(steps) <= 7
            assert model.predict("a", {"max_tokens": 4}).text[0] == wanted
    finally:
        signal.signal(signal.SIGINT, before)


def test_a_stream_that_is_not_read_holds_nothing_and_loses_nothing(saved, tiny):
    params = {"max_tokens": 30, "ignore_eos": True}
    with stoker.load_model(saved(tiny()), max_sequences=1) as model:
        first = next(chunks := model.predict_stream("a", params))
        wanted = model.predict("a", params).text[0]
        wait_until(lambda: idle(model))
        assert "".join(chunk["text"] for chunk in (first, *chunks)) == wanted
