"""Parts a reply into reasoning, content and calls while it is being written."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import TYPE_CHECKING, Any, Literal

from .reply_format import (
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
from .scanner import SPACE, WORD, Scanner, Sink, Step, all_but, coerce_value, dumps, parse_json
from .schemas import QUOTED, as_list, parameter_types

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Schemas = Mapping[str, dict[str, Any]]  # the parameters of each function that may be called
TextKind = Literal["reasoning", "content"]
Cutoff = Literal["", "stop", "length"]  # what ended an output that the model did not end
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning", "tool_plan")
_NAME_KEYS, _ARGUMENT_KEYS = ("name", "tool_name"), ("arguments", "parameters", "args")
_CALL_KEYS = (*_NAME_KEYS, *_ARGUMENT_KEYS, "type", "id", "tool_call_id")


@dataclass(frozen=True, slots=True)
class Fragment:
    """A name opens a call. `broken` takes the latest call back, and is the text that it was."""

    kind: Literal["reasoning", "content", "name", "arguments", "broken"]
    text: str
    at: int  # where it begins in the output


class Parser:
    """The line breaks that set reasoning and calls apart are left out."""

    def __init__(self, format: ReplyFormat, schemas: Schemas) -> None:
        self._format, self._schemas = format, schemas
        # A call that cannot be released is content with its tags, for the client to see as one.
        self._hidden = format.outside_calls if schemas else format.special
        self._types = cache(lambda name, key: parameter_types(schemas[name], key))
        self._found: list[Fragment] = []
        self._kind = "content"
        self._blank: list[Fragment] = []  # white space that counts only if more text follows
        self._trims = self._begun = self._called = False

    def push(self, piece: str, *, last: bool = False, cut: Cutoff = "") -> list[Fragment]:
        """What this piece releases."""
        self._push(piece, last, cut)
        if last and self._kind == "content" and (self._begun or not self._called):
            self._found += self._blank
        found, self._found = self._found, []
        return found

    def _push(self, piece: str, last: bool, cut: Cutoff) -> None:
        raise NotImplementedError

    def _turn_to(self, kind: str) -> None:
        if kind != self._kind:
            self._trims = "reasoning" in (kind, self._kind)
            self._kind, self._blank, self._begun = kind, [], False

    def _write(self, kind: TextKind, text: str, at: int) -> None:
        self._turn_to(kind)
        if self._trims:
            kept = text.lstrip("\n")
            text, at, self._trims = kept, at + len(text) - len(kept), not kept
        certain = text.rstrip("\n") if kind == "reasoning" or self._schemas else text
        if kind == "content" and self._schemas and not self._begun and certain.isspace():
            certain = ""
        if certain:
            self._found += [*self._blank, Fragment(kind, certain, at)]
            self._blank, self._begun = [], True
        if rest := text[len(certain) :]:
            self._blank.append(Fragment(kind, rest, at + len(certain)))

    def _open_call(self, name: str, at: int) -> None:
        self._turn_to("call")
        self._called = True
        self._found.append(Fragment("name", name, at))

    def _add_call(self, call: Any, at: int) -> bool:
        """Whether this value is a call of a known function."""
        if not isinstance(call, dict):
            return False
        name = next((str(call[key]) for key in _NAME_KEYS if key in call), "")
        absent: Any = {} if call.keys() <= {*_CALL_KEYS} else ()
        given = next((call[key] for key in _ARGUMENT_KEYS if key in call), absent)
        if given in (None, ""):
            given = {}
        elif isinstance(given, str):
            given = parse_json(given)
        if name not in self._schemas or not isinstance(given, dict):
            return False
        for key, value in given.items():
            types = self._types(name, key)
            if isinstance(value, str) and types and "string" not in types:
                given[key] = coerce_value(value, types)
        self._open_call(name, at)
        self._found.append(Fragment("arguments", dumps(given), at))
        return True


class _BrokenCall(Exception):
    """Its name has been released, and its arguments turned out malformed."""


class FormatParser(Parser):
    """A call of a known function is released as it is written, unless its name comes last. All
    that is not reasoning, a call or markup is content."""

    def __init__(
        self, thinking: Thinking, schemas: Schemas, *, only_at_start: bool = False
    ) -> None:
        """`only_at_start` is for an answer that is held to a grammar, which may hold any text."""
        super().__init__(thinking.format, schemas)
        self.scanner = Scanner()
        self.calling: tuple[str, int] | None = None  # the start of its form, and its name's place
        self._thinking, self._only_at_start, self._cut = thinking, only_at_start, ""
        self._forms = thinking.format.calls
        own = [form for form in self._forms if form.in_object]
        self._tags = [form.tag for form in own if form.tag] + list(JSON_OPENINGS)
        self._closers = "".join(form.end.partition("}")[2] for form in own) + "".join(JSON_CLOSINGS)
        self._searched = 0  # no JSON object begins before here
        self._steps = self._read()

    def _push(self, piece: str, last: bool, cut: Cutoff) -> None:
        self.scanner.add(piece)
        self.scanner.ended, self._cut = last, cut
        next(self._steps, None)

    def _sink(self, kind: TextKind) -> Sink:
        return lambda text: self._write(kind, text, self.scanner.at - len(text))

    def _read(self) -> Step[None]:
        scanner, format, content = self.scanner, self._format, self._sink("content")
        marks = sorted({*format.answer, *format.headers, *self._hidden}, key=len, reverse=True)
        tags = [*self._tags, *(form.tag for form in self._forms)] if self._schemas else []
        plain, calls, fresh = all_but([*marks, *tags]), bool(self._schemas), True
        yield from self._read_reasoning(self._thinking.opened, [] if format.in_messages else tags)
        while (yield from scanner.next()):
            try:
                found = calls and (yield from self._read_calls(fresh))
            except _BrokenCall:
                found = True
            found = found or (format.in_messages and (yield from self._read_reasoning()))
            if fresh and format.answer[0] and not found:
                found = yield from scanner.match(format.answer[0])
            if not (fresh := found or bool((yield from scanner.one_of(marks)))):
                content(scanner.take())
                calls = calls and not self._only_at_start
                yield from scanner.run(plain, content)

    def _read_reasoning(self, opened: bool = False, calls: Sequence[str] = ()) -> Step[bool]:
        """One of the tags `calls` ends reasoning that the model never closes. In any other it is a
        draft, so what follows it is held back until that is known."""
        scanner, tags, sink = self.scanner, self._thinking.tags, self._sink("reasoning")
        if not tags or not (opened or (yield from scanner.match(tags[0]))):
            return False
        self._turn_to("reasoning")
        stops = [tags[1], first_atom(tags[1])] if self._format.in_messages else [tags[1]]
        if (stop := (yield from scanner.until([*stops, *calls], sink))) and stop not in stops:
            start = scanner.at - len(stop)
            drafted, scanner.at = (yield from scanner.until(stops, str)) or self._cut, start
            if drafted:
                yield from scanner.until(stops, sink)
        return True

    def _read_calls(self, fresh: bool) -> Step[bool]:
        """A call with no tag is one only where no text has come before it."""
        scanner, start = self.scanner, self.scanner.at
        done = start
        while (yield from self._read_call(fresh or done > start)):
            done = scanner.at
            if not (yield from scanner.match(",")):
                yield from scanner.match(";")
        scanner.at = done
        return done > start

    def _read_call(self, fresh: bool) -> Step[bool]:
        scanner, start = self.scanner, self.scanner.at
        for form in self._forms:
            if (fresh or form.tag) and (yield from self._read_form(form, start)):
                return True
        for tag in self._tags + [""] * fresh:
            if (yield from scanner.match(tag)):
                yield from scanner.match("[")
                for form in JSON_CALLS:
                    if (yield from self._read_form(form, start)):
                        return True
                if (yield from self._read_object(start)):
                    return True
                scanner.at = start
        return False

    def _read_form(self, form: CallFormat, start: int) -> Step[bool]:
        scanner = self.scanner
        if not (yield from self._read_name(form, form.start, start)):
            return False
        while form.between is not None and (
            yield from self._read_name(form, form.between, scanner.at)
        ):
            pass
        if form.in_object:
            yield from scanner.literal(str, within="}")
        yield from self._skip_closing(f"]{self._closers}" if form.in_object else form.end)
        return True

    def _skip_closing(self, markup: str) -> Step[None]:
        """A model may leave some of it out, and a stop string may take its place."""
        for atom in atoms(markup):
            yield from self.scanner.match(atom)

    def _read_name(self, form: CallFormat, before: str, start: int) -> Step[bool]:
        """Takes one name and its arguments, or nothing."""
        scanner, back, each = self.scanner, self.scanner.at, form.parameters
        bracket = each.brackets[:1] if each else "{"
        if not (yield from scanner.match(before)):
            return False
        yield from scanner.run(SPACE)
        self.calling = form.start, scanner.at
        name = yield from scanner.run(WORD)
        given = name in self._schemas and (yield from scanner.match(form.middle + bracket))
        # A name at the very end of an output that was cut may be the start of another.
        ended = scanner.ran_out and (scanner.peek() or (form.tag and not self._cut))
        closers = () if form.in_object else form.after_arguments
        if name in self._schemas and (given or ended or (yield from scanner.follows(*closers))):
            self._open_call(name, start)
            if given:
                scanner.at -= len(bracket)
                yield from self._read_arguments(form, name, start)
            else:
                scanner.take(-1 if ended else 0)
                self._found += [] if ended and self._cut else [Fragment("arguments", "{}", start)]
            self.calling = None
            return True
        self.calling, scanner.at = None, back
        return False

    def _read_arguments(self, form: CallFormat, name: str, start: int) -> Step[None]:
        scanner, each, written = self.scanner, form.parameters, []

        def sink(text: str) -> None:
            written.append(text)
            self._found.append(Fragment("arguments", text, start))

        if each and each.after_value:
            yield from self._read_tagged(form, each, name, sink)
        else:
            yield from scanner.literal(sink, partial(self._types, name), each.quote if each else "")
        if parse_json("".join(written)) is None and not (self._cut and not scanner.peek()):
            self.calling = None
            self._found.append(Fragment("broken", scanner.peek(scanner.at - start, start), start))
            self._turn_to("content")
            self._begun = True
            raise _BrokenCall

    def _read_tagged(self, form: CallFormat, each: Parameters, name: str, sink: Sink) -> Step[None]:
        """Each value stands between tags, and a string has no quotes: its schema tells its type."""
        scanner, after_key, comma = self.scanner, dict(each.after_key), ""
        in_key = all_but([first_atom(after_key["string"]), "\n"])
        sink("{")
        while (yield from scanner.match(each.before_key)):
            key = (yield from scanner.run(in_key)).strip()
            for after in dict.fromkeys(after_key.values()):
                if (yield from scanner.match(after)):
                    break
            else:
                ran_out = yield from scanner.follows(*after_key.values(), or_end=True)
                scanner.take(-1 if ran_out else 0)
                return
            yield from scanner.one_of([after[len(after.rstrip()) :]])
            stops = [each.after_value.rstrip(), each.after_value.strip()]
            if each.cdata and (yield from scanner.one_of(["<![CDATA["])):
                stops = [f"]]>{stop}" for stop in stops]
            types = self._types(name, key)
            if after_key["string"] != after_key["integer"] and (not types or "string" in types):
                says_string = after == after_key["string"]
                types = {"string"} | types & {QUOTED} if says_string else set()
            sink(f"{comma}{dumps(key)}: ")
            comma = ", "
            pieces: list[str] = []
            streams = types == {"string"}
            take = (lambda text: sink(dumps(text)[1:-1])) if streams else pieces.append
            sink('"' * streams)
            while (stop := (yield from scanner.until(stops, take))) and not (
                yield from scanner.follows(each.before_key, *form.after_arguments, or_end=True)
            ):
                take(stop)  # the value holds its own closing tag
            if not stop:
                return
            sink('"' if streams else dumps(coerce_value("".join(pieces), types)))
        if (yield from scanner.follows(*form.after_arguments)):
            sink("}")
        elif (yield from scanner.follows(each.before_key, *form.after_arguments, or_end=True)):
            scanner.take(-1 if self._cut else 0)
            sink("}" * (self._cut != "length"))

    def _read_object(self, start: int) -> Step[bool]:
        """A JSON call whose keys are in another order, or whose arguments are quoted or absent."""
        scanner, back = self.scanner, self.scanner.at
        pieces: list[str] = []
        if back < self._searched or not (yield from scanner.match('{"')):
            return False
        key, scanner.at = (yield from scanner.run(WORD)), back
        if key in _CALL_KEYS:
            yield from scanner.literal(pieces.append)
            self._searched = scanner.at
        if not self._add_call(parse_json("".join(pieces)), start):
            return False
        yield from self._skip_closing(f"]{self._closers}")
        return True


class TemplateParser(Parser):
    """The tokenizer's own parser, which follows its response template. It gives each call whole."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, thinking: Thinking, schemas: Schemas, prompt: str
    ) -> None:
        super().__init__(thinking.format, schemas)
        tools = [{"name": name, "parameters": schema} for name, schema in schemas.items()]
        template = thinking.format.response_template
        self._new = partial(tokenizer.get_response_parser, template, tools=tools)
        self._parser = self._new(prefix="")
        with suppress(ValueError, KeyError):  # it reads any start of the reply that is in there
            self._parser = self._new(prefix=prompt)
        self._scanner = Scanner()  # it stands after what has been released
        self._read_to = 0

    def _push(self, piece: str, last: bool, cut: Cutoff) -> None:
        scanner = self._scanner
        scanner.add(piece)
        try:
            for event in self._parser.feed(piece):
                self._take(event)
            for event in self._parser.finalize()[1] if last else ():
                self._take(event)
            unread = last and not (scanner.at or self._called or cut)  # none of it had tags
        except (ValueError, KeyError):  # a malformed call, or a required field that is missing
            self._parser = self._new(prefix="")
            unread = cut != "length"
        if unread:
            at = scanner.at
            self._write("content", self._strip_tags(scanner.take(-1)), at)
            self._read_to = scanner.at

    def _take(self, event: dict[str, Any]) -> None:
        scanner, field = self._scanner, event["field"]
        if event["type"] == "region_chunk":
            text = event["text"]
            self._read_to += max(scanner.peek(-1, self._read_to).find(text), 0) + len(text)
            if field in ("content", *REASONING_FIELDS):
                kind: TextKind = "content" if field == "content" else "reasoning"
                scanner.at = self._read_to
                self._write(kind, self._strip_tags(text), scanner.at - len(text))
        elif event["type"] == "region_close":
            at, scanner.at = scanner.at, self._read_to
            for call in as_list(event["value"]) if field == "tool_calls" else ():
                call = call.get("function", call) if isinstance(call, dict) else call
                if not self._add_call(call, at):
                    self._write("content", dumps(call), at)

    def _strip_tags(self, text: str) -> str:
        for token in self._hidden:
            text = text.replace(token, "")
        return text
