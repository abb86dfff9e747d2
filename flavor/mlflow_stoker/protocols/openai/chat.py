"""The `llm/v1/chat` task. The other chat protocols are translated to its requests."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import pyarrow as pa

from ...engine.batch import Token
from ...engine.events import Delta, Finished
from ...engine.job import Job
from ...engine.request import Constraint
from ...errors import CheckpointError, InputError
from ...generation.chat_forms import Conversation
from ...generation.reply import Part, Piece, Reading, Reply
from ...generation.tool_parsers.parser import FormatParser, Parser, TemplateParser
from ...generation.tool_parsers.reply_format import Thinking
from ...generation.tools import Toolbox
from ...model_info.checkpoint import Checkpoint
from ...params import ChatParams
from ...preprocess.chat_template import Message, shows_images_in_results
from ...preprocess.prompts import Prompt, Renderer
from ...preprocess.tokenizer import require_text
from ...services.output_processor import OutputProcessor, Row
from ...tasks.columns import optional
from ..route import Route
from .common import LEAST_LOGPROB, RESPONSE_KEYS, OpenAiGeneration, OpenAiOutputProcessor
from .requests import MAX_MESSAGES, ChatRequest

_FUNCTION = pa.struct({"name": pa.string(), "arguments": pa.string()})
_CALL = pa.struct({"id": pa.string(), "type": pa.string(), "function": _FUNCTION})


@dataclass(frozen=True)
class Turn:
    """A request that is ready for the engine. Each job has a reply, which is fed its events."""

    prompt: Prompt
    jobs: list[Job]
    replies: list[Reply]


class Chat(OpenAiGeneration):
    name = "llm/v1/chat"
    Params = ChatParams
    required = ("messages",)
    optional = tuple(name for name in ChatRequest.columns() if name != "messages")
    example: ClassVar[Row] = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
    route = Route("/v1/chat/completions", ChatRequest, RESPONSE_KEYS)
    span_type = "CHAT_MODEL"
    span_attributes: ClassVar[Mapping[str, str]] = {"mlflow.message.format": "openai"}

    @classmethod
    def answer(cls, params: ChatParams) -> dict[str, pa.DataType]:
        calls = optional("tool_calls", pa.list_(_CALL))
        message = [("role", pa.string()), ("content", pa.string()), calls]
        if params.chat_template_kwargs is not None:
            message.append(optional("reasoning", pa.string()))
        return {"message": pa.struct(message)}

    @classmethod
    def check(cls, checkpoint: Checkpoint) -> None:
        super().check(checkpoint)
        if not checkpoint.tokenizer.chat_template:
            raise CheckpointError(
                "llm/v1/chat needs a chat template, and this model has none. Use "
                "llm/v1/completions or text-generation, or set the tokenizer's `chat_template`."
            )

    @classmethod
    def is_one_cell(cls, items: Sequence[Any]) -> bool:
        return all(isinstance(item, Mapping) and "role" in item for item in items)

    def check_storable(self, row: Row) -> None:
        super().check_storable(row)
        if row.get("functions"):
            raise InputError("Batch results have no column for calls of `functions`. Use `tools`.")

    def stored(self, result: dict[str, Any]) -> dict[str, Any]:
        for choice in result["choices"]:
            for index, call in enumerate(choice["message"].setdefault("tool_calls", [])):
                call["id"] = f"call_{index}"
        return result

    def begin(self, row: Row, params: ChatParams, *, stream: bool = False) -> OutputProcessor:
        request, generator = ChatRequest.parse(row), self.generator
        effort = request.reasoning_effort
        thinks = generator.format.reasoning or generator.effort_options(effort)
        if effort not in (None, "none") and not thinks:
            raise InputError(
                "`reasoning_effort` cannot be obeyed: the chat template is not a thinking model's. "
                "Leave it out of the request."
            )
        return _Chat(self, request, self.turn(request, params, stream=stream), stream)

    def turn(
        self,
        request: ChatRequest,
        params: ChatParams,
        *,
        stream: bool,
        limit: str = "max_tokens",
        budget: int | None = None,
        shows_reasoning: bool = True,
    ) -> Turn:
        """`limit` is the name that a translated request had for `max_tokens`, and `budget` is
        the most tokens that the reasoning may have."""
        params = params.overridden(request.sampling()).overridden(_renamed(request))
        if request.top_logprobs is not None and not request.logprobs:
            raise InputError("`top_logprobs` needs `logprobs` to be true.")
        limit = "max_completion_tokens" if request.max_completion_tokens else limit
        renderer, toolbox = self.renderer(request).with_reserve_name(limit), Toolbox.of(request)
        prompt, conversation = self._prompt(request, params, renderer)
        generator, grammar = self.generator, request.grammar(params.json_schema)
        budget = 0 if request.reasoning_effort == "none" else budget
        thinking = replace(generator.thinking(prompt), budget=budget)
        constrain: Callable[[], Constraint] | None = None
        if toolbox and (grammar := toolbox.grammar(generator, thinking, grammar)):
            constrain = partial(generator.grammars.constraint, grammar)
        elif toolbox:
            constrain = toolbox.strict_calls(generator, thinking)
        jobs = self.jobs(
            request,
            [prompt],
            params,
            stream=stream,
            deltas=bool(toolbox or thinking.tags),
            logprobs=(request.top_logprobs or 0) if request.logprobs else None,
            default_max_tokens=None,
            grammar=grammar,
            thinking=thinking,
            constrain=constrain,
        )
        parser = self._parser(prompt, thinking, toolbox, grammar, held=bool(constrain))
        new_id = conversation.new_call_id
        reading = Reading(parser, toolbox, new_id, bool(grammar), stream, shows_reasoning)
        return Turn(prompt, jobs, [Reply(reading, job) for job in jobs])

    def _parser(
        self,
        prompt: Prompt,
        thinking: Thinking,
        toolbox: Toolbox | None,
        grammar: str | None,
        *,
        held: bool,
    ) -> Callable[[], Parser]:
        """The tokenizer's own, unless it knows no calls or the output is `held` to our format."""
        schemas, format = toolbox.schemas if toolbox else {}, thinking.format
        template = format.response_template
        ours = grammar or (held and format.calls)
        if not template or ours or (schemas and "tool_calls" not in template["fields"]):
            return partial(FormatParser, thinking, schemas, only_at_start=bool(grammar))
        renderer = self.generator.renderer
        text = renderer.backend.decode(list(prompt.tokens), False)
        return partial(TemplateParser, renderer.tokenizer, thinking, schemas, text)

    def tokens(self, request: ChatRequest, params: ChatParams) -> tuple[int, ...]:
        """The request's prompt, whether or not it fits."""
        unlimited = params.model_copy(update={"max_tokens": None})
        return self._prompt(request, unlimited, self.generator.renderer.without_limit())[0].tokens

    def _prompt(
        self, request: ChatRequest, params: ChatParams, renderer: Renderer
    ) -> tuple[Prompt, Conversation]:
        toolbox = Toolbox.of(request)
        conversation = Conversation(renderer.tokenizer, toolbox.described if toolbox else [])
        options = (
            self.generator.template_options(params.chat_template_kwargs)
            | self.generator.effort_options(request.reasoning_effort)
            | self.generator.template_options(request.chat_template_kwargs)
            | conversation.options
            | _ending(request)
        )
        turns = _turns(request, params.system)
        turns = _with_images_placed(turns, renderer)
        return renderer.chat(turns, params.max_tokens, conversation.forms, **options), conversation


def _renamed(request: ChatRequest) -> dict[str, Any]:
    """The params that a chat request knows by other names."""
    limits = {request.max_tokens, request.max_completion_tokens} - {None}
    if len(limits) > 1:
        raise InputError("`max_tokens` and `max_completion_tokens` disagree. Send only one.")
    return {"max_tokens": request.max_completion_tokens}


def _ending(request: ChatRequest) -> dict[str, bool]:
    """Whether the prompt opens a new turn or leaves its last one open."""
    if not request.continue_final_message:
        return {"add_generation_prompt": request.add_generation_prompt is not False}
    if request.add_generation_prompt:
        raise InputError(
            "`continue_final_message` and `add_generation_prompt` cannot both be true."
        )
    return {"add_generation_prompt": False, "continue_final_message": True}


def _turns(request: ChatRequest, system: str | None) -> list[Message]:
    turns = [message.model_dump(exclude_none=True) for message in request.messages]
    id = ""
    for at, turn in enumerate(turns):
        if turn["role"] == "developer":  # OpenAI's newer name, which templates do not know
            turn["role"] = "system"
        if called := turn.pop("function_call", None):  # its older forms, which have no ids
            id = f"call_{at:024}"
            turn.setdefault("tool_calls", []).append(
                {"id": id, "type": "function", "function": called}
            )
        if turn["role"] == "function":
            turn |= {"role": "tool", "tool_call_id": id}
        if "content" not in turn and isinstance(turn.get("refusal"), str):
            turn["content"] = turn["refusal"]
        if "content" not in turn and not (turn["role"] == "assistant" and turn.get("tool_calls")):
            raise InputError(f"A {turn['role']} message has no `content`.")
        if not turn.get("tool_calls"):  # templates take the key itself to mean that there are calls
            turn.pop("tool_calls", None)
    if sum(len(turn.get("tool_calls", ())) for turn in turns) > MAX_MESSAGES:
        raise InputError(f"`messages` may have {MAX_MESSAGES:,} `tool_calls` in all.")
    if turns[-1]["role"] == "user" and isinstance(turns[-1]["content"], str):
        require_text(turns[-1]["content"], "content")
    if system is not None and turns[0]["role"] != "system":
        turns.insert(0, {"role": "system", "content": system})
    return turns


def _with_images_placed(turns: list[Message], renderer: Renderer) -> list[Message]:
    """An agent cannot choose what its tools return, so an image in a result is never refused. If
    the template shows none there, it moves to a user's turn after the results."""
    sees = renderer.reads_images
    illustrated = (turn["role"] == "tool" and isinstance(turn["content"], list) for turn in turns)
    if not any(illustrated) or (sees and shows_images_in_results(renderer.tokenizer)):
        return turns
    note = "[An image, which follows.]" if sees else "[An image, which you cannot see.]"
    placed: list[Message] = []
    images: list[Any] = []
    for turn in [*turns, {"role": ""}]:
        content = turn.get("content")
        parts = content if isinstance(content, list) else [content]
        if turn["role"] == "tool":
            images += [part for part in parts if sees and not isinstance(part, str)]
            placed.append(
                turn | {"content": "\n".join(p if isinstance(p, str) else note for p in parts)}
            )
        elif images and turn["role"] == "user":
            placed.append(turn | {"content": images + parts})
        else:
            placed += [{"role": "user", "content": images}, turn] if images else [turn]
        images = images if turn["role"] == "tool" else []
    return placed[:-1]


class _Chat(OpenAiOutputProcessor):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, task: Chat, request: ChatRequest, turn: Turn, stream: bool) -> None:
        super().__init__(task, request, [turn.prompt], turn.jobs)
        self._replies = turn.replies
        self._stream = stream
        self._older = bool(request.functions)  # it is answered in the form that it was asked in
        self._unopened = set(range(len(turn.jobs)))

    def choice(self, key: int, end: Finished) -> dict[str, Any]:
        reply = self._replies[key]
        if reply.error:
            raise reply.error
        content, calls = reply.of_kind("content"), reply.of_kind("call")
        text = "".join(part.text for part in content)
        message = {"role": "assistant", "content": text or (None if calls else ""), "refusal": None}
        more: dict[str, Any] = {}
        if reasoning_text := reply.of_kind("reasoning"):
            more["reasoning"] = "".join(part.text for part in reasoning_text)
        if calls and self._older:
            more["function_call"] = _call(calls[0], calls[0].text)["function"]
        elif calls:
            more["tool_calls"] = [_call(call, call.text) for call in calls]
        logprobs = self._logprobs([token for part in content for token in part.tokens])
        return {
            "message": message | more,
            "finish_reason": self._reason(reply),
            "logprobs": logprobs,
        }

    def pieces(self, key: int, event: Delta | Finished) -> list[dict[str, Any]]:
        reply = self._replies[key]
        pieces = reply.feed(event)
        if not self._stream:
            return []
        if reply.error:
            raise reply.error
        choices = [_chunk({"role": "assistant", "content": ""})] if key in self._unopened else []
        self._unopened.discard(key)
        for piece in pieces:
            logprobs = self._logprobs(piece.tokens) if piece.part.kind == "content" else None
            choices.append(_chunk(self._delta(piece), logprobs))
        if isinstance(event, Finished):
            choices.append(_chunk({}) | {"finish_reason": self._reason(reply)})
        return choices

    def _delta(self, piece: Piece) -> dict[str, Any]:
        if piece.part.kind != "call":
            return {piece.part.kind: piece.text}
        call = _call(piece.part, "") if piece.opens else {"function": {"arguments": piece.text}}
        if self._older:
            return {"function_call": call["function"]}
        return {"tool_calls": [{"index": piece.part.number, **call}]}

    def _reason(self, reply: Reply) -> str:
        return "function_call" if self._older and reply.reason == "tool_calls" else reply.reason

    def _logprobs(self, tokens: list[Token]) -> dict[str, Any] | None:
        if not self.with_logprobs:
            return None
        content = [
            self._entry(token.id, token.logprob or 0.0)
            | {"top_logprobs": [self._entry(*other) for other in token.alternatives]}
            for token in tokens
            if not self.token_bytes.is_special(token.id)
        ]
        return {"content": content, "refusal": None}

    def _entry(self, id: int, logprob: float) -> dict[str, Any]:
        return {
            "token": self.token_bytes.text(id),
            "bytes": list(self.token_bytes(id)),
            "logprob": max(logprob, LEAST_LOGPROB),
        }


def _chunk(delta: dict[str, Any], logprobs: dict[str, Any] | None = None) -> dict[str, Any]:
    return {"delta": delta, "finish_reason": None, "logprobs": logprobs}


def _call(part: Part, arguments: str) -> dict[str, Any]:
    function = {"name": part.name, "arguments": arguments}
    return {"id": part.id, "type": "function", "function": function}
