"""The `token-classification` task. Entities are grouped as transformers' pipeline groups them."""

from collections.abc import Iterator
from functools import partial
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa

from ..cancellation import raise_if_stopped
from ..model_info.checkpoint import Head
from ..preprocess.windows import END, START, WindowedText, strip_span
from ..services.encoding import Encoding
from ..services.output_processor import OutputProcessor, Result, Row
from ..services.services import Services
from .encoding import SpanTask, WindowParams, softmax

_OUTSIDE = "O"


class EntityParams(WindowParams):
    aggregation_strategy: Literal["none", "simple", "first", "average", "max"] | None = None


class _Entity(NamedTuple):
    label: str
    start: int
    end: int
    score: float

    def to_result(self, text: str) -> Result:
        raise_if_stopped()
        text, start, end = strip_span(text, self.start, self.end)
        return {"label": self.label, "text": text, "start": start, "end": end, "score": self.score}


class TokenClassification(SpanTask[EntityParams]):
    name = "token-classification"
    head = Head.TOKEN_CLASSIFY
    Params = EntityParams

    def __init__(self, services: Services, model_name: str) -> None:
        super().__init__(services, model_name)
        tokenizer = services.config.checkpoint.tokenizer
        self._labels = services.config.checkpoint.config.id2label
        self._unknown, self._piece = tokenizer.unk_token, tokenizer.backend_tokenizer.id_to_token
        self._marks_subwords = getattr(
            tokenizer.backend_tokenizer.model, "continuing_subword_prefix", None
        )

    @classmethod
    def outputs(cls, params: EntityParams) -> pa.Schema:
        span = {"text": pa.string(), "start": pa.int64(), "end": pa.int64()}
        entity = pa.struct({"label": pa.string(), **span, "score": pa.float64()})
        return pa.schema({"entities": pa.list_(entity)})

    def begin(self, row: Row, params: EntityParams, *, stream: bool = False) -> OutputProcessor:
        text, strategy = self._text(row, "text"), params.aggregation_strategy or "simple"
        (passage,) = self._windows.cover(text, params.stride)
        return Encoding(passage.inputs, partial(self._find_entities, text, passage, strategy))

    def _find_entities(
        self, text: str, passage: WindowedText, strategy: str, logits: list[np.ndarray]
    ) -> Result:
        found = []
        for window, own in zip(passage.windows, logits, strict=True):
            raise_if_stopped()
            tokens = passage.tokens[window, : END + 1].tolist()
            scores, words = softmax(own[passage.inside(window)]), []
            starts = [
                at
                for at, token in enumerate(tokens)
                if strategy in ("none", "simple") or not (at and self._continues(text, *token))
            ]
            for start, stop in zip(starts, [*starts[1:], len(tokens)], strict=False):
                chances = _pool_word(scores[start:stop], strategy)
                best, span = int(chances.argmax()), (tokens[start][START], tokens[stop - 1][END])
                words.append(_Entity(self._labels[best], *span, float(chances[best])))
            entities = words if strategy == "none" else _group_words(words)
            found += [entity for entity in entities if entity.label != _OUTSIDE]
        kept = _drop_overlaps(found) if len(logits) > 1 else found
        return {"entities": [entity.to_result(text) for entity in kept]}

    def _continues(self, text: str, id: int, start: int, end: int) -> bool:
        """Whether a token is part of the word before it."""
        if (piece := self._piece(id)) == self._unknown:
            return False
        if self._marks_subwords:
            return len(piece) != end - start
        return start > 0 and " " not in text[start - 1 : start + 1]


def _pool_word(scores: np.ndarray, strategy: str) -> np.ndarray:
    """One probability for each label, from those of the word's tokens."""
    if strategy == "average":
        return scores.mean(0)
    return scores[scores.max(1).argmax() if strategy == "max" else 0]


def _group_words(words: list[_Entity]) -> Iterator[_Entity]:
    """Neighbours of one kind are one entity, unless a `B-` label begins another."""
    groups: list[list[_Entity]] = []
    for word in words:
        if groups and _kind(word) == _kind(groups[-1][-1]) and not word.label.startswith("B-"):
            groups[-1].append(word)
        else:
            groups.append([word])
    for group in groups:
        score = sum(word.score for word in group) / len(group)
        yield _Entity(group[0].label.split("-", 1)[-1], group[0].start, group[-1].end, score)


def _kind(word: _Entity) -> str:
    return word.label[2:] if word.label.startswith(("B-", "I-")) else word.label


def _drop_overlaps(entities: list[_Entity]) -> list[_Entity]:
    """Where windows overlap, the longer entity stands, and then the surer."""
    kept: list[_Entity] = []
    for entity in sorted(entities, key=lambda entity: entity.start):
        raise_if_stopped()
        if kept and entity.start < kept[-1].end:
            kept[-1] = max(kept[-1], entity, key=lambda e: (e.end - e.start, e.score))
        else:
            kept.append(entity)
    return kept
