"""Finds a model's `ReplyFormat`: known reasoning and known calls are rendered through its chat
template, the markup around them is cut out, and the result must read those calls back."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product
from os.path import commonprefix
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from ...preprocess.chat_template import any_of, try_rendering
from .parser import REASONING_FIELDS, FormatParser
from .reply_format import (
    ANY_WORD,
    JSON_CALLS,
    JSON_CLOSINGS,
    JSON_OPENINGS,
    CallFormat,
    Parameters,
    ReplyFormat,
    Thinking,
    atoms,
    first_atom,
)
from .scanner import parse_json
from .schemas import json_type

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Words that no template has of its own.
_ASKED, _REASONING, _ANSWER = "Qz7asked", "Qz7reason", "Qz7answer"
_NAMES, _IDS, _KEYS = ("qz7one", "qz7two"), ("Qz7idaaaa", "Qz7idbbbb"), ("qz7a", "qz7b")
_VALUES = ("Qz7text", 7531, 75.5, True, [7531], {"qz7c": 7531}, None)
_ARGUMENTS = {_KEYS[0]: "é, ☃", _KEYS[1]: [7531, {"qz7c": True}]}
_EMPTY: tuple[dict[str, Any], ...] = ({}, {"content": ""}, {"content": None})
_SCHEMA = {
    "type": "object",
    "properties": {k: {"type": json_type(v), "description": "a"} for k, v in _ARGUMENTS.items()},
    "required": [],
}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "a", "parameters": _SCHEMA}}
    for name in _NAMES
]

# For templates that never write reasoning or calls, the vocabulary says what the model does.
_KNOWN_REASONING = (
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<seed:think>", "</seed:think>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<|channel>thought", "<channel|>"),
)
_KEYWORDS = Parameters("", (("string", "="),), comma=", ", brackets="()", quote='"')
_KNOWN_CALLS = CallFormat("<|tool_call_start|>[", "", "]<|tool_call_end|>", ", ", _KEYWORDS)

# A model of channels writes headers that its template does not, so they cannot be cut from it.
_NEXT = "<|end|><|start|>assistant"
_CHANNELS = ReplyFormat(
    reasoning=("<|channel|>analysis<|message|>", _NEXT),
    answer=("<|channel|>final<|message|>", ""),
    calls=tuple(
        CallFormat(*form)
        for channel in ("<|channel|>commentary", "<|channel|>analysis")
        for kind in (" <|constrain|>json", " json", " code", "")
        for form in (
            (f"{channel} to=functions.", f"{kind}<|message|>"),
            (" to=functions.", f"{channel}{kind}<|message|>"),
            (f"{channel} to=functions.", f"{channel}{kind}<|message|>"),
        )
    ),
    in_messages=True,
    headers=(
        "<|start|>assistant",
        "<|channel|>commentary<|message|>",
        "<|channel|>final <|constrain|>json<|message|>",
    ),
    turn_ends=("<|return|>", "<|call|>"),
)

# How a template takes a call: whether the id names it, how its arguments are written, and the
# message's empty content.
_Variant = tuple[bool, Callable[..., object], dict[str, Any]]

_known: WeakKeyDictionary[PreTrainedTokenizerBase, tuple[object, ReplyFormat]] = WeakKeyDictionary()


def detect_format(tokenizer: PreTrainedTokenizerBase) -> ReplyFormat:
    source = tokenizer.chat_template, getattr(tokenizer, "response_template", None)
    if tokenizer not in _known or _known[tokenizer][0] != source:
        _known[tokenizer] = source, _Probe(tokenizer).format()
    return _known[tokenizer][1]


def end_tokens(tokenizer: PreTrainedTokenizerBase) -> dict[int, str]:
    """The tokens that end an answer or a turn of calls, and the tokenizer's own end of text."""
    added = tokenizer.get_added_vocab()
    ends = {added[text]: text for text in detect_format(tokenizer).turn_ends if text in added}
    if tokenizer.eos_token_id is not None:
        ends[tokenizer.eos_token_id] = tokenizer.eos_token
    return ends


class _Probe:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self._added = {t.content: t.special for t in tokenizer.added_tokens_decoder.values()}
        self._declared = getattr(tokenizer, "response_template", None) or None
        self._options: dict[str, Any] = {"enable_thinking": True, "thinking": True, "tools": _TOOLS}
        if not self._render():
            del self._options["tools"]
        self._prompt = self._render(add_generation_prompt=True)
        self._plain = self._render({"content": _ANSWER})
        variants: Iterable[_Variant] = product((False, True), (dict, json.dumps), _EMPTY)
        self._variant = next(filter(self._shows_calls, variants), None)
        self._tags: tuple[str, str] | None = None  # of the reasoning

    def _shows_calls(self, variant: _Variant) -> bool:
        """A template that expects JSON would print an object as Python does."""
        rendered = self._render_calls(_ARGUMENTS, variant=variant)
        return bool(_cut(rendered, _NAMES[0], _KEYS[0], "7531")) and f"'{_KEYS[0]}'" not in rendered

    def format(self) -> ReplyFormat:
        key, answered, called = self._render_reasoning()
        if all(tag in str(self._tokenizer.chat_template) for tag in ("<|channel|>", "<|message|>")):
            format, self._tags = _CHANNELS, _CHANNELS.reasoning
        else:
            self._tags = tags = self._find_reasoning_tags(answered, called)
            format = ReplyFormat(tags, self._find_answer_marks())
            if tags and self._in_messages(tags):
                format = replace(format, in_messages=True, headers=tags[1:])
            format = self._add_calls(format)
        if self._declared and self._restates(format, self._declared["fields"].keys()):
            self._declared = None
        markup = [*(format.reasoning or ()), *format.answer, *format.headers, str(self._declared)]
        markup += [text for form in format.calls for text in (*form.inner_markup, form.end)]
        text = " ".join([*markup, *JSON_OPENINGS, *JSON_CLOSINGS])
        text += re.sub(r"\\+(?=\W)", "", text)  # a response template's patterns escape their tags
        tokens = sorted({*self._tokens_in(text)}, key=lambda token: (-len(token), token))
        return replace(
            format,
            tokens=tuple(tokens),
            special=tuple(filter(self._added.get, tokens)),
            reasoning_key=key,
            ids_name_calls=bool(self._variant and self._variant[0]),
            arguments_as_text=bool(self._variant and self._variant[1] is not dict),
            response_template=self._response_template(),
        )

    def _render(self, *replies: dict[str, Any], **options: Any) -> str:
        """What follows the question."""
        turns = [{"role": "user", "content": _ASKED}]
        turns += [{"role": "assistant", **reply} for reply in replies]
        whole = try_rendering(self._tokenizer, turns, **self._options | options)
        return "".join(whole.partition(_ASKED)[1:])

    def _render_calls(
        self, *arguments: Any, variant: _Variant | None = None, reasoning_key: str = ""
    ) -> str:
        if not (variant := variant or self._variant):
            return ""
        by_id, written, content = variant
        calls = [
            {
                "id": f"functions.{_NAMES[at]}:{at}" if by_id else _IDS[at],
                "type": "function",
                "function": {"name": _NAMES[at], "arguments": written(each)},
            }
            for at, each in enumerate(arguments)
        ]
        more = {reasoning_key: _REASONING} if reasoning_key else {}
        rendered = self._render({"tool_calls": calls, **content, **more})
        return re.sub("|".join(_IDS), ANY_WORD, rendered)

    def _render_reasoning(self) -> tuple[str, str, str]:
        """The key for reasoning, and an answer and a call that have some, where they show it."""
        for key in REASONING_FIELDS:
            answered = self._render({"content": _ANSWER, key: _REASONING})
            called = self._render_calls(_ARGUMENTS, reasoning_key=key)
            answered, called = (text if _REASONING in text else "" for text in (answered, called))
            if answered or called:
                return key, answered, called
        return "", "", ""

    def _declared_tags(self, *names: str) -> tuple[str, str] | None:
        for field in filter(None, map((self._declared or {}).get("fields", {}).get, names)):
            if all(isinstance(field.get(end), str) for end in ("open", "close")):
                return field["open"].strip(), field["close"].strip()
        return None

    def _find_reasoning_tags(self, answered: str, called: str) -> tuple[str, str] | None:
        if tags := self._declared_tags(*REASONING_FIELDS):
            return tags
        before, _, after = (answered or called).partition(_REASONING)
        to_answer = _between(answered, _REASONING, _ANSWER)
        to_call = _between(called, _REASONING, _NAMES[0])
        if not (to_answer or to_call).strip():
            known = f"{self._tokenizer.chat_template} {[*self._added]}"
            opens = self._prompt.rstrip().endswith
            return next((t for t in _KNOWN_REASONING if t[1] in known or opens(t[0])), None)
        closing = first_atom(after)
        if tags := next((tags for tags in _KNOWN_REASONING if tags[1] == closing), None):
            return tags
        own = _between(self._plain, self._prompt, _ANSWER)  # the answer's, and not the reasoning's
        to_answer = to_answer.removesuffix(own) or to_answer
        closing = _prefix(to_answer, to_call or to_answer).strip() or closing
        opening = before.removeprefix(_prefix(before, self._prompt, self._plain or before)).strip()
        # A template that always opens the reasoning has an opening as long as its closing.
        return opening or "".join(atoms(before.rstrip())[-len(atoms(closing)) :]), closing

    def _in_messages(self, reasoning: tuple[str, str]) -> bool:
        """Whether the reasoning closes as a user's turn does, or by opening another message."""
        closing, prompt = reasoning[1], self._prompt.rstrip()
        opens_next = "".join(atoms(closing)[1:])
        return prompt == _ASKED + closing or bool(opens_next and prompt.endswith(opens_next))

    def _cut_reply(self, rendered: str) -> str:
        """What the model itself would write of a turn, after any reasoning."""
        start, plain = self._prompt.rstrip(), self._plain.partition(_ANSWER)[0]
        reasoning = self._tags
        if reasoning and not self._in_messages(reasoning):
            start = start.removesuffix(reasoning[1]).rstrip().removesuffix(reasoning[0]).rstrip()
        if not reasoning or not rendered.startswith(start):
            start = _prefix(rendered, plain)
        reply = rendered.removeprefix(start)
        for tag in reasoning or ():
            reply = reply.lstrip().removeprefix(tag)
        return reply.lstrip()

    def _find_answer_marks(self) -> tuple[str, str]:
        if tags := self._declared_tags("content"):
            return tags
        before, _, after = self._cut_reply(self._plain).partition(_ANSWER)
        if not self._tokens_in(before):
            return "", ""
        closing = first_atom(after)
        return before.strip(), closing if len(self._tokens_in(after)) > 1 else ""

    def _tokens_in(self, text: str) -> list[str]:
        """The added tokens in a text, in their order."""
        return any_of(t for t in self._added if t.strip() and t in text).findall(text)

    def _write_calls(self, *arguments: object) -> str:
        return self._cut_reply(self._render_calls(*arguments))

    def _add_calls(self, format: ReplyFormat) -> ReplyFormat:
        if not self._variant:
            unwritten = self._find_unwritten_form()
            return replace(self._add_turn_ends(format), calls=(unwritten,) if unwritten else ())
        form = _find_call_format(self._write_calls)
        format = self._add_turn_ends(replace(format, calls=(form,) if form else ()))
        expected = [_ARGUMENTS] * (2 if form and form.between is not None else 1)
        written = self._write_calls(*expected).replace(ANY_WORD, _IDS[0])
        for calls in (format.calls, ()):  # with none, the parser still reads plain JSON
            if _read_arguments(replace(format, calls=calls), written) == expected:
                return replace(format, calls=(*calls, *_inner_forms(calls)))
        example = self._write_calls({"city": "Oslo"}).replace(_NAMES[0], "f")
        return replace(format, calls=(), unreadable=example)

    def _add_turn_ends(self, format: ReplyFormat) -> ReplyFormat:
        """A turn ends at the first token after its answer that a reply has no other use for."""
        markup = [text for form in format.calls for text in form.inner_markup]
        inner = " ".join([*(format.reasoning or ()), *format.answer, *markup])
        ending = self._plain.partition(_ANSWER)[2]
        later = self._render({"content": _ANSWER}, {"role": "user", "content": _ASKED})
        ends, (opening, closing) = {}, format.answer
        for after in (later.partition(_ANSWER)[2].partition(_ASKED)[0], ending):
            tokens = self._tokens_in(after)
            end = next((token for token in tokens if token not in inner), "")
            if end and after.lstrip().startswith(tokens[0]):
                ends[end] = after.partition(end)[0].strip()
        closing = closing or next(iter(ends.values()), "")
        calls = []
        for form in format.calls:
            last = "".join(self._tokens_in(form.end)[-1:])
            if self._tokens_in(ending) and last not in f"{ending} {inner}":
                ends[last] = ""  # a turn of calls has an end of its own
            later_turns = (token for token in self._tokens_in(self._prompt) if token not in inner)
            stops = [*ends, *later_turns, self._tokenizer.eos_token]
            stops = [stop for stop in stops if stop and stop in form.end]
            end = form.end[: min(map(form.end.index, stops), default=len(form.end))]
            end = end if stops else end.removesuffix(_suffix(end, ending))
            calls.append(replace(form, end=end.rstrip()))
        return replace(format, answer=(opening, closing), calls=tuple(calls), turn_ends=tuple(ends))

    def _find_unwritten_form(self) -> CallFormat | None:
        field = (self._declared or {}).get("fields", {}).get("tool_calls", {})
        if (tags := self._declared_tags("tool_calls")) and field.get("content") == "json":
            plain = JSON_CALLS[0]
            return replace(plain, start=field["open"] + plain.start, end=plain.end + tags[1])
        return _KNOWN_CALLS if _KNOWN_CALLS.tag in self._added else None

    def _restates(self, format: ReplyFormat, fields: Iterable[str]) -> bool:
        """Whether the response template describes only what the chat template has shown. Its
        parser holds a call back, and loses one that is cut, or written within the reasoning."""
        shown = {"content", "tool_calls", *(REASONING_FIELDS if format.reasoning else ())}
        if format.calls and shown.issuperset(fields):
            with suppress(ValueError, KeyError):
                call = self._write_calls(_ARGUMENTS).replace(ANY_WORD, _IDS[0])
                return bool(self._tokenizer.parse_response(call, prefix="").get("tool_calls"))
        return False

    def _response_template(self) -> dict[str, Any] | None:
        declared, tags = self._declared, self._tags
        if not (declared and tags) or declared["fields"].keys() & REASONING_FIELDS:
            return declared
        field = {"open": tags[0], "close": tags[1]}
        return declared | {"fields": declared["fields"] | {"reasoning": field}}


def _read_arguments(format: ReplyFormat, reply: str) -> list[object]:
    parser = FormatParser(Thinking(format, None), dict.fromkeys(_NAMES, _SCHEMA))
    calls: list[str] = []
    for found in parser.push(reply, last=True):
        if found.kind == "name":
            calls.append("")
        elif found.kind == "arguments":
            calls[-1] += found.text
    return list(map(parse_json, calls))


def _find_call_format(reply: Callable[..., str]) -> CallFormat | None:
    """`reply` renders a turn with one call for each set of arguments that it is given."""
    (a, b), numbers = _KEYS, dict.fromkeys(_KEYS, 7531)
    cut = _cut(reply(numbers), _NAMES[0], a, "7531", b, "7531")
    if not cut:
        return None
    start, head, after_key, following, _, tail = cut
    head = head.replace(_NAMES[0], ANY_WORD)
    twice = _cut(reply(numbers, numbers), b, "7531", _NAMES[1])
    between = twice[2] if twice else None

    before_key = _suffix(head, following)
    after_value = _prefix(following.removesuffix(before_key), tail)
    middle, parameters = head.removesuffix(before_key), None
    if after_value.strip():
        afters = []
        for value in _VALUES:
            after = _between(reply({a: value}), a, after_value)
            kept = len(atoms(after_key))  # its value follows
            afters.append((json_type(value), "".join(atoms(after)[:kept]) or after_key))
        comma = following.removesuffix(before_key).removeprefix(after_value)
        cdata = "<![CDATA[" in reply({a: "<\n"})
        parameters = Parameters(before_key, tuple(afters), after_value, comma, cdata=cdata)
        closing = after_value
    else:
        middle, bracket = middle.rstrip()[:-1], middle.rstrip()[-1:]
        closing = "".join(tail.partition({"(": ")"}.get(bracket, "}"))[:2])
        if before_key.strip() not in ('"', "'"):
            quote = _between(reply({a: _VALUES[0]}), a + after_key, str(_VALUES[0]))
            brackets, comma = bracket + closing[-1:], following
            parameters = Parameters("", (("string", after_key),), "", comma, brackets, quote)
    if parameters:
        parameters = replace(parameters, sorts=bool(_cut(reply({b: 1, a: 1}), a, b)))
    between = between and between.removeprefix(closing)
    return CallFormat(start, middle, tail.removeprefix(closing), between, parameters)


def _inner_forms(forms: Sequence[CallFormat]) -> Iterator[CallFormat]:
    """Where a tag of its own opens each call, models at times leave out the one around it."""
    for form in forms:
        inner = form.start.removeprefix(first_atom(form.start)).lstrip()
        if form.is_tagged and re.fullmatch(r'<.*="?', inner):
            yield replace(form, start=inner)


def _cut(text: str, *words: str) -> list[str]:
    """The texts before, between and after these words, or none if one is missing."""
    parts = []
    for word in words:
        part, found, text = text.partition(word)
        if not found:
            return []
        parts.append(part)
    return [*parts, text]


def _between(text: str, first: str, second: str) -> str:
    return "".join(_cut(text, first, second)[1:2]) if first else ""


def _prefix(*texts: str) -> str:
    return "".join(commonprefix([atoms(text) for text in texts]))  # noqa: RUF071


def _suffix(*texts: str) -> str:
    return "".join(commonprefix([atoms(text)[::-1] for text in texts])[::-1])  # noqa: RUF071
