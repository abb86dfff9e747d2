"""Chat templates: what one does, found out by rendering short conversations; rendering so that
users' text stays text; and an encoder's input as a chat."""

from __future__ import annotations

import inspect
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import chain, groupby
from typing import TYPE_CHECKING, Any, NamedTuple

from tokenizers import Tokenizer

from ..errors import CheckpointError, InputError, describe
from ..template import Composed
from .tokenizer import encode_continuation, encode_text

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Message = dict[str, Any]

_MARK = "Qz7mark"  # text that no template has of its own
_SYSTEM, _USER, _ANSWER = ({"role": r, "content": "a"} for r in ("system", "user", "assistant"))

_BRACKETED = re.compile(r"[^\w\s].*[^\w\s]")
# Written for a template that knows no tools.
_TOOL_TAGS = "<tools></tools><tool_call></tool_call><tool_response></tool_response>"
_PLACEHOLDERS = [chr(code) for code in range(0xA400, 0xA440)]  # rare, printable and without case

_ROLES = {1: ("user",), 2: ("query", "document")}
# How sentence-transformers tells, where the checkpoint does not say, that a template takes a list
# of typed parts for a message's content.
_READS_PARTS = ("content[0]", ".type", "'type'", '"type"', "message.content[")
_ALWAYS_FLAT = ("apertus", "deepseek_v3", "gpt_oss", "minicpm3", "seed_oss")


def try_rendering(tokenizer: PreTrainedTokenizerBase, turns: list[Message], **options: Any) -> str:
    """The prompt, or nothing if the template refuses these turns or there is no template."""
    try:
        return tokenizer.apply_chat_template(turns, tokenize=False, **options)
    except Exception:  # a template can raise anything
        return ""


def reads_variable(tokenizer: PreTrainedTokenizerBase, variable: str) -> bool:
    """Whether a name is in the template, other than as an attribute or in quotes."""
    pattern = rf"""(?<![\w.'"]){re.escape(variable)}\b"""
    return bool(re.search(pattern, str(tokenizer.chat_template)))


def parse_template_kwargs(tokenizer: PreTrainedTokenizerBase, text: str) -> dict[str, Any]:
    """`chat_template_kwargs`, which may not reach the tokenizer's own arguments."""
    variables = json.loads(text)
    ours = {"messages", "self", *inspect.signature(tokenizer.apply_chat_template).parameters}
    if taken := sorted((ours - {"documents"}) & variables.keys()):
        raise InputError(
            f"`chat_template_kwargs` cannot set {taken[0]!r}, which is not one of the template's "
            "own variables."
        )
    return variables


def has_system_turn(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Some templates refuse a system message, and some leave it out without a word."""
    return _MARK in try_rendering(tokenizer, [_SYSTEM | {"content": _MARK}, _USER])


def keeps_later_system(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Whether system messages after the first turn all reach the prompt."""
    system = _SYSTEM | {"content": _MARK}
    turns = [system, system, _USER, _ANSWER, system, _USER]
    return try_rendering(tokenizer, turns).count(_MARK) >= 3


def shows_images_in_results(tokenizer: PreTrainedTokenizerBase) -> bool:
    def render(*parts: dict[str, str]) -> str:
        result = {"role": "tool", "content": [{"type": "text", "text": _MARK}, *parts]}
        return try_rendering(tokenizer, [_USER, _ANSWER, result])

    shown = render({"type": "image"})
    return _MARK in shown and shown != render() and not re.search(r"""['"]type['"]""", shown)


def find_answer_prefix(tokenizer: PreTrainedTokenizerBase) -> str:
    """The white space that the template puts between its prompt and an answer."""
    prompt = try_rendering(tokenizer, [_USER], add_generation_prompt=True)
    whole = try_rendering(tokenizer, [_USER, _ANSWER | {"content": _MARK}])
    between = whole.partition(_MARK)[0].removeprefix(prompt)
    return between if between.isspace() else ""


class EncoderChat:
    """An encoder's input put through its chat template, as sentence-transformers does it."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        model_type: str,
        format: str,
        options: Mapping[str, Any],
    ) -> None:
        if not (template := tokenizer.chat_template):
            raise CheckpointError(
                "The checkpoint's `modality_config` has `message`, and its tokenizer has no chat "
                "template. Add its chat_template.jinja to the folder."
            )
        self._tokenizer, self._options = tokenizer, options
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


class MaskedPrompt(NamedTuple):
    """A prompt in which each placeholder stands for a character of users' text."""

    text: str
    placeholders: Mapping[int, str] | None = None


class ControlTokens:
    """Keeps users' text from becoming the tokens by which a chat template marks turns and calls:
    the special tokens, and any other bracketed token that the template writes.

    A chat is rendered a second time, with the brackets in users' text replaced by placeholders.
    Only the control tokens of that rendering are the template's own. transformers'
    `sanitize_control_tokens` gives the same tokens for a whole one in a message, but lets through
    one in a dict's key, or one that the template joins from two parts.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, backend: Tokenizer) -> None:
        self._backend, self._unknown = backend, tokenizer.unk_token_id
        asking = "".join(try_rendering(tokenizer, turns) for turns in ([_USER], [_SYSTEM, _USER]))
        answering = try_rendering(tokenizer, [_USER, _ANSWER, _USER], add_generation_prompt=True)
        written = f"{tokenizer.chat_template} {asking} {answering} {_TOOL_TAGS}"
        added = backend.get_added_tokens_decoder()
        self._texts = {
            id: token.content
            for id, token in added.items()
            if token.content.strip()
            and (token.special or (_BRACKETED.match(token.content) and token.content in written))
        }
        self._found = any_of(self._texts.values()).findall
        self._tags = any_of(  # such as those around reasoning, which a model writes itself
            text for id, text in self._texts.items() if not (added[id].special or text in asking)
        )
        bracketed = {text for text in self._texts.values() if _BRACKETED.fullmatch(text)}
        self._unbracketed = set(self._texts.values()) - bracketed
        self._marks = {"|", *chain.from_iterable((text[0], text[-1]) for text in bracketed)}
        self._masked = sorted(self._marks | {text[0] for text in self._unbracketed})

    def render(
        self, template: Callable[..., str], turns: list[Message], options: dict[str, Any]
    ) -> MaskedPrompt:
        plain = template(turns, **options)
        if options.get("continue_final_message") and turns[-1]["role"] == "assistant":
            turns = [*turns[:-1], turns[-1] | {"content": self._prefill(turns[-1].get("content"))}]
        unused = chain((each for each in _PLACEHOLDERS if each not in plain), _PLACEHOLDERS)
        stands_for = dict(zip(self._masked, unused, strict=False))
        masked = self._mask([turns, options], stands_for)
        if masked == [turns, options]:
            return MaskedPrompt(plain)
        text = template(masked[0], **masked[1])
        if self._found(text) == self._found(plain):
            return MaskedPrompt(plain)
        for placeholder in stands_for.values():  # a template may write JSON as ASCII
            text = text.replace(json.dumps(placeholder)[1:-1], placeholder)
        return MaskedPrompt(text, {ord(each): mark for mark, each in stands_for.items()})

    def encode(self, rendered: MaskedPrompt, *, special: bool) -> list[int]:
        """A normalizer, or the vocabulary itself, can also make a control token of other text."""
        masked, placeholders = rendered
        text = masked.translate(placeholders) if placeholders else masked
        ids = encode_text(self._backend, text, special=special).ids
        found = Counter(map(self._texts.__getitem__, filter(self._texts.__contains__, ids)))
        if found <= Counter(self._found(masked)):
            return ids
        encoding = encode_text(self._backend, text, special=special, offsets=True)
        tokens: list[int] = []
        spelt: dict[str, list[int]] = {}
        for id, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            own, span = self._texts.get(id, ""), text[start:end]
            if not span or own in masked[start:end]:
                tokens.append(id)
            elif id == self._unknown and own not in span:
                tokens.append(id)  # the vocabulary lacks these characters
            else:
                tokens += spelt.get(span) or spelt.setdefault(span, self._as_text(span))
        return tokens

    def _prefill(self, content: Any) -> Any:
        """An answer that the model is to go on with may hold the tags that it would write."""
        if not isinstance(content, str):
            return content
        parts = self._tags.split(content)
        return Composed([(part, at % 2 == 0) for at, part in enumerate(parts)])

    def _mask(self, value: Any, stands_for: Mapping[str, str]) -> Any:
        if isinstance(value, Composed):
            return "".join(self._mask(t, stands_for) if data else t for t, data in value.parts)
        if isinstance(value, str):
            for text in self._unbracketed:
                value = value.replace(text, stands_for[text[0]] + text[1:])
            for mark in self._marks:
                value = value.replace(mark, stands_for[mark])
        elif isinstance(value, Mapping):
            return {self._mask(k, stands_for): self._mask(v, stands_for) for k, v in value.items()}
        elif isinstance(value, list | tuple):
            return [self._mask(item, stands_for) for item in value]
        return value

    def _as_text(self, text: str) -> list[int]:
        ids = encode_continuation(self._bare, text)
        if len(text) > 1 and not self._texts.keys().isdisjoint(ids):
            return [id for character in text for id in self._as_text(character)]
        return ids

    @cached_property
    def _bare(self) -> Tokenizer:
        """The same vocabulary, without the added tokens."""
        bare = Tokenizer(self._backend.model)
        bare.normalizer, bare.pre_tokenizer = self._backend.normalizer, self._backend.pre_tokenizer
        return bare


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """The longest that matches. As a tree, the pattern is as quick for a thousand as for ten."""

    def tree(rests: list[str]) -> str:
        groups = groupby(filter(None, rests), key=lambda rest: rest[0])
        ways = [re.escape(first) + tree([rest[1:] for rest in group]) for first, group in groups]
        return f"(?:{'|'.join(ways)}){'?' * ('' in rests)}" if ways else ""

    return re.compile(f"({tree(sorted(texts)) or '(?!)'})")
