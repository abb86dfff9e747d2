"""One chat model that has every family's tokens, and takes the chat template of a test's family."""

import pytest

from tests.support.engine import running
from tests.support.reply_formats import FAMILIES
from tests.support.tiny import byte_tokenizer, write_reciting


@pytest.fixture(scope="module")
def scorer(tmp_path_factory):
    tokenizer = byte_tokenizer()
    for family in FAMILIES.values():
        family.add_tokens(tokenizer)
    folder = write_reciting(tmp_path_factory.mktemp("formats"), tokenizer, ["a"])
    with running(folder, "llm/v1/chat") as scorer:
        yield scorer


@pytest.fixture
def tokenizer(scorer, family, monkeypatch):
    tokenizer = scorer.task.services.generator.renderer.tokenizer
    monkeypatch.setattr(tokenizer, "chat_template", family.template)
    return tokenizer
