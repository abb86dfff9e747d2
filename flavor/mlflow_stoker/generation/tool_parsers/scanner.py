"""Reads text that arrives piece by piece, and the literals in it.

Each method that may need more text is a generator, which yields until there is enough. So a parser
is written as if it had the whole text, and what it finds cannot depend on the pieces.
"""

import io
import json
import re
from collections.abc import Callable, Collection, Generator, Iterable
from typing import Any, TypeAlias, TypeVar

from .reply_format import ANY_WORD, atoms
from .schemas import QUOTED, json_type

T = TypeVar("T")
Step: TypeAlias = Generator[None, None, T]
Sink = Callable[[str], Any]

SPACE, WORD = re.compile(r"\s*"), re.compile(r"[\w.-]*")
_ID, _DIGITS = re.compile(r"[\w.:-]*"), re.compile(r"\d*")
_BARE_KEY, _BARE_VALUE = re.compile(r"""[^:=,(){}\[\]"'<]*"""), re.compile(r"[\w.+-]*")
_CONSTANTS = {"true": "true", "false": "false", "none": "null", "null": "null"}
_QUOTES = ('"""', "'''", '"', "'")
_CHUNK = 256  # characters that are looked at in one go


class Scanner:
    def __init__(self, text: str = "", *, ended: bool = False) -> None:
        self._text = io.StringIO(text, newline="")
        self.at, self.ended = 0, ended
        self.ran_out = False  # the latest match failed only because the text ended

    def add(self, piece: str) -> None:
        self._text.seek(0, io.SEEK_END)
        self._text.write(piece)

    def peek(self, length: int = 1, at: int | None = None) -> str:
        self._text.seek(self.at if at is None else at)
        return self._text.read(length)

    def take(self, length: int = 1) -> str:
        text = self.peek(length)
        self.at += len(text)
        return text

    def next(self, length: int = 1) -> Step[str]:
        """What comes next, which is shorter only at the end."""
        while len(text := self.peek(length)) < length and not self.ended:
            yield
        return text

    def one_of(self, texts: Iterable[str]) -> Step[str]:
        """Takes the first of these that comes next, if any does."""
        for text in texts:
            while (seen := self.peek(len(text))) != text and text.startswith(seen):
                if self.ended:
                    break
                yield
            if text and seen == text:
                return self.take(len(text))
        return ""

    def run(self, characters: re.Pattern[str], sink: Sink | None = None) -> Step[str]:
        """Takes all the characters of a class: for `sink`, as they come, or else to return them."""
        taken: list[str] = []
        while (yield from self.next()):
            found = characters.match(chunk := self.peek(_CHUNK))
            if length := found.end() if found else 0:
                (sink or taken.append)(self.take(length))
            if length < len(chunk):
                break
        return "".join(taken)

    def until(self, stops: Collection[str], sink: Sink) -> Step[str]:
        """Takes the text up to one of `stops`, and returns which that was."""
        others = all_but(stops)
        while True:
            yield from self.run(others, sink)
            if (stop := (yield from self.one_of(stops))) or not self.peek():
                return stop
            sink(self.take())

    def match(self, markup: str) -> Step[bool]:
        """Takes this markup, whatever the white space before each part of it, or else nothing."""
        start = self.at
        for atom in (atom for atom in atoms(markup) if not atom.isspace()):
            yield from self.run(SPACE)
            if atom == ANY_WORD or atom.isdigit():  # digits count the calls
                found = yield from self.run(_ID if atom == ANY_WORD else _DIGITS)
            else:
                found = yield from self.one_of([atom])
            if not found:
                self.ran_out, self.at = atom.startswith(self.peek(len(atom))), start
                return False
        return True

    def follows(self, *markups: str, or_end: bool = False) -> Step[bool]:
        """Whether one of these comes next, or as much of it as the output has. Takes nothing."""
        back = self.at
        for markup in markups:
            found, self.at = (yield from self.match(markup)), back
            if found or (or_end and self.ran_out):
                return True
        return False

    def literal(
        self,
        sink: Sink,
        types: Callable[[str], Collection[str]] = lambda key: (),
        quote: str = "",
        within: str = "",
    ) -> Step[None]:
        """Takes a value in brackets, and gives it to `sink` as JSON. It may be JSON, Python or
        keyword arguments; keys need no quotes, and strings may stand between two of `quote`.

        `types` are those that the value of an outermost key should have. `within` closes a bracket
        that has been taken already. What is malformed ends the value early, or is passed on.
        """
        closers, is_key, key, comma = list(within), False, "", ""
        while True:
            yield from self.run(SPACE)
            if mark := (yield from self.one_of("{[(}]),:=")):
                if mark in "{[(":
                    is_key = mark == "{" or (mark == "(" and not closers)
                    closers.append("}" if is_key else "]")
                    sink(comma + ("{" if is_key else "["))
                elif mark in "}])":
                    sink(closers.pop())
                    if not closers:
                        return
                elif mark == ",":
                    is_key = closers[-1] == "}"
                else:
                    is_key = False
                    sink(": ")
                comma = ", " if mark == "," else ""  # held back, since Python allows one too many
                continue
            sink(comma)
            comma, wanted = "", types(key) if len(closers) == 1 and not is_key else ()
            opener = yield from self.one_of([quote, *_QUOTES])
            if opener and not is_key and (not wanted or "string" in wanted):
                sink('"')
                if not (yield from self._string(opener, sink)):
                    return
                sink('"')
                continue
            pieces: list[str] = []
            if not opener:
                text = yield from self.run(_BARE_KEY if is_key else _BARE_VALUE)
                if not text:
                    return
            elif (yield from self._string(opener, pieces.append)):
                text = parse_json(f'"{"".join(pieces)}"') or ""
            else:
                return
            if is_key:
                sink(dumps(key := text if opener else text.strip()))
            elif opener or ("string" in wanted and text.lower() not in ("none", "null")):
                sink(dumps(coerce_value(text, wanted)))
            else:
                sink(_CONSTANTS.get(text.lower(), text))

    def _string(self, quote: str, sink: Sink) -> Step[bool]:
        """Gives the inside of a string as JSON has it, and says whether the string was closed."""
        stops = [quote, "\\"] if quote in _QUOTES else [quote]
        while (stop := (yield from self.until(stops, lambda t: sink(dumps(t)[1:-1])))) == "\\":
            if escape := (yield from self.one_of("\"\\/bfnrtu'")):
                sink("'" if escape == "'" else f"\\{escape}")
            elif self.peek() in ("x", "U") and (
                code := re.fullmatch(
                    r"x([\da-f]{2})|U00((?:10|0[\da-f])[\da-f]{4})",
                    (yield from self.next(3 if self.peek() == "x" else 9)),
                )
            ):
                self.take(len(code[0]))
                sink(dumps(chr(int(code[1] or code[2], 16)))[1:-1])
            else:
                sink("\\\\")
        return bool(stop)


def all_but(texts: Iterable[str]) -> re.Pattern[str]:
    """The characters that none of these texts begins with."""
    firsts = re.escape("".join(sorted({text[:1] for text in texts})))
    return re.compile(f"[^{firsts}]*" if firsts else "(?s:.*)")


def coerce_value(text: str, types: Collection[str]) -> Any:
    """The value that a text spells, if that is one of these types. Otherwise it is the text."""
    source = text.strip()
    source = _CONSTANTS.get(source.lower(), source)
    if (value := parse_json(source)) is None and source != "null" and source[:1] in ("{", "["):
        pieces: list[str] = []
        scanner = Scanner(source, ended=True)
        next(scanner.literal(pieces.append), None)
        value = None if scanner.peek() else parse_json("".join(pieces))
    if (value is None and source != "null") or (isinstance(value, str) and QUOTED not in types):
        return text
    if isinstance(value, float) and value.is_integer() and "number" not in types and types:
        value = int(value) if "integer" in types else value
    fits = json_type(value) in types or (type(value) is int and "number" in types)
    return value if fits or "string" not in types else text


def dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def parse_json(text: str) -> Any:
    """None if it is not JSON, which has no NaN."""
    try:
        return json.loads(text, parse_constant=int)
    except (ValueError, RecursionError):
        return None
