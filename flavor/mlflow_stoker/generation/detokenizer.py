"""Incremental decoding of one row's output."""

from collections.abc import Collection, Sequence
from os.path import commonprefix

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from .stops import StopStrings

_CONTEXT = 8  # tokens of the prompt: enough to hold its last character whole
_UNFINISHED = "\ufffd"  # what decoders write for part of a character


class Detokenizer:
    """Streamed and unstreamed calls both get their text from here, so the two cannot differ.

    Special tokens are left out of the text, but for those in `shown`. A stop string counts whether
    it is in what the model wrote, special tokens and all, or in the text without them.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        stops: Sequence[str],
        shown: Collection[str] = (),
    ) -> None:
        """`prompt` is text that the output continues. Without it, SentencePiece decoders would
        drop the output's leading space."""
        self._tokenizer = tokenizer
        self._shown = shown
        self._in_tokens, self._in_text = StopStrings(stops), StopStrings(stops)
        self._pieces: list[str] = []
        self._held: list[int] = []  # tokens that are not yet a whole character
        self._decoded = 0  # characters, with those that wait on a stop string
        self._stream = DecodeStream(_context(tokenizer, prompt), skip_special_tokens=True)
        self.offset = 0

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    @property
    def stopped(self) -> bool:
        return self._in_tokens.stopped or self._in_text.stopped

    @property
    def stop_string(self) -> str | None:
        return self._in_tokens.found or self._in_text.found

    def push(self, token: int) -> str:
        earlier = self._tokenizer.decode(self._held) if self._held else ""
        piece = self._step(token)
        if piece is not None:
            self.offset = self._decoded + len(commonprefix([earlier, piece]))  # noqa: RUF071
            return self._write(piece)
        self.offset = self._decoded + len(earlier.rstrip(_UNFINISHED))
        special = self._special(token)
        return self._write(special, hidden=special not in self._shown)

    def flush(self) -> str:
        text = self._write(self._tokenizer.decode(self._held)) if self._held else ""
        self._held = []
        rest = self._in_text.push(self._in_tokens.flush()) + self._in_text.flush()
        self._pieces.append(rest)
        return text + rest

    def _step(self, token: int) -> str | None:
        self._held.append(token)
        try:
            piece = self._stream.step(self._tokenizer, token)
        except Exception:
            # A stray byte makes byte-fallback decoders rewrite text that has already been sent,
            # which DecodeStream refuses with a bare Exception. Carry on from the stray byte.
            self._stream = DecodeStream(self._held, skip_special_tokens=True)
            piece = self._tokenizer.decode(self._held)
        if piece is not None:
            self._held = []
        return piece

    def _special(self, token: int) -> str:
        """How a token is spelt if decoding skips it, and otherwise nothing."""
        decode = self._tokenizer.decode
        skipped = not decode([token]) and decode([token], skip_special_tokens=False)
        return (self._tokenizer.id_to_token(token) or "") if skipped else ""

    def _write(self, piece: str, *, hidden: bool = False) -> str:
        self._decoded += 0 if hidden else len(piece)
        text = self._in_text.push(self._in_tokens.push(piece, hidden=hidden))
        self._pieces.append(text)
        return text


def _context(tokenizer: Tokenizer, prompt: Sequence[int]) -> list[int]:
    """The end of the prompt, in whole characters."""
    context = list(prompt[-_CONTEXT:])
    while _UNFINISHED in (text := tokenizer.decode(context)):
        del context[0]
    if not text and tokenizer.decode(list(prompt)):
        # It ends in special tokens, or in a U+FFFD of its own, which DecodeStream would take for
        # an unfinished character. Any other text tells the decoder that this is not the start.
        return tokenizer.encode("a", add_special_tokens=False).ids
    return context
