"""Which tools a request lets the model call."""

import json
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from itertools import count, zip_longest
from typing import Annotated, Any, Literal

from jsonschema import Draft202012Validator, ValidationError, validators
from pydantic import AfterValidator, Field
from pydantic_core import SchemaValidator, core_schema
from referencing import Registry

from ..engine.request import Constraint
from ..errors import EngineError, InputError, describe
from ..params import SmallSchema
from ..validation import Nested, nearest
from .detokenizer import Detokenizer
from .generator import Generator
from .tool_grammar import StrictCalls
from .tool_parsers.parser import FormatParser, Schemas
from .tool_parsers.reply_format import (
    JSON_CALLS,
    JSON_CLOSINGS,
    JSON_OPENINGS,
    CallFormat,
    Thinking,
)

MAX_TOOLS = MAX_NAME = 128
MAX_TOOLS_LENGTH = 1_000_000  # characters of all their schemas
_MOST_CHECKS = 20_000  # of keywords, for one call
ENFORCE = "Set `tool_choice` to 'required' or a name, which enforces it."


def _no_parameters() -> dict[str, Any]:
    return {"type": "object", "properties": {}, "additionalProperties": False}


Mode = Literal["none", "auto", "required"]
Name = Annotated[str, Field(pattern=rf"^[\w.-]{{1,{MAX_NAME}}}$")]
Parameters = Annotated[SmallSchema, AfterValidator(lambda given: given or _no_parameters())]


class Function(Nested):
    name: Name
    description: str | None = None
    parameters: Parameters = Field(default_factory=_no_parameters)
    strict: bool | None = None


@dataclass(frozen=True)
class Toolbox:
    functions: dict[str, Function]  # those that may be called
    forced: bool  # the output is constrained to one call
    parallel: bool

    @classmethod
    def of(
        cls,
        offered: Sequence[Function],
        mode: Mode,
        names: Collection[str] | None = None,
        *,
        parallel: bool,
    ) -> "Toolbox | None":
        """None if no call may be made. `names` narrows the choice to some of those offered."""
        functions = {function.name: function for function in offered}
        if len(offered) > MAX_TOOLS:
            raise InputError(f"`tools` may have {MAX_TOOLS} functions in all.")
        if len(functions) < len(offered):
            raise InputError("Two of the `tools` have the same name.")
        if sum(len(json.dumps(f.parameters)) for f in offered) > MAX_TOOLS_LENGTH:
            raise InputError(
                f"The schemas of `tools` may have {MAX_TOOLS_LENGTH:,} characters in all."
            )
        if names is not None:
            for name in names:
                if functions and name not in functions:
                    raise InputError(f"`tool_choice` names {name!r}. {nearest(name, functions)}")
            functions = {name: f for name, f in functions.items() if name in names}
        if mode == "none" or (mode == "auto" and not functions):
            return None
        if not functions:
            raise InputError("`tool_choice` asks for a call, and there are no `tools`.")
        return cls(functions, mode == "required", parallel)

    @property
    def definitions(self) -> list[dict[str, Any]]:
        shown = {"name", "description", "parameters"}
        return [
            {"type": "function", "function": f.model_dump(include=shown, exclude_none=True)}
            for f in self.functions.values()
        ]

    @property
    def schemas(self) -> Schemas:
        return {name: function.parameters for name, function in self.functions.items()}

    def grammar(self, generator: Generator, thinking: Thinking, answer: str | None) -> str | None:
        """What the output is held to, given the grammar of an answer that is not a call."""
        format = thinking.format
        own = format.calls if format.in_messages else format.calls[:1]
        if self.forced:
            return generator.call_grammar(self.schemas).reply(own, None, thinking.marks)
        if answer is None and format.unreadable:
            raise InputError(
                "`tools` cannot be left to this model's choice: its calls could not be read, since "
                f"its chat template writes them as {format.unreadable!r:.300}. Set `tool_choice` "
                "to 'required' or a name, which holds the call to JSON."
            )
        forms = own or _json_forms(format.tokens)
        return answer and generator.call_grammar(self.schemas).reply(forms, answer, thinking.marks)

    def strict_calls(
        self, generator: Generator, thinking: Thinking
    ) -> Callable[[], Constraint] | None:
        """What holds the calls of strict tools to their schemas, when the choice is the model's."""
        strict = {name for name, function in self.functions.items() if function.strict}
        if not strict:
            return None
        forms, grammars = [*thinking.format.calls, *JSON_CALLS], generator.grammars
        grammar = generator.call_grammar(self.schemas).from_name(forms, strict)
        try:
            start = grammars.constraint(grammar)
        except InputError:  # llguidance lacks one of its keywords, so `check_call` alone checks it
            if any('"pattern' in json.dumps(self.schemas[name]) for name in strict):
                raise
            return None

        def make() -> Constraint:
            detokenizer = Detokenizer(generator.renderer.backend, (), (), thinking.format.special)
            parser = FormatParser(replace(thinking, opened=False), self.schemas)
            return StrictCalls(grammars, start, strict, parser, detokenizer)

        return make

    def check_call(self, name: str, arguments: dict[str, Any]) -> EngineError | None:
        """The error that these arguments are, if they are a strict tool's and do not fit it."""
        function = self.functions[name]
        if not function.strict:
            return None
        try:
            _validate(arguments, function.parameters)
        except Exception as error:
            return EngineError(
                f"The model's call of the strict tool {name} does not fit its schema "
                f"({describe(error)}). {ENFORCE}"
            )
        return None


def _validate(arguments: dict[str, Any], schema: dict[str, Any]) -> None:
    """In bounded time, which neither `re` nor a chain of `anyOf`s would keep to."""
    checks = count()

    def count_calls(name: str, check: Callable[..., Any]) -> Callable[..., Any]:
        def run_check(validator: Any, rule: Any, value: Any, part: dict[str, Any]) -> Any:
            if next(checks) > _MOST_CHECKS:
                raise InputError(f"checking it passed the limit of {_MOST_CHECKS:,} steps")
            if name == "pattern" and isinstance(value, str):
                matcher = SchemaValidator(core_schema.str_schema(pattern=rule))
                fits = matcher.isinstance_python(value)
                return [] if fits else [ValidationError(f"{value!r} does not match {rule!r}")]
            of_keys = name.endswith("Properties") and "patternProperties" in part
            return [] if of_keys else check(validator, rule, value, part)  # the grammar held those

        return run_check

    keywords = {name: count_calls(name, f) for name, f in Draft202012Validator.VALIDATORS.items()}
    # With an empty registry, a `$ref` cannot make us fetch anything.
    validator = validators.extend(Draft202012Validator, keywords)
    schema = {key: value for key, value in schema.items() if key != "$schema"}
    validator(schema, registry=Registry()).validate(arguments)


def _json_forms(tokens: tuple[str, ...]) -> list[CallFormat]:
    """For a model whose template shows no call, the tags that it may have been trained to."""
    bare = JSON_CALLS[0]
    return [bare] + [
        replace(bare, start=opening + gap + bare.start, end=bare.end + (closing and gap + closing))
        for opening, closing in zip_longest(JSON_OPENINGS, JSON_CLOSINGS, fillvalue="")
        if opening in tokens or opening == JSON_OPENINGS[0]
        for gap in ("", "\n")
    ]
