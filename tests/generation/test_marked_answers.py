"""Tables, from models whose answers stand within markup."""

import mlflow_stoker as stoker
from tests.support.engine import running
from tests.support.reply_formats import FAMILIES
from tests.support.tiny import write_reciting


def test_a_table_gets_the_answer_alone_if_the_tags_around_it_would_vanish(tmp_path):
    family = FAMILIES["Gemma 4"]
    tokenizer, pieces = family.tokenizer(), ["<|channel>", "thought\nHm.", "<channel|>", "Four."]
    tokenizer.add_tokens(pieces[1::2])
    with running(write_reciting(tmp_path, tokenizer, pieces), "text-generation") as scorer:
        model = stoker.Model(scorer)
        assert model.predict("Go.").text[0] == "Four."
        assert "".join(chunk["text"] for chunk in model.predict_stream("Go.")) == "Four."
        row = model.predict("Go.", {"chat_template_kwargs": {}}).iloc[0]
    assert (row.reasoning, row.text) == ("Hm.", "Four.")


def test_choices_follow_the_markup_that_opens_an_answer(tmp_path):
    tokenizer = FAMILIES["Command A"].tokenizer()
    pieces = ["<|START_RESPONSE|>", "b", "<|END_RESPONSE|>"]
    with running(write_reciting(tmp_path, tokenizer, pieces), "text-generation") as scorer:
        row = stoker.Model(scorer).predict("Go.", {"choices": ["a", "b"]}).iloc[0]
    assert (row.text, row.completion_tokens) == ("b", len(pieces) + 1)
