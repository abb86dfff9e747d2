"""Which texts each kind of grammar lets through."""

import itertools
import json
import time

import numpy as np
import pytest

from mlflow_stoker.errors import InputError
from mlflow_stoker.generation.grammar import Grammars, choice_grammar, regex_grammar, schema_grammar
from tests.support.tiny import VOCABULARY, byte_tokenizer

TOKENIZER = byte_tokenizer()
GRAMMARS = Grammars(TOKENIZER.backend_tokenizer, VOCABULARY, [TOKENIZER.eos_token_id])


def allows(grammar, text):
    tokens = [*TOKENIZER.encode(text, add_special_tokens=False), TOKENIZER.eos_token_id]
    constraint = GRAMMARS.constraint(grammar)
    masks = (np.unpackbits(constraint(tokens[:n]), bitorder="little") for n in range(len(tokens)))
    return all(mask[token] for mask, token in zip(masks, tokens, strict=True))


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"\d{2}/\d{2}", "12/31", "12/3"),
        (r"^(yes|no)$", "no", "nope"),
        (r"\d+", "42", "४२"),
        ('a\n"\\\\ \\/猫', 'a\n"\\ /猫', "a"),
        (r"(?i)[a-c]*", "", "d"),
        (r"[\w.]+@\w+\.com", "a.b@c.com", "a@b.org"),
    ],
)
def test_a_regex_covers_the_whole_output(pattern, good, bad):
    assert allows(regex_grammar(pattern), good)
    assert not allows(regex_grammar(pattern), bad)


@pytest.mark.parametrize("pattern", ["(", r"(a)\1", "(?=a)b", "a\\", "\ud800"])
def test_a_regex_that_cannot_be_enforced_is_named(pattern):
    with pytest.raises(InputError, match="`regex`"):
        regex_grammar(pattern)


def test_choices_are_taken_literally():
    choices = ["a", "a.b", 'say "x"\n', "🦊\\", "\x7f", " b|c"]
    assert all(allows(choice_grammar(choices), choice) for choice in choices)
    assert not any(allows(choice_grammar(choices), text) for text in ("", "axb", "c", "aa"))


def chain(links):
    parts = {
        str(at): {"type": "object", "properties": {"next": {"$ref": f"#/$defs/{at + 1}"}}}
        for at in range(links)
    }
    schema = {"$ref": "#/$defs/0", "$defs": parts | {str(links): {"type": "integer"}}}
    return schema_grammar(json.dumps(schema))


def test_a_chain_of_references_is_enforced_or_refused_and_ends_no_process():
    assert allows(chain(100), '{"next": {}}')
    with pytest.raises(InputError, match="nested past the limit"):
        GRAMMARS.constraint(chain(1000))
    with pytest.raises(InputError, match="nested past the limit"):
        GRAMMARS.constraint(chain(1000).replace("start:", "start: <[1]> rest\nrest:"))


@pytest.mark.parametrize("pattern", ["a?" * 49_000, "((a{999}){999}){999}"], ids=["run", "counts"])
def test_a_costly_regex_is_refused_before_the_engine_sees_it(pattern):
    with pytest.raises(InputError, match=r"cannot be enforced.*(limit|too many)"):
        GRAMMARS.constraint(regex_grammar(pattern))


def test_rows_stop_together_once_their_masks_hold_up_the_engine(monkeypatch):
    rows = [GRAMMARS.constraint(regex_grammar("x+")) for _ in range(3)]
    with monkeypatch.context() as slowly:
        slowly.setattr(time, "thread_time", itertools.count(step=0.3).__next__)
        rows[0]([])
    for row in rows:
        with pytest.raises(InputError, match="limit of 20 ms"):
            row([])
    assert allows(regex_grammar("x+"), "xx")
