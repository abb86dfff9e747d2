"""What every task has in common. The rest of the package knows tasks only through this."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import ClassVar, Generic, Self, TypeVar

import pyarrow as pa

from ..errors import InputError
from ..model_info.checkpoint import Checkpoint, Head
from ..model_info.engine_config import EngineConfig
from ..model_info.lora import WEIGHTS
from ..params import Params
from ..services.output_processor import OutputProcessor, Result, Row
from ..services.services import Services
from .calibration import Calibration
from .columns import TRUNCATED, Inputs
from .labels import Labels

P = TypeVar("P", bound=Params)


class Task(ABC, Generic[P]):
    name: ClassVar[str]
    head: ClassVar[Head]
    Params: type[P] = Params  # type: ignore[assignment]  # the signature takes its types from it
    columns: ClassVar[Inputs] = Inputs(())  # those that `begin` reads
    example: ClassVar[Row]  # a cheap row, which a new deployment must answer
    main_output: ClassVar[str | None] = None  # what is evaluated, if not the whole result
    streams: ClassVar[bool] = False
    span_type: ClassVar[str] = "TASK"  # in MLflow's traces
    files: ClassVar[tuple[str, ...]] = ()  # that change its answers, if a checkpoint has them
    tabular: ClassVar[bool] = True  # otherwise its rows are requests in OpenAI's shape
    calibration: Calibration | None = None  # the version's, which its load puts here

    def __init__(self, services: Services, model_name: str) -> None:
        """A task takes the services that it needs here, so that their refusals come at load."""
        self.services, self.model_name = services, model_name
        self._latest_call: tuple[P, Calibration | None] | None = None  # its rows share their params
        self._digest = cache(_digest_adapter)

    @classmethod
    def create(cls, config: EngineConfig, model_name: str) -> Self:
        return cls(Services(config, cls.name), model_name)

    @classmethod
    def suits(cls, checkpoint: Checkpoint) -> bool:
        """Whether this is the task of a checkpoint for which none was named."""
        return False

    @classmethod
    def check(cls, checkpoint: Checkpoint) -> None:
        """Refuse a checkpoint that cannot do this task, without reading its weights."""

    @classmethod
    def inputs(cls, params: P) -> Inputs:
        """The columns that a caller gives."""
        return cls.columns

    @classmethod
    def options(cls) -> list[str]:
        """The optional columns that say how a row is answered, and not what it asks."""
        return [name for name in cls.columns.optional if name in cls.Params.model_fields]

    def example_for(self, params: P) -> Row:
        """The example, in the columns that these params call for."""
        inputs, example = self.inputs(params), self.example
        row = dict.fromkeys(inputs.quoted, example[self.columns.required[-1]])
        # The example's `max_tokens` would refuse a choice that is longer.
        names = (*inputs.names, *(() if getattr(params, "choices", None) else self.options()))
        return row | {n: example[n] for n in names if n in example and n not in row}

    @classmethod
    @abstractmethod
    def outputs(cls, params: P) -> pa.Schema:
        """The columns that `begin` fills. A field that is not `optional` always has a value."""

    @classmethod
    def may_truncate(cls, truncation: str | None) -> bool:
        """Whether, under that setting, its results say which rows were truncated."""
        return False

    @classmethod
    def result_schema(cls, params: P, truncation: str | None) -> pa.Schema:
        """The signature, Spark's type and pandas' dtypes are all derived from this."""
        mark = [(TRUNCATED, pa.bool_())] if cls.may_truncate(truncation) else []
        return pa.schema([*cls.outputs(params), *mark, ("error", pa.string())])

    @classmethod
    def is_one_cell(cls, items: Sequence[object]) -> bool:
        """Whether a list given to `predict` is one row's input, and not a list of rows."""
        return False

    def check_params(self, params: P) -> None:
        """Refuse, once for the call, params that would fail every row."""

    def labels(self, params: P) -> Labels | None:
        """What its `scores` are the probabilities of, if they are any."""
        return None

    def calibration_for(self, params: P) -> Calibration | None:
        """The one to apply to a call's scores. Refuses params that it was not fitted with."""
        if self.calibration is None:
            if getattr(params, "calibrated", None):
                raise InputError("`calibrated` needs a model that was logged with `calibration`.")
            return None
        if (latest := self._latest_call) is None or latest[0] is not params:
            load = self.describe_load(self.calibration.params.get("adapter"))
            latest = self._latest_call = params, self.calibration.for_call(params, load)
        return latest[1]

    def describe_load(self, adapter: str | None) -> dict[str, object]:
        """What scores depend on beside the params. `dtype` is left out, since hosts differ in it
        and it only rounds."""
        config = self.services.config
        folder = (config.settings.adapters or {}).get(adapter or "")
        return {
            "task": self.name,
            "quantization": config.quantization,
            "image_options": config.settings.image_options,
            "adapters": folder and self._digest(folder),
        }

    def begin_call(self, params: P) -> OutputProcessor | None:
        """Work that all the rows of a call share, which is finished before they begin."""
        return None

    def start(self, row: Row, params: P, *, stream: bool = False) -> OutputProcessor:
        """`begin`, for a row in the columns of `inputs`."""
        return self.begin(row, params, stream=stream)

    @abstractmethod
    def begin(self, row: Row, params: P, *, stream: bool = False) -> OutputProcessor:
        """Validate and tokenize one row. Raises InputError."""

    def check_storable(self, row: Row) -> None:
        """Refuse, in a batch job, a row whose result `outputs` has no place for."""

    def copy_result(self, result: Result) -> Result:
        """For an equal row. A table's results reach callers through Arrow, which copies them."""
        return result

    def make_repeatable(self, result: Result) -> Result:
        """The result as a batch job keeps it: the same however often the row is scored."""
        return result


def _digest_adapter(folder: str) -> str:
    with Path(folder, WEIGHTS).open("rb") as weights:
        return hashlib.file_digest(weights, "sha256").hexdigest()
