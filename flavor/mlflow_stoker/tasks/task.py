"""What every task has in common. The rest of the package knows tasks only through this."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Generic, TypeVar

import pyarrow as pa

from ..errors import InputError
from ..model_info.checkpoint import Checkpoint, Head
from ..model_info.engine_config import EngineConfig
from ..params import Params
from ..services.output_processor import OutputProcessor, Result, Row
from ..services.services import Services
from .columns import TRUNCATED, Inputs

P = TypeVar("P", bound=Params)


class Task(ABC, Generic[P]):
    name: ClassVar[str]
    head: ClassVar[Head]
    Params: type[P] = Params  # type: ignore[assignment]  # the signature takes its types from it
    required: ClassVar[tuple[str, ...]]  # the columns that `begin` reads
    optional: ClassVar[tuple[str, ...]] = ()
    media: ClassVar[tuple[str, ...]] = ()  # those of them that hold images or audio
    suffixes: ClassVar[tuple[str, ...]] = ()  # of the files in a folder that such a column takes
    example: ClassVar[Row]  # a cheap row, which a new deployment must answer
    needs: ClassVar[Mapping[str, Any]] = {}  # params that no call can do without, with examples
    main_output: ClassVar[str | None] = None  # what is evaluated, if not the whole result
    streams: ClassVar[bool] = False
    span_type: ClassVar[str] = "TASK"  # in MLflow's traces
    span_attributes: ClassVar[Mapping[str, str]] = {}
    tabular: ClassVar[bool] = True  # otherwise its rows are requests in OpenAI's shape
    columns_only: ClassVar[tuple[str, ...]] = ()  # params that have no one type for a signature
    unrepeatable: ClassVar[tuple[str, ...]] = ()  # outputs that batch jobs leave out

    def __init__(self, engine_config: EngineConfig, model_name: str) -> None:
        self.model_name = model_name
        self.services = Services(engine_config, self.name)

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
        return Inputs(cls.required, cls.optional, cls.media)

    @classmethod
    def options(cls) -> list[str]:
        """The optional columns that say how a row is answered, and not what it asks."""
        return [name for name in cls.optional if name in cls.Params.model_fields]

    def example_for(self, params: P) -> Row:
        """The example, in the columns that these params call for."""
        inputs, example = self.inputs(params), self.example
        row = dict.fromkeys(inputs.quoted, example[self.required[-1]])
        names = (*inputs.names, *self.options())
        return row | {n: example[n] for n in names if n in example and n not in row}

    @classmethod
    def require_needs(cls, params: P) -> None:
        """For a call's params. A model may be logged without them."""
        for name in cls.needs:
            if not getattr(params, name):
                raise InputError(f"{cls.name} needs the param `{name}`. Give it, or log a default.")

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
    def is_one_cell(cls, items: Sequence[Any]) -> bool:
        """Whether a list given to `predict` is one row's input, and not a list of rows."""
        return False

    def check_params(self, params: P) -> None:
        """Refuse, once for the call, params that would fail every row."""

    def start(self, row: Row, params: P, *, stream: bool = False) -> OutputProcessor:
        """`begin`, for a row in the columns of `inputs`."""
        return self.begin(row, params, stream=stream)

    @abstractmethod
    def begin(self, row: Row, params: P, *, stream: bool = False) -> OutputProcessor:
        """Validate and tokenize one row. Raises InputError."""

    def check_storable(self, row: Row) -> None:
        """Refuse, in a batch job, a row whose result `outputs` has no place for."""

    def stored(self, result: Result) -> Result:
        """The result as a batch job keeps it: the same however often the row is scored."""
        return result
