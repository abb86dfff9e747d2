"""The loaded model: inputs, settings at load, cancellation and its end."""

import gc
import io
import multiprocessing
import sys
import threading
import weakref

import mlflow
import pandas as pd
import pytest

import mlflow_stoker as stoker
from mlflow_stoker import logs as package_logs
from tests.support.engine import runner_of, usage_of
from tests.support.servers import wait_until

LONG = {"max_tokens": 400, "ignore_eos": True}


@pytest.fixture
def uri(saved, tiny):
    return saved(tiny(), max_tokens=5, ignore_eos=True)


def test_every_shape_of_input_gives_the_same_rows(uri):
    pyfunc = mlflow.pyfunc.load_model(uri)
    expected = pyfunc.predict(pd.DataFrame({"prompt": ["a", "b"]}))
    pd.testing.assert_frame_equal(pyfunc.predict({"prompt": ["a", "b"]}), expected)
    with stoker.load_model(uri) as model:
        records = [{"prompt": "a"}, {"prompt": "b"}]
        for data in (["a", "b"], pd.Series(["a", "b"]), {"prompt": ["a", "b"]}, records):
            pd.testing.assert_frame_equal(model.predict(data), expected)
        pd.testing.assert_frame_equal(model.predict("a"), expected[:1])
        with pytest.raises(stoker.InputError, match="needs a column named 'prompt'"):
            model.predict(pd.DataFrame({"question": ["a"]}))
        with pytest.raises(stoker.InputError, match="Did you mean 'max_tokens'"):
            model.predict("a", {"max_new_tokens": 3})


def test_params_do_not_leak_between_calls(uri):
    model = mlflow.pyfunc.load_model(uri)
    assert model.predict({"prompt": "a"}, params={"max_tokens": 3}).completion_tokens[0] == 3
    assert model.predict({"prompt": "a"}).completion_tokens[0] == 5


def test_model_config_beats_the_environment_which_beats_the_log(saved, tiny, monkeypatch):
    monkeypatch.setenv("STOKER_MAX_CONTEXT", "100")
    monkeypatch.setenv("STOKER_MAX_SEQUENCES", "3")
    uri = saved(tiny(), max_context=50, max_sequences=2, max_batch_tokens=9)
    plan = (
        mlflow.pyfunc.load_model(uri, model_config={"max_context": 200})
        .unwrap_python_model()
        .model.plan
    )
    assert (plan.max_context, plan.max_sequences, plan.max_batch_tokens) == (200, 3, 9)


def test_a_logged_device_that_is_absent_is_named_and_can_be_overridden(saved, tiny):
    uri = saved(tiny(), device_map="cuda:63")
    with pytest.raises(stoker.SettingsError, match=r"cuda:63.*'cpu'"):
        mlflow.pyfunc.load_model(uri)
    model = mlflow.pyfunc.load_model(uri, model_config={"device_map": "cpu"})
    assert model.predict({"prompt": "a"}, params={"max_tokens": 1}).error[0] is None


def test_max_memory_is_obeyed_at_load(uri):
    with pytest.raises(stoker.DoesNotFitError, match="Does not fit, by"):
        mlflow.pyfunc.load_model(uri, model_config={"max_memory": "1MiB"})


def test_on_error_raise_names_the_row(uri):
    with (
        stoker.load_model(uri, on_error="raise") as model,
        pytest.raises(stoker.InputError, match="Row x: "),
    ):
        model.predict(pd.Series(["a", None], index=["w", "x"]))


def test_truncation_is_counted(uri, logs):
    with stoker.load_model(uri, truncation="left", max_context=40) as model:
        assert model.predict(["a" * 99, "b", "c" * 9999]).prompt_tokens.tolist() == [35, 20, 35]
    assert sum("2 row(s) were truncated" in message for message in logs) == 1


def test_leaving_a_stream_stops_its_work(uri):
    with stoker.load_model(uri) as model:
        chunks = model.predict_stream("a", LONG)
        next(chunks)
        chunks.close()
        wait_until(lambda: usage_of(model)["running"] == 0)
        assert usage_of(model)["steps"] < 400


def test_a_timeout_stops_the_work(uri):
    with stoker.load_model(uri, timeout=0.2) as model:
        with pytest.raises(stoker.DeadlineError, match=r"timeout of 0\.2 s"):
            model.predict(list(map(str, range(2000))), LONG)
        wait_until(lambda: usage_of(model)["running"] + usage_of(model)["waiting"] == 0)
        assert usage_of(model)["step_rows"] < 100_000


def test_a_small_call_passes_a_large_frame_and_closing_ends_the_frame(uri):
    model, errors = stoker.load_model(uri), []

    def score_frame():
        with pytest.raises(stoker.ClosedError) as caught:
            model.predict([str(n) for n in range(10_000)], LONG)
        errors.append(caught)

    (thread := threading.Thread(target=score_frame)).start()
    wait_until(lambda: usage_of(model)["waiting"] > 1000)
    assert model.predict("small").completion_tokens[0] == 5
    assert usage_of(model)["waiting"] > 1000
    model.close()
    thread.join()
    assert errors
    with pytest.raises(stoker.ClosedError):
        model.predict("a")


@pytest.mark.parametrize("how", ["close", "drop", "drop pyfunc"])
def test_the_thread_and_the_weights_go_with_the_model(uri, how):
    before = set(threading.enumerate())
    outer = mlflow.pyfunc.load_model(uri) if "pyfunc" in how else stoker.load_model(uri)
    model = outer.unwrap_python_model().model if "pyfunc" in how else outer
    model.predict("a")
    weights = weakref.ref(runner_of(model).graph.graph.nodes[-1].op.matrices[0])
    (thread,) = [t for t in set(threading.enumerate()) - before if t.name.startswith("stoker")]
    if how == "close":
        model.close()
    else:
        del model, outer
        gc.collect()
        gc.collect()
    assert not thread.is_alive()
    assert weights() is None


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_told_rather_than_left_waiting(uri):
    def child():
        with pytest.raises(stoker.ClosedError, match="forked"):
            model.predict("a")
        with pytest.raises(stoker.ClosedError, match="forked"):
            next(model.predict_stream("a"))
        model.close()  # which must leave the parent's model as it is

    with stoker.load_model(uri) as model:
        (process := multiprocessing.get_context("fork").Process(target=child)).start()
        process.join(60)
        assert process.exitcode == 0
        assert model.predict("a").error[0] is None


@pytest.mark.parametrize("terminal", [True, False])
def test_a_long_frame_shows_progress_only_in_a_terminal(uri, monkeypatch, terminal):
    with stoker.load_model(uri) as model:
        screen = io.StringIO()
        screen.isatty = lambda: terminal
        monkeypatch.setattr(sys, "stderr", screen)
        monkeypatch.setattr(package_logs, "PROGRESS_DELAY", 0)
        model.predict(["a"] * 20)
    assert ("20/20" in screen.getvalue()) == terminal
