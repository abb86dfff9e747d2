"""The params of each kind of task. None means that the next source of defaults decides."""

import json
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import accumulate
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue

from .errors import InputError
from .template import parse_template
from .validation import NOT_BOOLEAN, Count, Integer, NonNegative, Strict, validate

MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_SCHEMA_LENGTH = 100_000
MAX_SCHEMA_DEPTH = 127
MAX_OBJECT_DEPTH = 64  # of a schema that is an object in a request, as of the request's own JSON
MAX_CHOICES = 1024
MAX_EXAMPLES = 256
MAX_BEAMS = 32
Beams = Annotated[int, Field(ge=1, le=MAX_BEAMS), NOT_BOOLEAN]
_HUGE = 1e30  # logits that are scaled by more than this overflow float32


class Params(Strict):
    """The base, and the whole set for a task that has no params."""

    needed: ClassVar[Mapping[str, object]] = {}  # those that no call can do without, with examples

    @classmethod
    def of(cls, values: Mapping[str, object] | None) -> Self:
        if not isinstance(values, Mapping | None):
            raise InputError(f"params should be a dict, not {type(values).__name__}.")
        return validate(cls, values or {}, InputError, "param")

    @classmethod
    def pick_from(cls, values: Mapping[str, object]) -> Self:
        """Those of another task's defaults that this one has too."""
        return cls.of({name: value for name, value in values.items() if name in cls.model_fields})

    def given(self) -> dict[str, JsonValue]:
        return self.model_dump(exclude_none=True)

    def override(self, values: Mapping[str, object] | None) -> Self:
        """These params, except where `values` has one."""
        if isinstance(values, Mapping | None) and not values:
            return self
        return self.model_copy(update=self.of(values).given())

    def require_needed(self, task: str) -> None:
        """For a call's params. A model may be logged without them."""
        for name in self.needed:
            if not getattr(self, name):
                raise InputError(f"{task} needs the param `{name}`. Give it, or log a default.")

    def with_needed(self) -> Self:
        """With an example of each needed param that is not given."""
        return self.override({n: v for n, v in self.needed.items() if not getattr(self, n)})

    def with_adapters(self) -> Self:
        """As the defaults of a model that holds adapters. Only its rows can name one."""
        unset = getattr(self, "adapter", "") is None
        return self.model_copy(update={"adapter": ""}) if unset else self


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _dump_schema(value: object) -> object:
    if isinstance(value, type) and hasattr(value, "model_json_schema"):
        value = schema = value.model_json_schema()
        # pydantic would drop other keys, so there is no sense in letting the model write them.
        for part in (schema, *schema.get("$defs", {}).values()):
            if "properties" in part:
                part.setdefault("additionalProperties", False)
    try:
        return json.dumps(value) if isinstance(value, Mapping) else value
    except (TypeError, ValueError, RecursionError):
        raise ValueError("should hold only what JSON can") from None


def _measure_depth(text: str) -> int:
    """Of JSON. It is counted without parsing, which takes a stack as deep."""
    outside = "".join(text.replace("\\\\", "").replace('\\"', "").split('"')[::2])
    steps = (1 if mark in "[{" else -1 for mark in re.findall(r"[][{}]", outside))
    return max(accumulate(steps), default=0)


def _require_shallow(text: str) -> str:
    if _measure_depth(text) > MAX_SCHEMA_DEPTH:
        raise ValueError(f"is nested past the limit of {MAX_SCHEMA_DEPTH} levels")
    return text


def _require_small(schema: dict[str, Any]) -> dict[str, Any]:
    with suppress(RecursionError):
        if len(text := json.dumps(schema)) > MAX_SCHEMA_LENGTH:
            raise ValueError(f"a schema may have at most {MAX_SCHEMA_LENGTH} characters")
        if _measure_depth(text) <= MAX_OBJECT_DEPTH:
            return schema
    raise ValueError(f"a schema may be nested at most {MAX_OBJECT_DEPTH} levels deep")


def _dump_object(value: object) -> object:
    """MLflow's params are scalars, so an object is kept as JSON text."""
    try:
        found = json.loads(value) if isinstance(value, str) else value
        if isinstance(found, Mapping):
            return json.dumps(dict(found))
    except (TypeError, ValueError, RecursionError):
        pass
    raise ValueError("should be a JSON object, or a dict of what JSON can hold")


def _dump_examples(value: object) -> object:
    """As JSON text too, which is empty if there are none. It may come as a DataFrame."""
    try:
        if not isinstance(value, str):
            rows = value.to_dict("records") if hasattr(value, "to_dict") else value
            value = json.dumps(rows, ensure_ascii=False, default=_dump_cell)
        if len(value) > 8 * MAX_SCHEMA_LENGTH:  # too long even without its escapes and indents
            return value
        found = json.loads(value or "[]", parse_constant=lambda _: None)
    except (TypeError, ValueError, RecursionError):
        found = None
    if not (isinstance(found, list) and all(isinstance(row, dict) for row in found)):
        raise ValueError("should be a DataFrame, a list of dicts, or such a list as JSON")
    if len(found) > MAX_EXAMPLES:
        raise ValueError(f"has {len(found):,} rows, and the limit is {MAX_EXAMPLES}")
    return json.dumps(found, ensure_ascii=False) if found else ""


def _dump_cell(cell: Any) -> object:
    if isinstance(cell, bytes | Iterator):
        raise TypeError
    return cell.tolist() if hasattr(cell, "tolist") else str(cell)


def _check_template(value: str, *, may_be_constant: bool = False) -> str:
    parse_template(value, may_be_constant=may_be_constant)
    return value


def _parse_choices(value: object) -> object:
    """A command line gives a text for each `--param choices=`, and one may be a JSON list."""
    match _as_list(value):
        case [str(text)] if text.lstrip().startswith("["):
            with suppress(ValueError, RecursionError):
                return json.loads(text)
    return _as_list(value)


def _require_distinct(choices: list[str]) -> list[str]:
    if len(set(choices)) < len(choices):
        raise ValueError("has a choice twice")
    if not all(choice.strip() for choice in choices):
        raise ValueError("has a choice that is empty or blank")
    return choices


_Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]
_Stops = Annotated[list[_Stop], Field(max_length=MAX_STOP_STRINGS)]
LongText = Annotated[str, Field(max_length=MAX_SCHEMA_LENGTH)]
StopStrings = Annotated[_Stops, BeforeValidator(_as_list, _Stop | _Stops)]
Schema = Annotated[
    LongText,
    BeforeValidator(_dump_schema, LongText | dict[str, Any]),
    AfterValidator(_require_shallow),
]
SmallSchema = Annotated[dict[str, Any], AfterValidator(_require_small)]
Language = Annotated[str, Field(max_length=64)]
JsonObject = Annotated[LongText, BeforeValidator(_dump_object, dict[str, Any])]
# An empty list counts as not given, since MLflow sends one for a list that has no default.
Choices = Annotated[
    list[_Stop],
    Field(max_length=MAX_CHOICES),
    BeforeValidator(_parse_choices),
    AfterValidator(_require_distinct),
]
Examples = Annotated[LongText, BeforeValidator(_dump_examples, LongText | list[dict[str, Any]])]
Penalty = Annotated[float, Field(ge=-2, le=2)]


class TextParams(Params):
    """For a table task that reads text. `template` makes the last of its required columns."""

    template: Annotated[LongText, AfterValidator(_check_template)] | None = None


class SamplingParams(Params):
    """What the table task and OpenAI's requests have in common."""

    max_tokens: Count | None = None
    temperature: Annotated[float, Field(ge=0, le=_HUGE)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    top_k: NonNegative | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    seed: Integer | None = None
    stop: StopStrings | None = None
    repetition_penalty: Annotated[float, Field(ge=1e-30, le=_HUGE)] | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    ignore_eos: bool | None = None
    json_schema: Schema | None = None
    min_tokens: NonNegative | None = None
    no_repeat_ngram_size: NonNegative | None = None
    length_penalty: Annotated[float, Field(ge=-10, le=10)] | None = None

    @property
    def filters(self) -> list[str]:
        """Those given that mean nothing without sampling."""
        narrowing = {
            "top_p": (self.top_p or 1) < 1,
            "top_k": (self.top_k or 0) > 1,
            "min_p": self.min_p,
        }
        return [name for name, narrows in narrowing.items() if narrows]


class CompletionParams(SamplingParams):
    adapter: str | None = None  # empty for the base


class ChatParams(CompletionParams):
    system: str | None = None
    chat_template_kwargs: JsonObject | None = None


with warnings.catch_warnings():
    warnings.filterwarnings("ignore", 'Field name "schema"')  # a deprecated method of pydantic's

    class GenerationParams(TextParams, ChatParams):
        option_columns: Annotated[list[_Stop], BeforeValidator(_as_list)] | None = None
        raw: bool | None = None
        choices: Choices | None = None
        schema: Schema | None = None  # type: ignore[assignment]
        regex: LongText | None = None
        logprobs: bool | None = None
        num_beams: Beams | None = None
        examples: Examples | None = None
        calibrated: bool | None = None
        source_language: Language | None = None
        target_language: Language | None = None

        @property
        def constraints(self) -> list[str]:
            """The names of those given that say what the reply may be. Empty is not given."""
            names = ("choices", "schema", "json_schema", "regex")
            return [name for name in names if getattr(self, name)]

        @property
        def beams(self) -> int:
            """0 if there is no search."""
            return 0 if self.num_beams == 1 else self.num_beams or 0

    class ImageTextParams(GenerationParams):
        """Rows differ by their images, so the template need name no column."""

        template: (
            Annotated[LongText, AfterValidator(partial(_check_template, may_be_constant=True))]
            | None
        ) = None


class DecisionParams(TextParams):
    needed: ClassVar[Mapping[str, object]] = {"questions": '{"yes": {"type": "noul"}}'}

    questions: Annotated[JsonObject, AfterValidator(_require_shallow)] | None = None
    adapter: str | None = None


class EmbeddingParams(Params):
    dimensions: Count | None = None
    prompt_name: str | None = None
    normalize: bool | None = None


class ChunkParams(TextParams):
    chunks: bool | None = None


class FeatureParams(ChunkParams, EmbeddingParams):
    pass


class SparseParams(ChunkParams):
    prompt_name: str | None = None
    max_active_dims: Count | None = None


class SpeechParams(Params):
    language: Language | None = None
    translate: bool | None = None
    timestamps: bool | None = None
    num_beams: Beams | None = None
    prompt: LongText | None = None


class LabelParams(Params):
    top_k: Count | None = None
    calibrated: bool | None = None


class ClassificationParams(TextParams, LabelParams):
    pass
