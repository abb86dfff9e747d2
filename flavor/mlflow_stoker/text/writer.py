"""Incremental decoding of one row's output."""

from collections.abc import Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from .stops import StopStrings

_CONTEXT = 8  # tokens of the prompt: enough to hold its last character whole


class TextWriter:
    """Streamed and unstreamed calls both get their text from here, so the two cannot differ."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], stops: Sequence[str]) -> None:
        """`prompt` is text that the output continues. Without it, SentencePiece decoders would
        drop the output's leading space."""
        self._tokenizer = tokenizer
        self._stops = StopStrings(stops)
        self._pieces: list[str] = []
        self._held: list[int] = []  # tokens that are not yet a whole character
        context = list(prompt[-_CONTEXT:])
        while context and "\ufffd" in tokenizer.decode(context):
            del context[0]
        self._stream = DecodeStream(context, skip_special_tokens=True)
        self.stopped = False

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def push(self, token: int) -> str:
        self._held.append(token)
        try:
            piece = self._stream.step(self._tokenizer, token)
        except Exception:
            # A stray byte makes byte-fallback decoders rewrite text that has already been sent,
            # which DecodeStream refuses with a bare Exception. Carry on from the stray byte.
            self._stream = DecodeStream(self._held, skip_special_tokens=True)
            piece = self._tokenizer.decode(self._held)
        if piece is None:
            return ""
        self._held = []
        return self._release(self._stops.push(piece))

    def flush(self) -> str:
        rest = self._stops.push(self._tokenizer.decode(self._held)) if self._held else ""
        self._held = []
        return self._release(rest + self._stops.flush())

    def _release(self, text: str) -> str:
        self.stopped = self._stops.stopped
        self._pieces.append(text)
        return text
