"""A chat as every protocol's request amounts to it, and the jobs that reply to it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from ..engine.job import Job
from ..errors import CheckpointError, InputError
from ..model_info.checkpoint import Checkpoint
from ..params import ChatParams
from ..preprocess.chat_template import (
    Message,
    reads_variable,
    shows_images_in_results,
    try_rendering,
)
from ..preprocess.prompts import Prompt, Renderer
from ..preprocess.tokenizer import require_text
from .chat_forms import ChatForms
from .generator import THINKING_SWITCHES, Generator, JobOptions, require_language_model
from .reply import Reading, Reply
from .tool_parsers.parser import FormatParser, Parser, TemplateParser
from .tool_parsers.reply_format import Thinking
from .tools import Toolbox

MAX_MESSAGES = 4096
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


def require_chat_model(checkpoint: Checkpoint) -> None:
    require_language_model(checkpoint)
    if not checkpoint.tokenizer.chat_template:
        raise CheckpointError(
            "llm/v1/chat needs a chat template, and this model has none. Use "
            "llm/v1/completions or text-generation, or set the tokenizer's `chat_template`."
        )


@dataclass(frozen=True)
class Conversation:
    turns: list[Message]  # as transformers' chat templates take them
    toolbox: Toolbox | None = None
    chat_template_kwargs: str | None = None
    effort: Effort | None = None
    reasoning_budget: int | None = None  # in tokens
    shows_reasoning: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False  # it leaves the last turn open, and opens no other
    truncate_prompt_tokens: int | None = None
    limit_name: str = "max_tokens"  # what the request called that, for refusals

    def __post_init__(self) -> None:
        if len(self.turns) > MAX_MESSAGES:
            raise InputError(
                f"`messages` may make {MAX_MESSAGES:,} turns, with each tool's result."
            )
        if sum(len(turn.get("tool_calls", ())) for turn in self.turns) > MAX_MESSAGES:
            raise InputError(f"`messages` may have {MAX_MESSAGES:,} `tool_calls` in all.")
        if (last := self.turns[-1])["role"] == "user" and isinstance(last["content"], str):
            require_text(last["content"], "content")


@dataclass(frozen=True)
class PendingChat:
    """A conversation that is ready for the engine. Each job has a reply, which is fed its
    events."""

    prompt: Prompt
    jobs: list[Job]
    replies: list[Reply]
    truncated: bool  # though the request did not ask for that


def start_chat(
    generator: Generator,
    conversation: Conversation,
    params: ChatParams,
    options: JobOptions,
    *,
    stream: bool,
) -> PendingChat:
    toolbox, kept = conversation.toolbox, conversation.truncate_prompt_tokens
    renderer = replace(generator.renderer.keep_last(kept), reserve_name=conversation.limit_name)
    prompt, forms = _render(generator, conversation, params, renderer)
    budget = 0 if conversation.effort == "none" else conversation.reasoning_budget
    thinking = replace(generator.thinking(prompt), budget=budget)
    grammar, constrain = options.grammar, options.constrain
    if toolbox and (grammar := toolbox.grammar(generator, thinking, grammar)):
        constrain = partial(generator.grammars.constraint, grammar)
    elif toolbox:
        constrain = toolbox.strict_calls(generator, thinking)
    options = replace(
        options,
        default_max_tokens=None,
        deltas=options.deltas or bool(toolbox or thinking.tags),
        grammar=grammar,
        constrain=constrain,
        thinking=thinking,
    )
    jobs = generator.jobs([prompt], params, options)
    parser = _choose_parser(renderer, prompt, thinking, toolbox, options)
    shown = conversation.shows_reasoning
    reading = Reading(parser, toolbox, forms.new_call_id, bool(grammar), stream, shown)
    replies = [Reply(reading, job) for job in jobs]
    return PendingChat(prompt, jobs, replies, prompt.truncated and kept is None)


def tokenize_chat(
    generator: Generator, conversation: Conversation, params: ChatParams
) -> tuple[int, ...]:
    """The prompt, whether or not it fits."""
    unlimited = params.model_copy(update={"max_tokens": None})
    return _render(generator, conversation, unlimited, generator.renderer.without_limit())[0].tokens


def effort_options(generator: Generator, effort: Effort | None) -> dict[str, Any]:
    """`reasoning_effort`, as the variables that this template has for it."""
    if effort is None:
        return {}
    tokenizer, asked = generator.renderer.tokenizer, [{"role": "user", "content": "a"}]
    meant: dict[str, Any] = dict.fromkeys(THINKING_SWITCHES, effort != "none")
    # "none" is obeyed without a template that knows no such effort.
    if effort != "none" or try_rendering(tokenizer, asked, reasoning_effort=effort):
        meant["reasoning_effort"] = effort
    return {name: meant[name] for name in meant if reads_variable(tokenizer, name)}


def _render(
    generator: Generator, conversation: Conversation, params: ChatParams, renderer: Renderer
) -> tuple[Prompt, ChatForms]:
    toolbox, turns = conversation.toolbox, conversation.turns
    forms = ChatForms(renderer.tokenizer, toolbox.definitions if toolbox else [])
    variables = (
        generator.template_options(params.chat_template_kwargs)
        | effort_options(generator, conversation.effort)
        | generator.template_options(conversation.chat_template_kwargs)
        | forms.options
        | {"add_generation_prompt": conversation.add_generation_prompt}
    )
    if conversation.continue_final_message:
        variables |= {"add_generation_prompt": False, "continue_final_message": True}
    if params.system is not None and turns[0]["role"] != "system":
        turns = [{"role": "system", "content": params.system}, *turns]
    turns = _place_images(turns, renderer)
    return renderer.chat(turns, params.max_tokens, forms.forms, **variables), forms


def _choose_parser(
    renderer: Renderer,
    prompt: Prompt,
    thinking: Thinking,
    toolbox: Toolbox | None,
    options: JobOptions,
) -> Callable[[], Parser]:
    """The tokenizer's own, unless it knows no calls or the output is held to our format."""
    schemas, template = toolbox.schemas if toolbox else {}, thinking.format.response_template
    ours = options.grammar or (options.constrain and thinking.format.calls)
    if not template or ours or (schemas and "tool_calls" not in template["fields"]):
        return partial(FormatParser, thinking, schemas, only_at_start=bool(options.grammar))
    text = renderer.backend.decode(list(prompt.tokens), False)
    return partial(TemplateParser, renderer.tokenizer, thinking, schemas, text)


def _place_images(turns: list[Message], renderer: Renderer) -> list[Message]:
    """An agent cannot choose what its tools return, so an image in a result is never refused. If
    the template shows none there, it moves to a user's turn after the results."""
    sees = renderer.images is not None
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
            text = "\n".join(part if isinstance(part, str) else note for part in parts)
            placed.append(turn | {"content": text})
        elif images and turn["role"] == "user":
            placed.append(turn | {"content": images + parts})
        else:
            placed += [{"role": "user", "content": images}, turn] if images else [turn]
        images = images if turn["role"] == "tool" else []
    return placed[:-1]
