"""Puts a conversation and its tools into a form that the model's chat template takes.

Only what we added, or what OpenAI's format leaves open, is adapted. If the template refuses a turn
of the caller's own, that is the caller's error.
"""

from __future__ import annotations

import re
import uuid
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import count
from typing import TYPE_CHECKING, Any

from ..errors import InputError
from ..preprocess.chat_template import (
    Message,
    has_system_turn,
    keeps_later_system,
    reads_variable,
    try_rendering,
)
from ..template import Composed
from .tool_parsers.format_probe import detect_format
from .tool_parsers.parser import REASONING_FIELDS
from .tool_parsers.scanner import dumps, parse_json

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_INSTRUCTIONS = """\
You can call these functions:
<tools>%s</tools>
To call one, reply with <tool_call>{"name": ..., "arguments": {...}}</tool_call>."""
_PROBE = "probe_function"
_USUAL_ID = re.compile(r"call_[A-Za-z0-9]{24}")
_SHORT_ID = 9  # letters and digits, which is all that Mistral's templates accept


class ChatForms:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, tools: list[dict[str, Any]]) -> None:
        self._tokenizer = tokenizer
        self._tools, self._format = tools, detect_format(tokenizer)
        self._knows_tools = reads_variable(tokenizer, "tools")

    @property
    def options(self) -> dict[str, Any]:
        """The template's arguments besides the turns."""
        return {"tools": self._tools} if self._tools and self._knows_tools else {}

    def forms(self, turns: list[Message]) -> Iterator[list[Message]]:
        """Ways to give the template these turns, the most faithful first."""
        turns = [_map_arguments(_parse_arguments, turn) for turn in turns]
        later_system = any(turn["role"] == "system" for turn in turns[1:])
        if later_system and not keeps_later_system(self._tokenizer):
            turns = _with_one_system_turn(turns)
        if key := self._format.reasoning_key:
            turns = [_with_reasoning_as(key, turn) for turn in turns]
        yield from self._forms_of_calls(turns)
        if (brief := list(map(_with_text_or_reasoning, turns))) != turns:
            yield from self._forms_of_calls(brief)

    def _forms_of_calls(self, turns: list[Message]) -> Iterator[list[Message]]:
        """A template that knows nothing of tools would drop them, and earlier calls too, without a
        word. For such a template they are written into the text of the turns."""
        has_calls = any("tool_calls" in turn for turn in turns)
        if self._knows_tools and has_calls and self._ignores_calls:
            yield list(map(_with_calls_as_text, turns))
        elif self._knows_tools:
            yield from self._native_forms(turns)
            if (shortened := [_with_short_ids(turn) for turn in turns]) != turns:
                yield from self._native_forms(shortened)
        else:
            if has_calls and not self._tools and _PROBE in self._render_call():
                yield turns
            yield self._describe_tools(_as_text(turns))

    def new_call_id(self) -> str:
        """An id that the template will accept when the call comes back in the next request."""
        usual = f"call_{uuid.uuid4().hex[-24:]}"
        return _shorten_id(usual) if self._needs_short_ids else usual

    @cached_property
    def _needs_short_ids(self) -> bool:
        refused = not self._render_call("call_" + "a" * 24, content="")
        return refused and bool(self._render_call(content=""))

    @cached_property
    def _ignores_calls(self) -> bool:
        without = self._render_call(content="", tool_calls=[])
        shown = without and self._render_call(content="") != without
        return bool(without and not shown and _PROBE not in self._render_call())

    def _native_forms(self, turns: list[Message]) -> Iterator[list[Message]]:
        """Many templates fail on calls with no content. Of those, some would skip the calls if
        the content were empty."""
        format, native = self._format, turns
        if format.calls and format.calls[0].between is None:
            native = _one_call_each(native)
        if format.ids_name_calls:
            native = _with_named_ids(native)
        if format.arguments_as_text:
            native = [_map_arguments(dumps, turn) for turn in native]
        yield native
        if any("content" not in turn for turn in turns):
            rendered = self._render_call(content="")
            skipped = rendered and _PROBE not in rendered and not self._render_call()
            skipped = skipped and not format.ids_name_calls
            yield _as_text(turns) if skipped else [{"content": "", **turn} for turn in native]

    def _render_call(self, id: str = "a" * _SHORT_ID, **content: Any) -> str:
        call = {"id": id, "type": "function", "function": {"name": _PROBE, "arguments": {}}}
        turns: list[Message] = [
            {"role": "user", "content": "a"},
            {"role": "assistant", "tool_calls": [call], **content},
            {"role": "tool", "content": "a", "tool_call_id": id, "name": "a"},
        ]
        return try_rendering(self._tokenizer, turns, **self.options)

    def _describe_tools(self, turns: list[Message]) -> list[Message]:
        """The turns with the tools described: in the system turn, or else in the first question."""
        if not self._tools:
            return turns
        text = _wrap(_INSTRUCTIONS, dumps(self._tools))
        first, *rest = turns
        if has_system_turn(self._tokenizer):
            if first["role"] == "system":
                return [first | {"content": _join("\n\n", first["content"], text)}, *rest]
            return [{"role": "system", "content": text}, *turns]
        for at, turn in enumerate(turns):
            if turn["role"] == "user":
                asked = turn | {"content": _join("\n\n", text, turn["content"])}
                return [*turns[:at], asked, *turns[at + 1 :]]
        return [*turns, {"role": "user", "content": text}]


def _map_arguments(change: Callable[[Any], object], turn: Message) -> Message:
    calls = [
        call | {"function": call["function"] | {"arguments": change(call["function"]["arguments"])}}
        for call in turn.get("tool_calls", [])
    ]
    return turn | {"tool_calls": calls} if calls else turn


def _parse_arguments(text: str) -> dict[str, Any]:
    """OpenAI sends arguments as JSON text, and templates expect an object."""
    if not isinstance(arguments := parse_json(text or "{}"), dict):
        raise InputError("The `arguments` of each of the `tool_calls` must be a JSON object.")
    return arguments


def _with_one_system_turn(turns: list[Message]) -> list[Message]:
    text = "\n\n".join(turn["content"] for turn in turns if turn["role"] == "system")
    return [{"role": "system", "content": text}, *(t for t in turns if t["role"] != "system")]


def _with_reasoning_as(key: str, turn: Message) -> Message:
    """Clients and templates each have their own name for it."""
    given = next(filter(None, map(turn.get, REASONING_FIELDS)), None)
    return {key: given} | turn if isinstance(given, str) else turn


def _with_text_or_reasoning(turn: Message) -> Message:
    """A model may write both before a call, though its template takes only one."""
    both = turn.get("content") and "tool_calls" in turn
    return {key: value for key, value in turn.items() if not (both and key in REASONING_FIELDS)}


def _one_call_each(turns: list[Message]) -> list[Message]:
    """Each call gets a turn of its own, just before its result."""
    written: list[Message] = []
    waiting: dict[str, Message] = {}
    first: list[Message] = []  # the turn whose text goes with the next call
    answered = {str(turn.get("tool_call_id")) for turn in turns}
    for turn in turns:
        calls = turn.get("tool_calls", [])
        ids = [str(call.get("id")) for call in calls]
        if len(calls) == len(set(ids)) > 1 and answered.issuperset(ids):
            waiting |= dict(zip(ids, calls, strict=True))
            first = [turn]
        elif call := waiting.pop(str(turn.get("tool_call_id")), None):
            written += [
                (first.pop() if first else {"role": "assistant"}) | {"tool_calls": [call]},
                turn,
            ]
        else:
            written.append(turn)
    return turns if waiting else written


def _with_named_ids(turns: list[Message]) -> list[Message]:
    written, ids, numbers = [], {}, count()
    for turn in turns:
        calls = []
        for call in turn.get("tool_calls", []):
            ids[call.get("id")] = id = f"functions.{call['function']['name']}:{next(numbers)}"
            calls.append(call | {"id": id})
        result = ids.get(str(turn.get("tool_call_id")))
        written.append(
            turn | ({"tool_calls": calls} if calls else {"tool_call_id": result} if result else {})
        )
    return written


def _shorten_id(id: Any) -> Any:
    return id[-_SHORT_ID:] if _USUAL_ID.fullmatch(str(id)) else id


def _with_short_ids(turn: Message) -> Message:
    """A conversation may have begun with another model, for which we made ids of the usual kind."""
    if "tool_call_id" in turn:
        return turn | {"tool_call_id": _shorten_id(turn["tool_call_id"])}
    calls = [
        c | {"id": _shorten_id(c["id"])} if "id" in c else c for c in turn.get("tool_calls", [])
    ]
    return turn | {"tool_calls": calls} if calls else turn


def _wrap(markup: str, text: str) -> Composed:
    """Only our own tags may become control tokens."""
    before, after = markup.split("%s")
    return Composed([(before, False), (text, True), (after, False)])


def _join(gap: str, *texts: str) -> Composed:
    """Each text still knows which of its parts are ours."""
    return Composed([(part, True) for text in texts for part in (gap, text)][1:])


def _with_calls_as_text(turn: Message) -> Message:
    calls = (dumps(call["function"]) for call in turn.get("tool_calls", []))
    tagged = (_wrap("<tool_call>%s</tool_call>", call) for call in calls)
    text = _join("", turn.get("content") or "", *tagged)
    return {key: value for key, value in turn.items() if key != "tool_calls"} | {"content": text}


def _as_text(turns: list[Message]) -> list[Message]:
    """Results become a user's turn. Those in a row share it with the question that follows them,
    so that roles still alternate."""
    written: list[tuple[Message, list[str]]] = []
    after_result = False
    for turn in map(_with_calls_as_text, turns):
        text, is_result = turn["content"], turn["role"] == "tool"
        if is_result:
            text = _wrap("<tool_response>%s</tool_response>", text)
        if not (after_result and turn["role"] in ("user", "tool")):
            written.append(({"role": "user"} if is_result else turn, []))
        written[-1][1].append(text)
        after_result = is_result
    return [turn | {"content": _join("\n", *texts)} for turn, texts in written]
