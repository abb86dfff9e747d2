"""What every task has in common. The rest of the package knows tasks only through this."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from pydantic import BaseModel

from ..engine.events import Delta, Finished
from ..engine.job import Job
from ..errors import InputError, StokerError, error_body
from ..model_info.checkpoint import Checkpoint, Head
from ..model_info.engine_config import EngineConfig
from ..params import Params
from ..preprocess.media_cells import split_cell
from ..template import Filled, Template, parse_template
from .columns import Fields, Inputs
from .fitting import fit_to_context

Row = Mapping[str, Any]
PLAIN_TEXT = "text/plain"  # the one key of a result that a route sends as it stands


class OutputProcessor(ABC):
    """One row or request in flight. It knows nothing of threads or transports: a consumer submits
    its jobs, whose keys count from 0, and feeds it their events until it is done."""

    def __init__(self, jobs: list[Job], *, truncated: int = 0) -> None:
        self.jobs = jobs
        self.truncated = truncated  # how many of its inputs were cut
        self._finished: dict[int, Finished] = {}

    @property
    def done(self) -> bool:
        return len(self._finished) == len(self.jobs)

    @property
    def finished(self) -> list[Finished]:
        return [self._finished[key] for key in sorted(self._finished)]

    def feed(self, key: int, event: Delta | Finished) -> list[dict[str, Any]]:
        """Take in an event of one job, and return the chunks that a stream sends for it."""
        if isinstance(event, Finished):
            self._finished[key] = event
        return []

    @abstractmethod
    def result(self) -> dict[str, Any]:
        """The whole answer, once done."""

    def failure(self, error: StokerError) -> dict[str, Any]:
        """The last chunk of a stream that has failed."""
        return error_body(error)


@dataclass(frozen=True)
class Route:
    """A path of `stoker serve`. The JSON posted to it is one row, and the answer is its result."""

    path: str
    request: type[BaseModel]  # what `begin` validates that row with
    keys: tuple[str, ...]  # that every answer has
    vectors: bool = False  # it is quick to begin, and its answer is mostly floats
    aliases: tuple[str, ...] = ()  # other paths for the same
    computes: bool = True  # otherwise it answers without the engine, and is not traced
    named_events: bool = False  # a stream names each event by its `type`, and has no `[DONE]`
    form: bool = False  # the row is posted as multipart/form-data, and not as JSON
    error_body: Callable[[StokerError], dict[str, Any]] = error_body


class Task(ABC):
    name: ClassVar[str]
    head: ClassVar[Head]
    Params: ClassVar[type[Params]] = Params  # the signature takes its types from these
    required: ClassVar[tuple[str, ...]]  # the columns that `begin` reads; a template makes the last
    optional: ClassVar[tuple[str, ...]] = ()
    media: ClassVar[tuple[str, ...]] = ()  # those of them that hold images or audio
    suffixes: ClassVar[tuple[str, ...]] = ()  # of the files in a folder that such a column takes
    example: ClassVar[Row]  # a cheap row, which a new deployment must answer
    needs: ClassVar[Mapping[str, Any]] = {}  # params that no call can do without, with examples
    main_output: ClassVar[str | None] = None  # what is evaluated, if not the whole result
    route: ClassVar[Route | None] = None
    streams: ClassVar[bool] = False
    span_type: ClassVar[str] = "TASK"  # in MLflow's traces
    span_attributes: ClassVar[Mapping[str, str]] = {}
    tabular: ClassVar[bool] = True  # otherwise its rows are requests in OpenAI's shape
    columns_only: ClassVar[tuple[str, ...]] = ()  # params that have no one type for a signature
    unrepeatable: ClassVar[tuple[str, ...]] = ()  # outputs that batch jobs leave out

    def __init__(self, engine_config: EngineConfig, model_name: str) -> None:
        self.model_name = model_name
        self._engine_config = engine_config

    @classmethod
    def suits(cls, checkpoint: Checkpoint) -> bool:
        """Whether this is the task of a checkpoint for which none was named."""
        return False

    @classmethod  # noqa: B027
    def check(cls, checkpoint: Checkpoint) -> None:
        """Refuse a checkpoint that cannot do this task, without reading its weights."""

    @classmethod
    def inputs(cls, params: Any) -> Inputs:
        """The columns that a caller gives. A table that a template reads was not made for the
        model, so its `temperature` is data unless `option_columns` names it. An `adapter` cannot
        be mistaken, since it must be one that the model holds."""
        if (template := _template(params)) is None:
            return Inputs(cls.required, cls.optional, cls.media)
        required = tuple(dict.fromkeys([*cls.required[:-1], *template.columns])) or cls.media
        media = tuple(name for name in cls.media if name not in template.columns)
        read = ("adapter", *(getattr(params, "option_columns", None) or ()))
        options = (name for name in cls.options() if name not in read)
        return Inputs(required, cls.optional, media, template.columns).without(*required, *options)

    @classmethod
    def options(cls) -> list[str]:
        """The optional columns that say how a row is answered, and not what it asks."""
        return [name for name in cls.optional if name in cls.Params.model_fields or not cls.tabular]

    def example_for(self, params: Any) -> Row:
        """The example, in the columns that these params call for."""
        inputs, example = self.inputs(params), self.example
        row = dict.fromkeys(inputs.quoted, example[self.required[-1]])
        names = (*inputs.names, *self.options())
        return row | {n: example[n] for n in names if n in example and n not in row}

    @classmethod
    def require_needs(cls, params: Any) -> None:
        """For a call's params. A model may be logged without them."""
        for name in cls.needs:
            if not getattr(params, name):
                raise InputError(f"{cls.name} needs the param `{name}`. Give it, or log a default.")

    @classmethod
    @abstractmethod
    def outputs(cls, params: Any) -> Fields:
        """The columns of a result, without `error`."""

    @classmethod
    def is_one_cell(cls, items: Sequence[Any]) -> bool:
        """Whether a list given to `predict` is one row's input, and not a list of rows."""
        return False

    def check_params(self, params: Any) -> None:  # noqa: B027
        """Refuse, once for the call, params that would fail every row."""

    def start(self, row: Row, params: Any, *, stream: bool = False) -> OutputProcessor:
        """`begin`, for a row in the columns of `inputs`, or one whose text is `Filled` already."""
        if not self.tabular:
            return self.begin(row, params, stream=stream)
        *others, main = self.required
        if not isinstance(filled := row.get(main), Filled):
            if (template := _template(params)) is None:
                return self.begin(row, params, stream=stream)
            filled = template.filled(row)
            if filled.cells and not any(cell.strip() for cell in filled.cells.values()):
                raise InputError(f"Every cell of the template is blank: {', '.join(filled.cells)}.")
            row = {n: cell for n, cell in row.items() if n in others or n not in filled.cells}
        if not (filled.cells or any(split_cell(row.get(name)) for name in self.media)):
            raise InputError(f"`{self.media[0]}` is blank, and the template names no other column.")
        side = self._engine_config.settings.truncation
        return fit_to_context(
            filled,
            lambda text: self.begin({**row, main: text}, params, stream=stream),
            from_left=(side or self._engine_config.checkpoint.tokenizer.truncation_side) == "left",
        )

    @abstractmethod
    def begin(self, row: Row, params: Any, *, stream: bool = False) -> OutputProcessor:
        """Validate and tokenize one row. Raises InputError."""

    def check_storable(self, row: Row) -> None:  # noqa: B027
        """Refuse, in a batch job, a row whose result `outputs` has no place for."""

    def stored(self, result: dict[str, Any]) -> dict[str, Any]:
        """The result as a batch job keeps it: the same however often the row is scored."""
        return result


def _template(params: Any) -> Template | None:
    text = getattr(params, "template", None)
    return None if text is None else parse_template(text, may_be_constant=True)
