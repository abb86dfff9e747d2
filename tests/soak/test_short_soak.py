"""Each part of `make soak`, in short."""

from unittest.mock import Mock

import jsonschema
import pytest

from tests.soak import fuzz_params, inputs, limits, scaling, traffic
from tests.soak.cycles import load_and_close
from tests.soak.fuzz import fuzz
from tests.soak.report import failures
from tests.support.processes import Forked
from tests.support.servers import stoker_serve


@pytest.fixture(scope="module")
def running(saved, tiny):
    with stoker_serve(saved(tiny(), max_tokens=4)) as running:
        yield running


def test_mixed_traffic_leaves_the_server_as_it_was(saved, fragile):
    with stoker_serve(saved(fragile, ignore_eos=True), *traffic.FLAGS) as running:
        assert failures(traffic.soak(running, 500, seconds=300)) == []


def test_loading_and_closing_leaves_nothing_behind(saved, tiny, tmp_path):
    """In a new process, where no other test's threads or garbage can come or go."""
    script = "raise SystemExit(failures(load_and_close(uri, 6)) or 0)"
    names = {"failures": failures, "load_and_close": load_and_close, "uri": saved(tiny())}
    status = Forked(exec, script, names, log=tmp_path / "log").wait()
    assert status == 0, (tmp_path / "log").read_text()[-1000:]


def test_schemathesis_gets_no_500(running):
    found = fuzz(running, "generation", 20, phases="fuzzing")
    assert found.holds, found.figure


def test_fuzzed_schemas_regexes_and_templates_raise_only_our_errors(tmp_path):
    outcomes = fuzz_params.run_on_tiny_models(0, 250, tmp_path)
    assert outcomes["answered"] > 20 and outcomes["refused"] > 20


def test_every_field_that_can_grow_is_scaled():
    groups = {(subject, field): found for subject, field, found, _ in scaling.requests_of(Mock())}
    for subject, field in [("/v1/responses", "input"), ("text-generation", "choices")]:
        assert all(each.make(3) != each.make(30) for each in groups[subject, field])
    for route in inputs.distinct_routes():
        schema = inputs.Schema(route.request)
        for field, part in schema.root["properties"].items():
            forms = (form for form in schema.forms(part) if not {"enum", "const"} & form.keys())
            grows = any(form["type"] in ("string", "array", "integer") for form in forms)
            assert groups.get((route.path, field)) or not grows or field in ("model", "file")


@pytest.mark.slow
def test_every_field_is_taken_at_its_usual_size(tmp_path):
    with scaling.serving(scaling.write_models(tmp_path)) as running:
        assert failures(scaling.findings(running, usual_only=True)) == []


@pytest.mark.parametrize("name", limits.PAST_A_LIMIT)
def test_input_past_a_limit_is_refused_cheaply(running, name):
    """A busy host inflates even processor time, so the best of three tries counts."""
    for _ in range(3):
        if (found := limits.refusal(running, name, by_clock=False)).holds:
            return
    pytest.fail(str(found))


@pytest.mark.parametrize(
    ("fields", "valid"),
    [
        ({"prompt": [[5, 6], "a"], "stop": "x", "n": None, "user": "u", "echo": False}, True),
        ({"json_schema": {"enum": [1]}, "logit_bias": {"5": 1}, "logprobs": 20}, True),
        ({"temperature": 1e30, "top_k": 2, "repetition_penalty": 1e-30}, True),
        ({"repetition_penalty": 1e-60}, False),
        ({"temperature": 1e60}, False),
        ({"prompt": 5}, False),
        ({"echo": True, "max_tokens": 0}, True),
        ({"suffix": "a"}, False),
        ({"n": 129}, False),
        ({"top_k": -1, "top_p": 0}, True),
        ({"top_k": -2}, False),
        ({"logprobs": 21}, False),
        ({"logit_bias": {"a": 1}}, False),
        ({"stop": ["x"] * 65}, False),
        ({"other": 1}, False),
    ],
)
def test_the_description_and_the_server_agree(running, fields, valid):
    description, body = running.call("/openapi.json")[1], {"prompt": "a"} | fields
    content = description["paths"]["/v1/completions"]["post"]["requestBody"]["content"]
    schema = content["application/json"]["schema"] | {"components": description["components"]}
    assert jsonschema.Draft202012Validator(schema).is_valid(body) == valid
    assert running.call("/v1/completions", body)[0] == (200 if valid else 400)
