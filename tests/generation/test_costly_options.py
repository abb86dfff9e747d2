"""Options that would cost the other callers of a server far more than their tokens do."""

import json

import pytest

from mlflow_stoker.errors import InputError
from mlflow_stoker.generation.detokenizer import StopStrings
from mlflow_stoker.generation.grammar import schema_grammar
from mlflow_stoker.generation.tool_grammar import CallGrammar
from mlflow_stoker.protocols.openai.completions import CompletionRequest


def test_text_that_is_held_for_a_stop_is_not_searched_again_for_each_token():
    compared = []

    class Stop(str):
        def startswith(self, text):
            compared.append(text)
            return super().startswith(text)

    stops = StopStrings([Stop("ab".ljust(1024, "x")), Stop("a" * 1023 + "b")])
    assert "".join(stops.push("a") for _ in range(2000)) == "a" * 977
    assert len(compared) <= 4 * 2000


def test_a_schema_that_would_fail_slowly_in_each_row_is_refused_once():
    wide = {"type": "object", "properties": {f"k{n}": {"type": "string"} for n in range(501)}}
    with pytest.raises(InputError, match="500 optional properties"):
        schema_grammar(json.dumps({"type": "array", "items": wide}))
    with pytest.raises(InputError, match="500 optional properties"):
        CallGrammar({"f": wide}, {}).reply((), None, ("", ""))
    assert "k500" in schema_grammar(json.dumps(wide | {"required": ["k250"]}))


def test_a_flood_of_mistakes_is_counted_and_not_listed():
    with pytest.raises(InputError, match="20,000 fields, or items in them, are unknown or invalid"):
        CompletionRequest.parse({"prompt": "a", "logit_bias": dict.fromkeys(range(20_000), "x")})
