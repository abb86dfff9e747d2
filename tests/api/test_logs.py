"""Users' text in the log."""

import io
import logging

import numpy as np
import pytest

from mlflow_stoker.logs import VERBATIM, logger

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
