"""Users' text in the log, and what a load prints."""

import io
import logging
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from click.testing import CliRunner
from tqdm import tqdm

import mlflow_stoker as stoker
from mlflow_stoker.cli import main
from mlflow_stoker.logs import VERBATIM, logger, phase, quiet_libraries, verbose
from tests.support.servers import wait_until

FORGED = "a\nERROR forged\r\x1b[2J\u2028\ud800"
ESCAPED = r"a\nERROR forged\r\x1b[2J\u2028\ud800"


@pytest.fixture
def written():
    logger.addHandler(handler := logging.StreamHandler(stream := io.StringIO()))
    yield lambda: stream.getvalue().splitlines()
    logger.removeHandler(handler)


@pytest.mark.parametrize("wrap", [str, ValueError, lambda text: [text], lambda text: {"k": text}])
def test_any_value_is_escaped_and_cut(written, wrap):
    logger.warning("Before %s after", wrap(FORGED))
    logger.warning("Before %s after", wrap("start" + "W" * 5_000_000 + "end"))
    escaped, cut = written()
    assert ESCAPED in escaped
    assert len(cut) < 1000
    assert all(words in cut for words in ("Before", "start", "characters cut", "end", "after"))


def test_so_are_a_message_without_values_and_the_errors_of_a_traceback(written):
    logger.warning(FORGED)
    try:
        try:
            raise ValueError(FORGED)
        except ValueError as error:
            raise KeyError("W" * 10**6) from error
    except KeyError:
        logger.exception("It failed.")
    lines = written()
    assert lines[:3] == [ESCAPED, "It failed.", "Traceback (most recent call last):"]
    assert f"ValueError: {ESCAPED}" in lines
    assert "    raise ValueError(FORGED)" in lines
    assert max(map(len, lines)) < 1000


def test_harmless_values_and_our_own_text_are_untouched(written):
    logger.warning("%d %.1f %r %s", np.int64(3), 0.25, "größe", "日本語 100%")
    logger.warning("%s", "a plan\nof two lines", extra=VERBATIM)
    assert written() == ["3 0.2 'größe' 日本語 100%", "a plan", "of two lines"]


@pytest.fixture
def theirs():
    """What transformers' handlers are given."""
    library, seen = logging.getLogger("transformers"), []
    handler = logging.Handler()
    handler.emit = lambda record: seen.append(record.getMessage())
    library.addHandler(handler)
    yield logging.getLogger("transformers.models.example"), seen
    library.removeHandler(handler)


def test_libraries_are_quiet_only_within_a_load_and_only_in_its_thread(theirs, capsys):
    library, seen = theirs
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        filters = list(warnings.filters)
        with quiet_libraries():
            library.warning("advice")
            library.error("a fault")
            warnings.warn("deprecated", stacklevel=1)
            list(tqdm(range(2), "their bar"))
            with ThreadPoolExecutor() as other:
                other.submit(library.warning, "the user's").result()
        library.warning("later")
        list(tqdm(range(2), "the user's bar"))
        assert (warned, warnings.filters) == ([], filters)
    assert seen == ["a fault", "the user's", "later"]
    printed = capsys.readouterr().err
    assert "their bar" not in printed and "the user's bar" in printed


def test_a_verbose_log_has_the_phases_and_what_libraries_say(theirs, written):
    library, seen = theirs
    with verbose(), phase("Reading"):
        library.warning("advice")
    assert seen == ["advice"]
    assert [line[:13] for line in written()] == ["Reading ...", "Reading: done"]
    assert not logger.isEnabledFor(logging.DEBUG)


def test_a_quiet_load_names_its_first_slow_phase(written, monkeypatch):
    with quiet_libraries():
        with phase("Fetching"):
            pass
        monkeypatch.setattr("mlflow_stoker.logs.SLOW_PHASE", 0)
        for what in ("Reading", "Packing"):
            with phase(what):
                wait_until(written)
                time.sleep(0.05)
    assert written() == ["Reading ..."]


def test_a_slow_phase_is_named_by_the_step_that_it_is_at(written, monkeypatch):
    monkeypatch.setattr("mlflow_stoker.logs.SLOW_PHASE", 0.5)
    with phase("Logging"):
        monkeypatch.setattr("mlflow_stoker.logs.SLOW_PHASE", 600)
        with phase("Quantizing"):
            wait_until(written)
    assert written() == ["Quantizing ..."]


def test_the_flag_shows_the_plan(saved, tiny, written, tmp_path):
    (source := tmp_path / "in.csv").write_text("text\nHello\n")
    command = ["score", saved(tiny("bert")), str(source), str(tmp_path / "out.csv"), "--verbose"]
    assert CliRunner().invoke(main, command).exit_code == 0
    assert all(words in str(written()) for words in ("Fits: ", "Planning: done in"))


def test_logging_a_model_prints_nothing_of_other_libraries(tiny, tmp_path, capfd, monkeypatch):
    monkeypatch.delenv("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR")
    source = tiny()
    capfd.readouterr()
    stoker.save_model(source, tmp_path / "model", extra_pip_requirements=["six"])
    assert [line for line in capfd.readouterr().err.splitlines() if "stoker: " not in line] == []
