"""From tokens to text: incremental decoding, stop strings, and the bytes of single tokens."""

from collections.abc import Collection, Sequence
from itertools import compress
from os.path import commonprefix

from llguidance import LLTokenizer
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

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


class StopStrings:
    """Releases text only once it cannot be the start of a stop string.

    The text ends before the stop string that is completed first, however it was cut into pieces.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self._shown: list[bool] = []  # for each character that is held
        self.found: str | None = None

    @property
    def stopped(self) -> bool:
        return self.found is not None

    def push(self, piece: str, *, hidden: bool = False) -> str:
        """A hidden piece can be part of a stop string, and is never released."""
        if self.stopped:
            return ""
        text = self._held = self._held + piece
        self._shown += [not hidden] * len(piece)
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            end, start = min(found)
            self.found, self._held = text[start:end], text[:start]
            return self.flush()
        return self._release(start_of_overlap(text, self._stops))

    def flush(self) -> str:
        return self._release(len(self._held))

    def _release(self, length: int) -> str:
        text = "".join(compress(self._held[:length], self._shown))
        self._held, self._shown = self._held[length:], self._shown[length:]
        return text


def start_of_overlap(text: str, stops: Sequence[str]) -> int:
    """Where the longest ending of `text` starts that one of `stops` begins with. What comes before
    is released, so each character is passed over once, however much is held."""
    for at in range(len(text) if stops else 0):
        ending = text[at:]
        if any(stop.startswith(ending) for stop in stops):
            return at
    return len(text)


class TokenBytes:
    """For log-probabilities. A token may be part of a character."""

    def __init__(self, tokenizer: Tokenizer, table: LLTokenizer | None) -> None:
        self._tokenizer, self._table = tokenizer, table
        self._added = tokenizer.get_added_tokens_decoder()

    def __call__(self, id: int) -> bytes:
        if added := self._added.get(id):
            # SentencePiece's mark for a space is in some added tokens too, such as Gemma's indents.
            spaced = "▁" in added.content and not added.special
            return (self._within_text(id) if spaced else added.content).encode()
        if self._table is None or self._tokenizer.id_to_token(id) is None:
            return self._within_text(id).encode()
        return self._table.decode_bytes([id]) or b"\xff"  # llguidance drops it, as its own marker

    def _within_text(self, id: int) -> str:
        """Decoders drop the space that opens a text, so the token is read after itself."""
        return self._tokenizer.decode([id, id]).removeprefix(self._tokenizer.decode([id]))

    def is_special(self, id: int) -> bool:
        """Such a token is left out of the text."""
        return id in self._added and self._added[id].special

    def text(self, id: int) -> str:
        return self(id).decode(errors="backslashreplace")
