"""Holds calls to their schemas, in the form that the model writes them."""

import json
import re
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..cancellation import raise_if_stopped
from .detokenizer import Detokenizer
from .grammar import Cursor, Grammars, embed_schema, literal
from .tool_parsers.parser import FormatParser, Schemas
from .tool_parsers.reply_format import (
    ANY_WORD,
    JSON_CALLS,
    CallFormat,
    Parameters,
    atoms,
    first_atom,
)
from .tool_parsers.scanner import WORD
from .tool_parsers.schemas import (
    QUOTED,
    as_list,
    close_schema,
    json_type,
    parameter_types,
    resolve_ref,
)

_MOST_WRITTEN = 1_000_000  # characters of rules, past which calls are held to JSON
_NOTES = {"description", "title", "default", "examples", "deprecated", "nullable", "$comment"}
_NOTES |= {"$defs", "definitions", "$schema"}
_OUTSIDE_JSON = {"type", "minLength", "maxLength", "items", "minItems", "maxItems", "properties"}
_OUTSIDE_JSON |= {"required", "additionalProperties"}  # the keywords that are enforced there
_TYPES = ("string", "number", "boolean", "null", "array", "object")
_IN_PYTHON = {"boolean": ["True", "False"], "null": ["None"]}
_ANYTHING = "/(?s:.*)/"


class _NeedsJson(Exception):
    """This schema can be enforced only on JSON."""


class CallGrammar:
    def __init__(self, schemas: Schemas, control: Mapping[str, int]) -> None:
        """`control` has the ids of those tokens of the markup that no text matches."""
        self._schemas, self._control = schemas, control
        self._splitter = re.compile(f"({'|'.join(map(re.escape, [*control, ANY_WORD]))})")
        self._names: dict[Hashable, str] = {}
        self._rules: list[str] = []
        self._function, self._root = "", dict[str, Any]()  # whose arguments are being written
        self._written = 0

    def reply(self, forms: Sequence[CallFormat], answer: str | None, marks: tuple[str, str]) -> str:
        """One call in one of these forms, or else an answer that fits the grammar `answer`."""
        calls = [(form, self._calls(form, self._schemas)) for form in forms]
        in_json = [name for name in self._schemas if not any(name in own for _, own in calls)]
        starts = [
            f"{self._opening(form.start)} ({' | '.join(own.values())}) {self._markup(form.end)}"
            for form, own in [*calls, (JSON_CALLS[0], self._calls(JSON_CALLS[0], in_json))]
            if own
        ]
        if answer:
            starts.append(f"{self._opening(marks[0])} answer {self._markup(marks[1])}")
            self._rules.append(answer.replace("start:", "answer:", 1))
        return "\n".join([f"start: {' | '.join(starts)}", *self._rules])

    def from_name(self, forms: Sequence[CallFormat], strict: Collection[str]) -> str:
        """The key of a form, and a call from its name to the end of its arguments."""
        others = [name for name in self._schemas if name not in strict]
        longer = [literal(name) for name in others if name.startswith(tuple(strict))]
        starts = []
        for form in forms:
            closing = first_atom(form.end) * form.is_tagged
            end = self._markup("".join(form.end.partition(closing)[:2]) if closing else "")
            if calls := [f"{call} {end}" for call in self._calls(form, strict).values()] + longer:
                starts.append(f"{literal(_form_key(form.start))} ({' | '.join(calls)})")
        return "\n".join([f"start: ({' | '.join(starts)}) {_ANYTHING}", *self._rules])

    def _opening(self, text: str) -> str:
        """A first word is one that the template may set apart from the prompt."""
        return '" "? ' * text[:1].isalnum() + self._markup(text)

    def _calls(self, form: CallFormat, names: Collection[str]) -> dict[str, str]:
        """The name and arguments of each function whose schema this form can be held to."""
        calls = {}
        for name in names:
            named = "{" in form.middle or "=" in form.middle  # the word is then a name, not an id
            middle = form.middle.replace(ANY_WORD, name) if named else form.middle
            try:
                arguments = self._arguments(name, form.parameters)
            except (_NeedsJson, RecursionError):
                continue
            calls[name] = f"{literal(name)} {self._markup(middle)} {arguments}"
        return calls

    def _arguments(self, name: str, each: Parameters | None) -> str:
        if (name, each) not in self._names:
            schema = {"type": "object", **self._schemas[name]}
            text = embed_schema(schema)  # which refuses one that is past the limits
            if each and re.search(r'"\$ref": "(?!#/(\$defs|definitions)/)', text):
                raise _NeedsJson  # a parameter is embedded with the definitions, and nothing else
            self._function, self._root = name, close_schema(schema)
            names, count = dict(self._names), len(self._rules)
            try:
                body = self._object(self._root, each) if each else embed_schema(self._root)
            except (_NeedsJson, RecursionError):
                self._names, self._rules = names, self._rules[:count]
                raise
            self._rule((name, each), lambda: body)
        return self._names[name, each]

    def _rule(self, key: Hashable, body: Callable[[], str], prefix: str = "rule") -> str:
        if key not in self._names:
            self._names[key] = name = f"{prefix}_{len(self._names)}"
            self._rules.append(f"{name}: {body()}")
        return self._names[key]

    def _spend(self, text: str) -> str:
        raise_if_stopped()
        self._written += len(text)
        if self._written > _MOST_WRITTEN:
            raise _NeedsJson
        return text

    def _markup(self, text: str) -> str:
        """Each atom is a lexeme of its own, since the lexer never goes back to a shorter one."""
        parts = []
        for part in self._splitter.split(text):
            if part in self._control:
                parts.append(f"<[{self._control[part]}]>")
            elif part == ANY_WORD:
                parts.append("/[A-Za-z0-9]{9}/")
            else:
                parts += ["/[0-9]{1,3}/" if a.isdigit() else literal(a) for a in atoms(part)]
        return " ".join(parts) or '""'

    def _object(self, schema: dict[str, Any], each: Parameters) -> str:
        properties, required = schema.get("properties", {}), as_list(schema.get("required"))
        if not _is_simple(schema) or not isinstance(properties, dict):
            raise _NeedsJson
        others = schema.get("additionalProperties", True)
        properties = properties | {str(k): others for k in required if str(k) not in properties}
        before, comma = self._markup(each.before_key), self._markup(each.comma)
        members = []  # each with how often it may come
        for key in sorted(properties, key=str.lower) if each.sorts else properties:
            if not key or re.search(r"""[:=,(){}\[\]"'<>\n]|^\s|\s$""", key):
                raise _NeedsJson
            types = parameter_types(schema, key) if schema is self._root else ()
            value = self._value(properties[key], each, types)
            members.append((f"{before} {literal(key)} {value}", "" if key in required else "?"))
        if others is not False:
            known = " | ".join(map(literal, properties)) or '""'
            key = self._rule(("key", known), lambda: f"/[\\w-]{{1,64}}/ & ~({known})", "KEY")
            members.append((f"{before} {key} {self._value(others, each, ())}", "*"))
        later = [f"({comma} {member}){count}" for member, count in members]
        bodies = []
        for at, (member, count) in enumerate(members if each.comma else ()):
            bodies.append(self._spend(" ".join([member, *later[at + (count != "*") :]])))
            if not count:
                break
        else:
            bodies.append('""' if each.comma else " ".join(later) or '""')
        opening, closing = (self._markup(each.brackets[at : at + 1]) for at in (0, 1))
        return f"{opening} ({' | '.join(bodies)}) {closing}"

    def _value(self, schema: Any, each: Parameters, types: Collection[str]) -> str:
        """All that follows a key. `types` are those by which the parser will read it."""
        if schema is False:
            raise _NeedsJson
        schema = schema if isinstance(schema, dict) else {}
        key = self._function, self._spend(json.dumps(schema)), each, QUOTED in types
        return self._rule(key, lambda: " | ".join(self._alternatives(schema, each, types)))

    def _alternatives(
        self, schema: dict[str, Any], each: Parameters, types: Collection[str]
    ) -> list[str]:
        keywords = schema.keys() - _NOTES
        if keywords == {"$ref"} and (target := resolve_ref(schema["$ref"], self._root)) is not None:
            return [self._value(target, each, types)]
        if keywords == {"anyOf"}:
            return [self._value(part, each, types) for part in as_list(schema["anyOf"])]
        values = [schema["const"]] if "const" in schema else as_list(schema.get("enum"))
        if values and keywords <= {"type", "enum", "const"}:
            parts = [{"type": json_type(value), "const": value} for value in values]
        else:
            kinds = as_list(schema.get("type")) or ([] if keywords else _TYPES)
            parts = [schema | {"type": kind} for kind in kinds] or [schema]
        return [self._single_type(part, each, types) for part in parts]

    def _single_type(self, schema: dict[str, Any], each: Parameters, types: Collection[str]) -> str:
        kind, afters = str(schema.get("type")), dict(each.after_key)
        before = self._markup(afters.get(kind, afters["string"]))
        simple = _is_simple(schema) or schema.keys() == {"type", "const"}
        unquoted = each.after_value and QUOTED not in types
        if kind == "string" and simple and unquoted:
            return f"{before} {self._text(schema, each.after_value)}"
        if unquoted and "string" in types and kind in ("string", "None"):
            raise _NeedsJson  # the parser would take its quotes for text
        if kind == "string" and simple and len(each.quote) > 1:
            return f"{before} {self._markup(each.quote)} {self._text(schema, each.quote)}"
        if kind in ("object", "array") and each.brackets == "{}" and _is_simple(schema):
            write = self._object if kind == "object" else self._array
            return f"{before} {write(schema, each)}"
        options = [self._json(schema)]
        if simple and kind in _IN_PYTHON and each.brackets != "{}":
            spellings = [str(schema["const"])] if "const" in schema else _IN_PYTHON[kind]
            options += map(literal, spellings)
        if simple and kind == "string" and each.quote == "'":
            options.append(_in_apostrophes(schema))
        return f"{before} ({' | '.join(options)}) {self._markup(each.after_value)}"

    def _array(self, schema: dict[str, Any], each: Parameters) -> str:
        item = self._value(schema.get("items"), replace(each, after_key=(("string", ""),)), ())
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        count = f"{{{max(least - 1, 0)},{most - 1 if most else ''}}}"
        more = f"({self._markup(each.comma)} {item}){count}" * (most != 1)
        items = f"({item} {more}){'' if least else '?'}"
        return f'"[" {items * (most != 0)} "]"'

    def _json(self, schema: dict[str, Any]) -> str:
        keys = ("$defs", "definitions") if '"$ref"' in json.dumps(schema) else ()
        shared = {key: self._root[key] for key in keys if key in self._root}
        text = self._spend(embed_schema(dict(anyOf=[schema], **shared)))
        return self._rule(text, lambda: text)

    def _text(self, schema: dict[str, Any], closing: str) -> str:
        """A string with no escapes, and what closes it."""
        tag = first_atom(closing)
        if "const" in schema:
            if tag in schema["const"]:
                raise _NeedsJson
            return f"{literal(schema['const'])} {self._markup(closing)}"
        plain = self._splitter.split(closing)[0]
        body = f"/(?s:.{_length_range(schema)})/ & ~({_ANYTHING} {literal(tag)} {_ANYTHING})"
        text = self._rule((body, plain), lambda: f"({body}) {literal(plain)}", "TEXT")
        return f"{text} {self._markup(closing.removeprefix(plain))}"


def _in_apostrophes(schema: dict[str, Any]) -> str:
    if "const" in schema:
        return literal(repr(schema["const"]))
    return rf"/'([^'\\]|\\[\\'nrt]){_length_range(schema)}'/"


def _is_simple(schema: dict[str, Any]) -> bool:
    counts = [count for key, count in schema.items() if key.startswith(("min", "max"))]
    valid = all(type(count) is int and count >= 0 for count in counts)
    return valid and schema.keys() - _NOTES <= _OUTSIDE_JSON


def _form_key(start: str) -> str:
    """Text that has no tokens of the markup in it."""
    return f"{start.encode().hex()}:"


def _length_range(schema: dict[str, Any]) -> str:
    return f"{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}}"


class StrictCalls:
    """A constraint that leaves the model free until it names a strict tool in a call, and again
    after that call's arguments."""

    def __init__(
        self,
        grammars: Grammars,
        start: Cursor,
        strict: Collection[str],
        parser: FormatParser,
        detokenizer: Detokenizer,
    ) -> None:
        """`start` is that of the grammar that `from_name` made for `strict`."""
        self._grammars, self._start, self._strict = grammars, start, strict
        self._parser, self._detokenizer = parser, detokenizer
        self._read = self._held_from = 0
        self._call: tuple[tuple[str, int] | None, str] | None = None
        self._cursor: Cursor | None = None

    def __call__(self, generated: list[int]) -> np.ndarray:
        for token in generated[self._read :]:
            self._read += 1
            self._parser.push(self._detokenizer.push(token))
            calling = self._parser.calling
            written = self._parser.scanner.peek(512, calling[1]) if calling else ""
            name = (WORD.match(written) or [""])[0]
            if (calling, name) != self._call:
                self._call, self._cursor, self._held_from = (calling, name), None, self._read
                if calling and name in self._strict:
                    begun = _form_key(calling[0]) + written
                    self._cursor = self._start.after(self._grammars.tokens_of(begun))
        if self._cursor is None:
            return self._grammars.anything
        return self._cursor(generated[self._held_from :])
