"""One answer of a chat, as reasoning, content and calls. Each protocol has its form for them."""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import groupby
from typing import Literal

from ..engine.batch import Token
from ..engine.events import Delta, Finished
from ..engine.job import Job
from ..errors import EngineError
from .tool_parsers.parser import Cutoff, Fragment, Parser
from .tool_parsers.scanner import parse_json
from .tools import ENFORCE, Toolbox

Kind = Literal["reasoning", "content", "call"]


@dataclass(eq=False)
class Part:
    kind: Kind
    index: int  # among the reply's parts
    texts: list[str] = field(default_factory=list)
    tokens: list[Token] = field(default_factory=list)  # those that content was written with
    name: str = ""
    id: str = ""
    number: int = 0  # among the reply's calls

    @property
    def text(self) -> str:
        """For a call, its arguments as JSON."""
        return "".join(self.texts)


@dataclass(frozen=True)
class Piece:
    """What has just been added to a part."""

    part: Part
    text: str
    tokens: list[Token]
    opens: bool


@dataclass(frozen=True)
class Reading:
    """How the outputs of one request are to be read."""

    new_parser: Callable[[], Parser]
    toolbox: Toolbox | None
    new_call_id: Callable[[], str]
    constrained: bool  # the whole answer is held to a grammar
    streamed: bool
    shows_reasoning: bool


class Reply:
    def __init__(self, reading: Reading, job: Job) -> None:
        self.parts: list[Part] = []
        self.reason = ""  # OpenAI's `finish_reason`
        self.stop_string: str | None = None
        self.reasoning_tokens = 0
        self._error: EngineError | None = None
        self._reading, self._job, self._parser = reading, job, reading.new_parser()
        self._offsets: list[int] = []  # of each token in the text
        self._unplaced: deque[Delta] = deque()
        self._length = self._calls = 0
        self._answer_at: int | None = None
        self._surplus = False  # the latest call is one more than is allowed

    def feed(self, event: Delta | Finished) -> list[Piece] | None:
        """What a stream sends for the event, or None if the reply is not streamed."""
        pieces = self._read(event)
        if not self._reading.streamed:
            return None
        self.raise_if_failed()
        return pieces

    def raise_if_failed(self) -> None:
        if self._error:
            raise self._error

    def _read(self, event: Delta | Finished) -> list[Piece]:
        if isinstance(event, Delta):
            self._offsets.append(event.offset)
            self._unplaced.append(event)
            self._length += len(event.text)
            return self._place(self._parser.push(event.text))
        self.stop_string = getattr(self._job.detokenizer, "stop_string", None)
        cut: Cutoff = "length" if event.reason == "length" else "stop" if self.stop_string else ""
        pieces = self._place(self._parser.push(event.value[self._length :], last=True, cut=cut))
        self._conclude(cut)
        if self.of_kind("reasoning"):
            start = self._answer_at
            before = sum(offset < start for offset in self._offsets) if start else 0
            self.reasoning_tokens = before or event.completion_tokens
        return pieces

    def of_kind(self, kind: Kind) -> list[Part]:
        return [part for part in self.parts if part.kind == kind]

    def _place(self, found: list[Fragment]) -> list[Piece]:
        pieces, toolbox = [], self._reading.toolbox
        for _, run in groupby(found, lambda each: each.at if each.kind == "name" else each.kind):
            spans = list(run)
            kind, text = spans[0].kind, "".join(span.text for span in spans)
            if kind != "reasoning" and self._answer_at is None:
                self._answer_at = spans[0].at
            if kind == "reasoning":
                pieces.append(self._add(kind, text if self._reading.shows_reasoning else ""))
            elif kind == "content" and not (toolbox and toolbox.forced):
                pieces.append(self._add(kind, text, self._tokens_of(spans)))
            elif kind == "name":
                self._surplus = bool(toolbox and not toolbox.parallel and self._calls)
                pieces += [] if self._surplus else [self._open_call(text)]
            elif kind == "arguments" and text and not self._surplus:
                pieces.append(self._add("call", text))
            elif kind == "broken" and not self._surplus:
                self._take_back(spans)
        return pieces

    def _open_call(self, name: str) -> Piece:
        id = self._reading.new_call_id()
        self.parts.append(Part("call", len(self.parts), name=name, id=id, number=self._calls))
        self._calls += 1
        return Piece(self.parts[-1], "", [], opens=True)

    def _take_back(self, spans: list[Fragment]) -> None:
        if self._reading.streamed:  # it has been sent
            message = f"The model's call of {self.parts[-1].name} is not valid JSON. {ENFORCE}"
            self._error = self._error or EngineError(message)
        self.parts.pop()
        self._calls -= 1
        self._add("content", spans[0].text, self._tokens_of(spans))

    def _tokens_of(self, spans: list[Fragment]) -> list[Token]:
        tokens = []
        for span in spans:
            while self._unplaced and self._unplaced[0].offset < span.at + len(span.text):
                if (delta := self._unplaced.popleft()).offset >= span.at:
                    tokens.append(delta.token)
        return tokens

    def _add(self, kind: Kind, text: str, tokens: Iterable[Token] = ()) -> Piece:
        if opens := not self.parts or self.parts[-1].kind != kind:
            self.parts.append(Part(kind, len(self.parts)))
        piece = Piece(self.parts[-1], text, list(tokens), opens)
        piece.part.texts.append(text)
        piece.part.tokens += piece.tokens
        return piece

    def _conclude(self, cut: Cutoff) -> None:
        """`length` is what says that an output was cut short, by a limit or by a stop string."""
        calls = [(call.name, parse_json(call.text)) for call in self.of_kind("call")]
        whole = [(name, arguments) for name, arguments in calls if arguments is not None]
        if (toolbox := self._reading.toolbox) and not self._reading.constrained:
            for name, arguments in whole:
                self._error = self._error or toolbox.check_call(name, arguments)
        if cut == "length" or whole != calls or (cut and self._reading.constrained and not calls):
            self.reason = "length"
        else:
            self.reason = "tool_calls" if calls else "stop"
