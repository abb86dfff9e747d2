"""The exact bytes of single tokens, for log-probabilities. A token may be part of a character."""

from functools import cached_property

from llguidance import LLTokenizer
from tokenizers import Tokenizer


class TokenBytes:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._added = tokenizer.get_added_tokens_decoder()

    @cached_property
    def _table(self) -> LLTokenizer | None:
        try:
            return LLTokenizer(self._tokenizer.to_str())
        except ValueError:  # its tokens are whole characters, and have no byte form
            return None

    def __call__(self, id: int) -> bytes:
        if added := self._added.get(id):
            # SentencePiece's mark for a space is in some added tokens too, such as Gemma's indents.
            spaced = "▁" in added.content and not added.special
            return (self._within_text(id) if spaced else added.content).encode()
        if self._table is None or id >= self._table.vocab_size:
            return self._within_text(id).encode()
        return self._table.decode_bytes([id])

    def _within_text(self, id: int) -> str:
        """Decoders drop the space that opens a text, so the token is read after itself."""
        return self._tokenizer.decode([id, id]).removeprefix(self._tokenizer.decode([id]))

    def is_special(self, id: int) -> bool:
        """Such a token is left out of the text."""
        return id in self._added and self._added[id].special

    def text(self, id: int) -> str:
        return self(id).decode(errors="backslashreplace")
