"""The exact bytes of single tokens, for log-probabilities. A token may be part of a character."""

from functools import cached_property

from llguidance import LLTokenizer
from tokenizers import Tokenizer


class TokenBytes:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._added = {id: t.content for id, t in tokenizer.get_added_tokens_decoder().items()}

    @cached_property
    def _table(self) -> LLTokenizer | None:
        try:
            return LLTokenizer(self._tokenizer.to_str())
        except ValueError:  # its tokens are whole characters, and have no byte form
            return None

    def __call__(self, id: int) -> bytes:
        if id in self._added:
            return self._added[id].encode()
        if self._table is None or id >= self._table.vocab_size:
            return self._tokenizer.decode([id]).encode()
        return self._table.decode_bytes([id])

    def text(self, id: int) -> str:
        return self(id).decode(errors="backslashreplace")
