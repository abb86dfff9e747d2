"""How a model writes its reasoning, its answer and its calls. The parser and the grammars both
follow this description, and `format_probe.py` derives it from a checkpoint."""

import re
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

ANY_WORD = "\ue000"  # stands in a call's markup for its id, or for its name said again
_ATOM = re.compile(r"</[^<>\n]+>|<[^\s<>]+>|\[/?[A-Z_ ]+\]|\w+|.", re.DOTALL)


@lru_cache(maxsize=4096)
def atoms(markup: str) -> tuple[str, ...]:
    """Its tags, its words and its other characters."""
    return tuple(_ATOM.findall(markup))


def first_atom(markup: str) -> str:
    return "".join(atoms(markup.lstrip())[:1])


@dataclass(frozen=True)
class Parameters:
    """Arguments that are not JSON: Python's keywords, keys without quotes, or a tag for each."""

    before_key: str
    after_key: tuple[tuple[str, str], ...]  # for each JSON type, since some forms name it
    after_value: str = ""  # if there is none, values are literals, and `brackets` enclose them all
    comma: str = ""
    brackets: str = ""
    quote: str = ""
    sorts: bool = False  # the keys are in alphabetical order
    cdata: bool = False  # a string may be wrapped as XML wraps markup


@dataclass(frozen=True)
class CallFormat:
    """start NAME middle ARGUMENTS (between NAME middle ARGUMENTS)* end"""

    start: str
    middle: str
    end: str = ""
    between: str | None = None  # None if the template writes only one call in a turn
    parameters: Parameters | None = None  # None for JSON

    @cached_property
    def in_object(self) -> bool:
        """Whether a JSON object holds both the name and the arguments."""
        return "{" in self.start + self.middle

    @cached_property
    def tag(self) -> str:
        """What announces a call. With none, a call cannot follow text."""
        start = atoms(self.start)
        json_at = next((at for at, atom in enumerate(start) if atom in "[{"), len(start))
        return "".join(start[:json_at]).strip()

    @cached_property
    def after_arguments(self) -> tuple[str, ...]:
        """What shows that there are no more of them."""
        return tuple(filter(None, map(first_atom, (self.end, self.between or ""))))

    @property
    def is_tagged(self) -> bool:
        """Whether each parameter has tags of its own."""
        return bool(self.parameters and self.parameters.after_value)

    @property
    def inner_markup(self) -> list[str]:
        """All but the end."""
        markup = [self.start, self.middle, self.between or ""]
        if each := self.parameters:
            markup += [each.before_key, each.after_value, each.quote]
            markup += dict(each.after_key).values()
        return markup


JSON_CALLS = tuple(
    CallFormat('{"name": "', f'", "{key}": ', "}") for key in ("arguments", "parameters")
)
# Whatever its own form, a model may write such an object: alone, or between these tags.
JSON_OPENINGS = ("<tool_call>", "<|tool_call|>", "[TOOL_CALLS]", "<|python_tag|>")
JSON_CLOSINGS = ("</tool_call>", "<|/tool_call|>")


@dataclass(frozen=True)
class ReplyFormat:
    reasoning: tuple[str, str] | None = None  # what opens and closes it
    answer: tuple[str, str] = ("", "")  # likewise
    calls: tuple[CallFormat, ...] = ()  # the model's own forms, the usual one first
    in_messages: bool = False  # each part is a message of its own, so reasoning may come anywhere
    headers: tuple[str, ...] = ()  # other markup of such messages, which is not content
    tokens: tuple[str, ...] = ()  # the added tokens in all these, the longest first
    special: tuple[str, ...] = ()  # those of them that decoding would skip
    turn_ends: tuple[str, ...] = ()
    unreadable: str = ""  # a call as the template writes it, if no kind of form reads that back
    reasoning_key: str = ""  # of a message, where the template looks for earlier reasoning
    ids_name_calls: bool = False  # the template writes a call's id in place of its name
    arguments_as_text: bool = False  # the template takes them as JSON, and not as an object
    response_template: dict[str, Any] | None = None

    @cached_property
    def outside_calls(self) -> tuple[str, ...]:
        """The special tokens of the reasoning and the answer that no call is written with."""
        marks = " ".join([*(self.reasoning or ()), *self.answer])
        calls = " ".join(form.start + form.middle for form in self.calls)
        return tuple(token for token in self.special if token in marks and token not in calls)

    @cached_property
    def needs_parsing(self) -> bool:
        """Whether plain decoding would run the reasoning into the answer, or leave markup in it."""
        return any(self.answer) or any(t in str(self.reasoning or "") for t in self.special)


@dataclass(frozen=True)
class Thinking:
    """Where a prompt leaves a reply of this format."""

    format: ReplyFormat
    tags: tuple[str, str] | None  # those of the reasoning, if it may still come
    opened: bool = False  # the prompt has written the opening tag
    continued: bool = False  # the prompt has begun the reply
    budget: int | None = None  # tokens, after which the reasoning is closed

    @classmethod
    def after(cls, prompt_end: str, format: ReplyFormat, *, continued: bool = False) -> "Thinking":
        """Templates switch thinking off by closing the reasoning themselves."""
        tags, end = format.reasoning, prompt_end.rstrip()
        opened = bool(tags and end.endswith(tags[0]))
        # A closing that goes on to open the next message is how every prompt ends.
        closed = tags and end.endswith(tags[1]) and not format.in_messages
        continued = continued or bool(format.answer[0] and end.endswith(format.answer[0]))
        is_over = closed or (continued and not opened)
        return cls(format, None if is_over else tags, opened, continued)

    @property
    def marks(self) -> tuple[str, str]:
        """What the model has yet to write on either side of its answer."""
        return ("", "") if self.continued and not self.opened else self.format.answer
