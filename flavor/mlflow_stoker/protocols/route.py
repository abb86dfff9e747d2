"""A path of `stoker serve`, and what the bodies posted to all of them have in common."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import ClassVar, Generic, Literal, Self, TypeVar

from ..errors import CheckpointError, InputError, StokerError, error_body
from ..model_info.checkpoint import Checkpoint, Head
from ..params import Params
from ..services.output_processor import OutputProcessor, Row, Value
from ..services.services import Services
from ..validation import Count, Strict, validate

MAX_INPUTS = 2048
PLAIN_TEXT = "text/plain"  # the one key of a result that a route sends as it stands

Kept = Count | Literal[-1]  # tokens of an input, where -1 is as many as fit


class RequestBody(Strict):
    """A field that would change the answer is obeyed, or refused by name."""

    # Fields that cannot change the answer here.
    inert: ClassVar[tuple[str, ...]] = ("model", "user")
    # Fields that we cannot obey, each with the value that asks for nothing.
    refused: ClassVar[dict[str, object]] = {}
    remedies: ClassVar[dict[str, str]] = {}  # for those that cannot just be left out

    @classmethod
    def columns(cls) -> tuple[str, ...]:
        return (*cls.model_fields, *cls.inert, *cls.refused)

    @classmethod
    def parse(cls, row: Row) -> Self:
        for name, neutral in cls.refused.items():
            if row.get(name) not in (None, neutral):
                remedy = cls.remedies.get(name, "Leave it out of the request.")
                raise InputError(f"`{name}` is not supported. {remedy}")
        fields = {k: v for k, v in row.items() if k not in cls.inert and k not in cls.refused}
        return validate(cls, fields, InputError, "field")


R = TypeVar("R", bound=RequestBody)
P = TypeVar("P", bound=Params)


@dataclass(frozen=True)
class Context(Generic[P]):
    """The model that answers a request, and whether the caller takes a stream."""

    services: Services
    defaults: P  # the params that the request's own fields override
    model_name: str
    stream: bool = False


@dataclass(frozen=True, kw_only=True, eq=False)
class Route(Generic[R, P]):
    path: str
    aliases: tuple[str, ...] = ()  # other paths for the same
    request: type[R]
    begin: Callable[[R, Context[P]], OutputProcessor]
    keys: tuple[str, ...]  # that every answer has

    # What a model needs, to serve it, and those of its logged params that apply.
    head: Head | None = None  # None for any model
    check: Callable[[Checkpoint], object] = lambda _: None
    Params: type[P]

    # How the server carries it.
    form: bool = False  # it is posted as multipart/form-data with a `file`, and not as JSON
    vectors: bool = False  # it is quick to begin, and its answer is mostly floats
    computes: bool = True  # otherwise it answers without the engine, and is not traced
    streams: bool = False
    named_events: bool = False  # a stream names each event by its `type`, and has no `[DONE]`
    error_body: Callable[[StokerError], Mapping[str, Value]] = error_body

    # In MLflow's traces.
    name: str = ""
    span_type: str = "TASK"
    span_attributes: Mapping[str, str] = field(default_factory=dict)

    @property
    def media(self) -> tuple[str, ...]:
        return ("file",) if self.form else ()

    def require(self, services: Services) -> None:
        """Raises CheckpointError, with the reason that this model cannot serve the route."""
        if self.head not in (None, services.config.head):
            raise CheckpointError(f"Its task is {services.task_name}.")
        self.check(services.config.checkpoint)

    def start(self, body: Row, context: Context[P]) -> OutputProcessor:
        """A request whose `model` is the name of an adapter gets that, and its reply says so."""
        for adapter in context.services.config.adapters:
            if body.get("model") == adapter.name:
                defaults = context.defaults.model_copy(update={"adapter": adapter.name})
                context = replace(context, defaults=defaults, model_name=adapter.name)
        return self.begin(self.request.parse(body), context)


def mark_if_truncated(truncated: bool) -> dict[str, Value]:
    """For an item of a reply whose shape is another API's."""
    return {"truncated": True} if truncated else {}
