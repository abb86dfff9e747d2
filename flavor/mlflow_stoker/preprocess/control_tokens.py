"""Keeps users' text from becoming the tokens by which a chat template marks turns and calls.

A chat is rendered a second time, with the brackets in users' text replaced by placeholders. Only
the control tokens of that rendering are the template's own. transformers' `sanitize_control_tokens`
gives the same tokens for a whole one in a message, but lets through one in a dict's key, or one
that the template joins from two parts.
"""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, groupby
from typing import Any

from tokenizers import Tokenizer

from ..template import Composed
from .chat_template import try_rendering
from .tokenizer import encode_texts

Turns = list[dict[str, Any]]

_BRACKETED = re.compile(r"[^\w\s].*[^\w\s]")
# Written for a template that knows no tools.
_TOOL_TAGS = "<tools></tools><tool_call></tool_call><tool_response></tool_response>"
_PLACEHOLDERS = [chr(code) for code in range(0xA400, 0xA440)]  # rare, printable and without case
_SYSTEM, _USER, _ANSWER = ({"role": r, "content": "a"} for r in ("system", "user", "assistant"))


@dataclass(frozen=True)
class Rendered:
    """A prompt in which each placeholder stands for a character of users' text."""

    text: str
    placeholders: Mapping[int, str] = field(default_factory=dict)

    def restored(self, text: str) -> str:
        return text.translate(self.placeholders) if self.placeholders else text


class ControlTokens:
    """The special tokens, and any other bracketed token that the chat template writes."""

    def __init__(self, tokenizer: Any, backend: Tokenizer) -> None:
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
        self._found = _any_of(self._texts.values()).findall
        self._tags = _any_of(  # such as those around reasoning, which a model writes itself
            text for id, text in self._texts.items() if not (added[id].special or text in asking)
        )
        bracketed = {text for text in self._texts.values() if _BRACKETED.fullmatch(text)}
        others = set(self._texts.values()) - bracketed
        self._marks = {"|", *chain.from_iterable((text[0], text[-1]) for text in bracketed)}
        self._masked = sorted(self._marks | {text[0] for text in others})
        self._unbracketed = others

    def render(
        self, template: Callable[..., str], turns: Turns, options: dict[str, Any]
    ) -> Rendered:
        plain = template(turns, **options)
        if options.get("continue_final_message") and turns[-1]["role"] == "assistant":
            turns = [*turns[:-1], turns[-1] | {"content": self._prefill(turns[-1].get("content"))}]
        unused = chain((each for each in _PLACEHOLDERS if each not in plain), _PLACEHOLDERS)
        stands_for = dict(zip(self._masked, unused, strict=False))
        masked = self._mask([turns, options], stands_for)
        if masked == [turns, options]:
            return Rendered(plain)
        text = template(masked[0], **masked[1])
        if self._found(text) == self._found(plain):
            return Rendered(plain)
        for placeholder in stands_for.values():  # a template may write JSON as ASCII
            text = text.replace(json.dumps(placeholder)[1:-1], placeholder)
        return Rendered(text, {ord(each): mark for mark, each in stands_for.items()})

    def encode(self, rendered: Rendered, *, special: bool) -> list[int]:
        """A normalizer, or the vocabulary itself, can also make a control token of other text."""
        text = rendered.restored(rendered.text)
        ids = encode_texts(self._backend, [text], special=special)[0].ids
        found = Counter(map(self._texts.__getitem__, filter(self._texts.__contains__, ids)))
        if found <= Counter(self._found(rendered.text)):
            return ids
        (encoding,) = encode_texts(self._backend, [text], special=special, offsets=True)
        tokens: list[int] = []
        spelt: dict[str, list[int]] = {}
        for id, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            own, span = self._texts.get(id, ""), text[start:end]
            if not span or own in rendered.text[start:end]:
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
        """As it is spelt after other text, where SentencePiece adds no space of its own."""
        before, both, alone = (self._bare.encode(each).ids for each in ("\n", f"\n{text}", text))
        ids = both[len(before) :] if both[: len(before)] == before else alone
        if len(text) > 1 and not self._texts.keys().isdisjoint(ids):
            return [id for character in text for id in self._as_text(character)]
        return ids

    @cached_property
    def _bare(self) -> Tokenizer:
        """The same vocabulary, without the added tokens."""
        bare = Tokenizer(self._backend.model)
        bare.normalizer, bare.pre_tokenizer = self._backend.normalizer, self._backend.pre_tokenizer
        return bare


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """The longest that matches. As a tree, the pattern is as quick for a thousand as for ten."""

    def tree(rests: list[str]) -> str:
        groups = groupby(filter(None, rests), key=lambda rest: rest[0])
        ways = [re.escape(first) + tree([rest[1:] for rest in group]) for first, group in groups]
        return f"(?:{'|'.join(ways)}){'?' * ('' in rests)}" if ways else ""

    return re.compile(f"({tree(sorted(texts)) or '(?!)'})")
