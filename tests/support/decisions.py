"""Questions of each type, and what transformers' decision pipeline answers to them."""

import json

import pytest
import transformers

# As under `make test-floors`. Decisions, and images in a prompt, need that release.
BEFORE_5_27 = tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 27)
QUESTIONS = {
    "refund": {"type": "noul", "instructions": "Is a refund requested?"},
    "tone": {
        "type": "choice",
        "instructions": "What is the tone?",
        "criteria": {"calm": "Polite", "very.angry": None, "né": {"as": "born"}},
    },
    "urgency": {"type": "score", "instructions": "How urgent?", "criteria": ["No", "Soon", "Now"]},
}
STATES = ["I was charged twice for my order, and want a refund.", "Thanks, it came today!"]
LABELS = {"noul": ["Y", "N"]}  # the tiny tokenizer has no token for "Yes"


def write_decision_config(folder, template=None, **declared):
    (folder / "decision.json").write_text(json.dumps({"labels": LABELS} | declared))
    if template:
        (folder / "decision_template.jinja").write_text(template)
    return folder


def pipelines_answers(source, states=STATES, questions=QUESTIONS):
    decide = transformers.pipeline("decision", model=str(source), dtype="float32", device="cpu")
    return [decide({"state": state, "questions": questions}) for state in states]


def close_to(expected):
    """Equal to these answers but for 0.001 in each number."""
    if isinstance(expected, list):
        return [close_to(each) for each in expected]
    if isinstance(expected, dict):
        return {name: close_to(value) for name, value in expected.items()}
    return pytest.approx(expected, abs=1e-3) if isinstance(expected, float) else expected


def as_rows(answers):
    return close_to([each | {"error": None} for each in answers])
