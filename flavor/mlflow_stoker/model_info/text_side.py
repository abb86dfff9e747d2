"""What it takes to use a model of images and text for text alone."""

from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES as IMAGE_TEXT,
)

__all__ = ["IMAGE_TEXT", "adopt_template", "text_prefix"]

_MARK = "Qz7mark"  # text that no template has of its own
_INTO_PARTS = """\
{% set parted = namespace(turns=[]) %}
{% for turn in messages %}
{% set parts = [{"type": "text", "text": turn.content}] %}
{% set turn = dict(turn, content=parts) if turn.content is string else turn %}
{% set parted.turns = parted.turns + [turn] %}
{% endfor %}
{% set messages = parted.turns %}
"""


def text_prefix(model: PreTrainedModel) -> str:
    """What the names of its language model's modules start with. Empty if it has no other."""
    if model.config.model_type not in IMAGE_TEXT:
        return ""
    decoder = model.get_decoder()
    name = next((name for name, module in model.named_modules() if module is decoder), "")
    return name and f"{name}."


def adopt_template(tokenizer: PreTrainedTokenizerBase, processors: str | None) -> None:
    """Gives the tokenizer a chat template that takes plain text. A processor's may take only
    lists of parts, and then leaves a string out of the prompt without a word."""
    template = tokenizer.chat_template = processors or tokenizer.chat_template
    parts = [{"type": "text", "text": _MARK}]
    if isinstance(template, str) and not _shows(tokenizer, _MARK) and _shows(tokenizer, parts):
        tokenizer.chat_template = _INTO_PARTS + template


def _shows(tokenizer: PreTrainedTokenizerBase, content: Any) -> bool:
    try:
        turns = [{"role": "user", "content": content}]
        return _MARK in tokenizer.apply_chat_template(turns, tokenize=False)
    except Exception:  # a template can raise anything
        return False
