"""What a chat template does, found out by rendering short conversations."""

import inspect
import json
import re
from typing import Any

from ..errors import InputError

_MARK = "Qz7mark"  # text that no template has of its own
_QUESTION = {"role": "user", "content": "a"}


def try_rendering(tokenizer: Any, turns: list[dict[str, Any]], **options: Any) -> str:
    """The prompt, or nothing if the template refuses these turns or there is no template."""
    try:
        return tokenizer.apply_chat_template(turns, tokenize=False, **options)
    except Exception:  # a template can raise anything
        return ""


def reads(tokenizer: Any, variable: str) -> bool:
    """Whether a name is in the template, other than as an attribute or in quotes."""
    return bool(
        re.search(rf"""(?<![\w.'"]){re.escape(variable)}\b""", str(tokenizer.chat_template))
    )


def variables_of(tokenizer: Any, text: str) -> dict[str, Any]:
    """`chat_template_kwargs`, which may not reach the tokenizer's own arguments."""
    variables = json.loads(text)
    ours = {"messages", "self", *inspect.signature(tokenizer.apply_chat_template).parameters}
    if taken := sorted((ours - {"documents"}) & variables.keys()):
        raise InputError(
            f"`chat_template_kwargs` cannot set {taken[0]!r}, which is not one of the template's "
            "own variables."
        )
    return variables


def has_system_turn(tokenizer: Any) -> bool:
    """Some templates refuse a system message, and some leave it out without a word."""
    return _MARK in try_rendering(tokenizer, [{"role": "system", "content": _MARK}, _QUESTION])


def keeps_later_system(tokenizer: Any) -> bool:
    """Whether system messages after the first turn all reach the prompt."""
    system, answer = {"role": "system", "content": _MARK}, {"role": "assistant", "content": "a"}
    turns = [system, system, _QUESTION, answer, system, _QUESTION]
    return try_rendering(tokenizer, turns).count(_MARK) >= 3


def shows_images_in_results(tokenizer: Any) -> bool:
    def rendered(*parts: dict[str, str]) -> str:
        result = {"role": "tool", "content": [{"type": "text", "text": _MARK}, *parts]}
        return try_rendering(tokenizer, [_QUESTION, {"role": "assistant", "content": "a"}, result])

    shown = rendered({"type": "image"})
    return _MARK in shown and shown != rendered() and not re.search(r"""['"]type['"]""", shown)


def before_answer(tokenizer: Any) -> str:
    """The white space that the template puts between its prompt and an answer."""
    prompt = try_rendering(tokenizer, [_QUESTION], add_generation_prompt=True)
    whole = try_rendering(tokenizer, [_QUESTION, {"role": "assistant", "content": _MARK}])
    between = whole.partition(_MARK)[0].removeprefix(prompt)
    return between if between.isspace() else ""
