"""Which tools a request lets the model call."""

import re
from dataclasses import dataclass
from typing import Any

from jsonschema import Draft202012Validator
from referencing import Registry

from ...errors import EngineError, InputError, describe
from ...text.tool_grammar import call_grammar
from ...validation import nearest
from .requests import AllowedTools, ChatRequest, Function, Tool

OPENINGS = ("<tool_call>", "<|tool_call|>", "[TOOL_CALLS]", "<|python_tag|>")
CLOSINGS = ("</tool_call>", "<|/tool_call|>")


@dataclass(frozen=True)
class Toolbox:
    functions: dict[str, Function]  # those that may be called
    forced: bool  # the output is constrained to one call
    parallel: bool

    @classmethod
    def of(cls, request: ChatRequest) -> "Toolbox | None":
        """None if no call may be made."""
        offered, choice = _offered(request)
        functions = {function.name: function for function in offered}
        if len(functions) < len(offered):
            raise InputError("Two of the `tools` have the same name.")
        if not isinstance(choice, str):
            names, choice = _named(choice)
            for name in names:
                if functions and name not in functions:
                    raise InputError(f"`tool_choice` names {name!r}. {nearest(name, functions)}")
            functions = {name: f for name, f in functions.items() if name in names}
        if choice == "none" or (choice == "auto" and not functions):
            return None
        if not functions:
            raise InputError("`tool_choice` asks for a call, and there are no `tools`.")
        return cls(
            functions, choice != "auto", request.parallel_tool_calls and not request.functions
        )

    @property
    def described(self) -> list[dict[str, Any]]:
        return [
            {"type": "function", "function": f.model_dump(exclude={"strict"}, exclude_none=True)}
            for f in self.functions.values()
        ]

    def grammar(self, answer: str | None, added_tokens: dict[str, int]) -> str | None:
        """What the output is held to, given the grammar of an answer that is not a call."""
        schemas = {name: function.parameters for name, function in self.functions.items()}
        if self.forced or answer is None:
            return call_grammar(schemas) if self.forced else None
        # The choice is the model's, so it may open a call in the way that it was trained to.
        openings, closings = (
            [added_tokens.get(tag, tag) for tag in tags if tag in added_tokens or tag == tags[0]]
            for tags in (OPENINGS, CLOSINGS)
        )
        return call_grammar(schemas, otherwise=answer, tags=(openings, closings))

    def misfit(self, name: str, arguments: dict[str, Any]) -> EngineError | None:
        """The error that these arguments are, if they are a strict tool's and do not fit it."""
        function = self.functions[name]
        if self.forced or not function.strict:
            return None
        try:  # with an empty registry, a `$ref` cannot make us fetch anything
            Draft202012Validator(function.parameters, registry=Registry()).validate(arguments)
        except Exception as error:
            return EngineError(
                f"The model's call of the strict tool {name} does not fit its schema "
                f"({describe(error)}). {ENFORCE}"
            )
        return None


ENFORCE = "Set `tool_choice` to 'required' or a name, which enforces it."


def special_tags(tokenizer: Any) -> tuple[str, ...]:
    """The tags around calls that are special tokens, which decoding would leave out."""
    special = (token.content for token in tokenizer.added_tokens_decoder.values() if token.special)
    return tuple(text for text in special if text in OPENINGS + CLOSINGS)


def any_of(tags: tuple[str, ...]) -> str:
    return "|".join(map(re.escape, tags))


def _offered(request: ChatRequest) -> tuple[list[Function], str | Tool | AllowedTools]:
    """`functions` and `function_call` are OpenAI's older names for `tools` and `tool_choice`."""
    older = request.function_call
    if request.tools and (request.functions or older not in (None, "none")):
        raise InputError("Send `tools` and `tool_choice`, or `functions` and `function_call`.")
    if request.tools or older is None:
        return [tool.function for tool in request.tools] or request.functions, request.tool_choice
    return request.functions, older if isinstance(older, str) else Tool(
        type="function", function=older
    )


def _named(choice: Tool | AllowedTools) -> tuple[list[str], str]:
    if isinstance(choice, Tool):
        return [choice.function.name], "required"
    return [tool.function.name for tool in choice.allowed_tools.tools], choice.allowed_tools.mode
