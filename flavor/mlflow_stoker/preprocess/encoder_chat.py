"""An encoder's input put through its chat template, as sentence-transformers does it."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..errors import CheckpointError, InputError, describe

_ROLES = {1: ("user",), 2: ("query", "document")}
# How sentence-transformers tells, where the checkpoint does not say, that a template takes a list
# of typed parts for a message's content.
_READS_PARTS = ("content[0]", ".type", "'type'", '"type"', "message.content[")
_ALWAYS_FLAT = ("apertus", "deepseek_v3", "gpt_oss", "minicpm3", "seed_oss")


class EncoderChat:
    def __init__(
        self, tokenizer: Any, model_type: str, format: str, options: Mapping[str, Any]
    ) -> None:
        if not (template := tokenizer.chat_template):
            raise CheckpointError(
                "The checkpoint's `modality_config` has `message`, and its tokenizer has no chat "
                "template. Add its chat_template.jinja to the folder."
            )
        self._tokenizer = tokenizer
        self._options = options
        self._parts = format == "structured"
        if format == "auto" and model_type not in _ALWAYS_FLAT:
            self._parts = not isinstance(template, str) or any(s in template for s in _READS_PARTS)

    def render(self, texts: Sequence[str], prompt: str = "") -> str:
        """One text is the user's turn, two are a query and a document. A prompt is the system's."""
        turns = [("system", prompt)] * bool(prompt) + [*zip(_ROLES[len(texts)], texts, strict=True)]
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}] if self._parts else text}
            for role, text in turns
        ]
        try:
            return self._tokenizer.apply_chat_template(messages, tokenize=False, **self._options)
        except Exception as error:
            raise InputError(
                f"The model's chat template refused the input: {describe(error)}"
            ) from None

    def require_read(self, count: int, prompt: str) -> None:
        """Refuse a template that leaves out one of `count` texts: every row would score alike."""
        texts = ["one", "two"][:count]
        for index, role in enumerate(_ROLES[count]):
            changed = [*texts[:index], "three", *texts[index + 1 :]]
            try:
                if self.render(texts, prompt) != self.render(changed, prompt):
                    continue
                fault = f"The template leaves out a message with the role {role!r}."
            except InputError as error:
                fault = str(error)
            raise CheckpointError(
                "The checkpoint's `modality_config` has `message`, so its chat template must "
                f"render {' and '.join(_ROLES[count])} messages. {fault}"
            )
