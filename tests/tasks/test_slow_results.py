"""A call's timeout also covers the making of a row's result."""

import time

import pytest

import mlflow_stoker as stoker
from mlflow_stoker.tasks import entities
from tests.support.engine import running
from tests.support.words import write_encoder


def test_grouping_entities_stops_at_the_deadline(tmp_path, monkeypatch):
    def slowly(words):
        time.sleep(0.1)
        return words

    monkeypatch.setattr(entities, "_group_words", slowly)
    source = write_encoder(tmp_path, "token-classification")
    with (
        running(source, "token-classification", timeout=0.5) as scorer,
        pytest.raises(stoker.DeadlineError),
    ):
        stoker.Model(scorer).predict("the man is in Rome " * 100)
