"""Tool calls: what the model is told of its tools, and how its calls are read back."""

import json
import re
import uuid
from dataclasses import dataclass
from typing import Any

from jsonschema import Draft202012Validator
from referencing import Registry

from ...errors import EngineError, InputError, describe
from ...text.prompts import Message
from ...validation import nearest
from .requests import ChatRequest, Function

_TAGGED = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
_MAY_OPEN_A_CALL = re.compile(r"[<{\[]")
_INSTRUCTIONS = """\
You can call these functions:
<tools>{tools}</tools>
To call one, reply with <tool_call>{{"name": ..., "arguments": {{...}}}}</tool_call>."""

Call = dict[str, Any]


@dataclass(frozen=True)
class Toolbox:
    functions: dict[str, Function]  # those that may be called
    forced: bool  # the output is constrained to one call
    parallel: bool
    tokenizer: Any

    @classmethod
    def of(cls, request: ChatRequest, tokenizer: Any) -> "Toolbox | None":
        """None if no call may be made."""
        functions = {tool.function.name: tool.function for tool in request.tools}
        choice = request.tool_choice
        if len(functions) < len(request.tools):
            raise InputError("Two of the `tools` have the same name.")
        if choice == "none" or (choice == "auto" and not functions):
            return None
        if not functions:
            raise InputError("`tool_choice` asks for a call, and there are no `tools`.")
        if not isinstance(choice, str):
            if (name := choice.function.name) not in functions:
                raise InputError(f"`tool_choice` names {name!r}. {nearest(name, functions)}")
            functions = {name: functions[name]}
        return cls(functions, choice != "auto", request.parallel_tool_calls, tokenizer)

    @property
    def described(self) -> list[dict[str, Any]]:
        return [
            {"type": "function", "function": f.model_dump(exclude={"strict"}, exclude_none=True)}
            for f in self.functions.values()
        ]

    def plain_length(self, text: str) -> int:
        """How much of the start of an output is certain not to be part of a call."""
        if self.forced or self._has_parser:
            return 0
        opening = _MAY_OPEN_A_CALL.search(text)
        return opening.start() if opening else len(text)

    def read(self, text: str, tokens: list[int], prompt: list[int]) -> tuple[str, list[Call]]:
        """An output's content and its calls. What is not a well-formed call stays content."""
        if self._has_parser and not self.forced:
            content, found = self._parse_as_declared(text, tokens, prompt)
        elif not self.forced and (tagged := _TAGGED.findall(text)):
            content, found = _TAGGED.sub("", text), [_json(call) for call in tagged]
        else:
            whole = _json(text)
            content, found = "", whole if isinstance(whole, list) else [whole]
        calls = [self._call(candidate) for candidate in found]
        if not calls or None in calls:
            return text, []
        return content, list(filter(None, calls))[: None if self.parallel else 1]

    @property
    def _has_parser(self) -> bool:
        return bool(getattr(self.tokenizer, "response_template", None))

    def _parse_as_declared(
        self, text: str, tokens: list[int], prompt: list[int]
    ) -> tuple[str, list]:
        try:
            message = self.tokenizer.parse_response(tokens, prefix=prompt, tools=self.described)
        except ValueError:
            return text, []
        calls = message.get("tool_calls") or []
        return message.get("content") or "", [call.get("function", call) for call in calls]

    def _call(self, candidate: Any) -> Call | None:
        if not isinstance(candidate, dict) or str(candidate.get("name")) not in self.functions:
            return None
        function = self.functions[candidate["name"]]
        arguments = candidate.get("arguments", candidate.get("parameters"))
        if not isinstance(arguments, dict):
            return None
        if function.strict and not self.forced:
            _require_valid(function, arguments)
        body = {"name": function.name, "arguments": json.dumps(arguments, ensure_ascii=False)}
        return {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": body}


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _require_valid(function: Function, arguments: dict[str, Any]) -> None:
    try:  # with an empty registry, a `$ref` cannot make us fetch anything
        Draft202012Validator(function.parameters, registry=Registry()).validate(arguments)
    except Exception as error:
        raise EngineError(
            f"The model's call of the strict tool {function.name} does not fit its schema "
            f"({describe(error)}). Set `tool_choice` to 'required' or a name, which enforces it."
        ) from None


def for_template(
    turns: list[Message], toolbox: Toolbox | None, tokenizer: Any
) -> tuple[list[Message], dict[str, Any]]:
    """The turns, and the template's other arguments.

    A template that knows nothing of tools would drop them, and earlier calls too, without a word.
    For such a template they are written into the text of the turns.
    """
    turns = [_with_parsed_arguments(turn) for turn in turns]
    if re.search(r"\btools\b", str(tokenizer.chat_template)):
        return turns, {"tools": toolbox.described} if toolbox else {}
    turns = [_as_text(turn) for turn in turns]
    if toolbox:
        instructions = _INSTRUCTIONS.format(tools=json.dumps(toolbox.described, ensure_ascii=False))
        own = [turns.pop(0)["content"]] if turns[0]["role"] == "system" else []
        turns.insert(0, {"role": "system", "content": "\n\n".join([*own, instructions])})
    return turns, {}


def _with_parsed_arguments(turn: Message) -> Message:
    """OpenAI sends arguments as JSON text, and templates expect an object."""
    calls = []
    for call in turn.get("tool_calls") or []:
        arguments = _json(call["function"]["arguments"] or "{}")
        if not isinstance(arguments, dict):
            raise InputError("The `arguments` of each of the `tool_calls` must be a JSON object.")
        calls.append({**call, "function": {**call["function"], "arguments": arguments}})
    return {**turn, "tool_calls": calls} if calls else turn


def _as_text(turn: Message) -> Message:
    if turn["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>{turn['content']}</tool_response>"}
    calls = (
        json.dumps(call["function"], ensure_ascii=False) for call in turn.get("tool_calls") or []
    )
    tags = "".join(f"<tool_call>{call}</tool_call>" for call in calls)
    return {**turn, "content": turn.get("content", "") + tags}
