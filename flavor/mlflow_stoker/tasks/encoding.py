"""What the tasks that run an encoder share."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice, repeat
from typing import ClassVar, NamedTuple, TypeVar, cast

import numpy as np
import pyarrow as pa
import torch

from ..engine.events import Event, Failed, Finished
from ..engine.job import EncodeJob
from ..errors import InputError, StokerError
from ..model_info.checkpoint import Checkpoint, tuned_head
from ..params import TextParams
from ..preprocess.encoder_input import EncoderInput
from ..preprocess.tokenizer import require_text
from ..services.encoding import Encoding, require_head, slice_inputs
from ..services.output_processor import OutputProcessor, Result, Row
from ..services.services import Services
from ..validation import NonNegative
from .columns import TRUNCATED, Inputs
from .text import P, TextTask

NumberedRow = tuple[int, Row | InputError]


class RowSlice(NamedTuple):
    """Rows of a table that go through the engine as one job."""

    positions: tuple[int, ...]
    job: EncodeJob
    answer: Callable[[np.ndarray], Result]  # of each row, from its output

    def outcomes(self, end: Event) -> Iterator[tuple[int, Result | StokerError]]:
        outputs = repeat(end.error) if isinstance(end, Failed) else cast(Finished, end).outputs
        for position, own in zip(self.positions, outputs, strict=False):
            if isinstance(own, StokerError):
                yield position, own
            else:
                yield position, self.answer(cast(np.ndarray, own))


class EncoderTask(TextTask[P]):
    columns = Inputs(("text",))
    example: ClassVar[Row] = {"text": "Hi"}
    truncates = True
    takes_blanks = False  # only for the callers of an old flavor, which scored them

    def _text(self, row: Row, name: str) -> str:
        return require_text(row.get(name), name, allow_blank=self.takes_blanks)


class SlicedTask(EncoderTask[P]):
    """Each row is one input, a text or a pair, so many can be tokenized and submitted together."""

    _input: EncoderInput

    def _read_texts(self, row: Row) -> tuple[str, str | None]:
        return self._text(row, "text"), None

    def _prompt(self, params: P) -> tuple[str, int]:
        """With the number of leading tokens that pooling leaves out."""
        return "", 0

    @abstractmethod
    def _answer(self, params: P, output: np.ndarray) -> Result: ...

    def begin(self, row: Row, params: P, *, stream: bool = False) -> OutputProcessor:
        prompt, unpooled = self._prompt(params)
        encoded = self._input.encode(*self._read_texts(row), prompt=prompt)
        return Encoding([encoded], lambda outputs: self._answer(params, outputs[0]), unpooled)

    def slice_rows(self, rows: list[NumberedRow], params: P) -> list[RowSlice | NumberedRow]:
        """A row that has a template, or may be truncated or refused, is left as it is, for `start`.
        The rest are sorted as the batcher sorts them, so that slices finish one after another."""
        texts = {}
        for position, row in rows if params.template is None else ():
            if not isinstance(row, InputError):
                with suppress(InputError):
                    texts[position] = self._read_texts(row)
        prompt, unpooled = self._prompt(params)
        encoded = self._input.encode_short(texts, prompt)
        order = sorted(encoded, key=lambda at: (len(encoded[at].tokens), encoded[at].tokens))
        jobs, positions = slice_inputs([encoded[at] for at in order], unpooled), iter(order)

        def answer(output: np.ndarray) -> Result:
            return self._answer(params, output) | {TRUNCATED: False}

        slices = (RowSlice(tuple(islice(positions, job.rows)), job, answer) for job in jobs)
        return [*(row for row in rows if row[0] not in encoded), *slices]


class WindowParams(TextParams):
    stride: NonNegative | None = None


W = TypeVar("W", bound=WindowParams)


class Windowed(EncoderTask[W]):
    """It reads a text of any length."""

    truncates = False

    def __init__(self, services: Services, model_name: str) -> None:
        super().__init__(services, model_name)
        self._windows = services.splitter

    def check_params(self, params: W) -> None:
        self._windows.check_stride(params.stride)


class SpanTask(Windowed[W]):
    """It finds spans of a text, with a head that was trained for just that."""

    @classmethod
    def suits(cls, checkpoint: Checkpoint) -> bool:
        return tuned_head(checkpoint.architecture) is cls.head

    @classmethod
    def check(cls, checkpoint: Checkpoint) -> None:
        require_head(checkpoint, cls.head, cls.name.replace("-", " "))

    def check_params(self, params: W) -> None:
        super().check_params(params)
        if params.template and self.may_truncate(self.services.config.settings.truncation):
            raise InputError(
                "`truncation` would cut the cells of the `template`, and move the offsets of all "
                "that follows them. Load without it, to read long texts in windows."
            )


def top_schema(name: str, top_k: int | None) -> pa.Schema:
    more = {f"{name}s": pa.list_(pa.string()), "scores": pa.list_(pa.float64())} if top_k else {}
    return pa.schema({name: pa.string(), "score": pa.float64(), **more})


def pick_top(
    name: str, scores: torch.Tensor, top_k: int | None, spell: Callable[[int], str]
) -> Result:
    """The best label or token, and with `top_k` a list of the best."""
    values, ids = (part.tolist() for part in scores.topk(min(top_k or 1, len(scores))))
    names = list(map(spell, ids))
    more = {f"{name}s": names, "scores": values} if top_k else {}
    return {name: names[0], "score": values[0], **more}


def softmax(logits: np.ndarray) -> np.ndarray:
    return torch.from_numpy(logits).softmax(-1).numpy()
