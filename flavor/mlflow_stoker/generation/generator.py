"""Turns prompts and params into jobs, for all the tasks that generate."""

import hashlib
import secrets
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from ..cancellation import current_scope
from ..engine.job import Job
from ..engine.request import Bias, Constraint, Request
from ..errors import CheckpointError, InputError
from ..logs import logger
from ..model_info import generation_defaults
from ..model_info.checkpoint import Checkpoint, is_generating
from ..model_info.engine_config import EngineConfig
from ..params import CompletionParams
from ..preprocess.chat_template import (
    find_answer_prefix,
    parse_template_kwargs,
    reads_variable,
    try_rendering,
)
from ..preprocess.prompts import DEFAULT_MAX_TOKENS, Prompt, make_renderer
from ..validation import nearest
from .decoding import Decoding
from .detokenizer import Detokenizer
from .grammar import Grammars, schema_grammar
from .reasoning import AfterReasoning
from .tool_grammar import CallGrammar
from .tool_parsers.format_probe import detect_format
from .tool_parsers.parser import Schemas
from .tool_parsers.reply_format import ReplyFormat, Thinking

_THINKING_SWITCHES = ("enable_thinking", "thinking")
_PROMPT_END = 32  # tokens: enough to hold a tag and the line breaks after it


def generates(checkpoint: Checkpoint) -> bool:
    return is_generating(checkpoint.architecture)


def require_language_model(checkpoint: Checkpoint) -> None:
    if checkpoint.architecture and not generates(checkpoint):
        raise CheckpointError(
            f"{checkpoint.architecture} cannot generate text. Choose another task."
        )


class Generator:
    def __init__(self, engine_config: EngineConfig, *, may_sample: bool = False) -> None:
        checkpoint, self._max_context = engine_config.checkpoint, engine_config.plan.max_context
        self._paged = engine_config.footprint.path == "continuous"
        self.renderer = make_renderer(engine_config)
        self._vocabulary = checkpoint.config.get_text_config().vocab_size
        self._adapters = {adapter.name: at for at, adapter in enumerate(engine_config.adapters)}
        configured = {"": checkpoint} | {a.name: a.over(checkpoint) for a in engine_config.adapters}
        self._decodings = {n: Decoding(c, may_sample=may_sample) for n, c in configured.items()}
        # The adapters share their grammars, so any one's end token ends a constrained output.
        ends = (id for decoding in self._decodings.values() for id in decoding.turn_ends)
        self._grammar_ends = list(dict.fromkeys(ends))
        self.grammars = Grammars(self.renderer.backend, self._vocabulary, self._grammar_ends)
        self._warned_of_variables = False

    def decoding(self, params: CompletionParams) -> Decoding:
        self.check_adapter(params)
        return self._decodings[params.adapter or ""]

    def check_adapter(self, params: CompletionParams) -> None:
        if params.adapter and params.adapter not in self._adapters:
            remedy = "The model has no `adapters`: give that setting when you log or load it."
            remedy = nearest(params.adapter, self._adapters) if self._adapters else remedy
            raise InputError(f"Unknown adapter {params.adapter!r:.200}. {remedy}")

    def check_params(self, params: CompletionParams) -> None:
        rules = self.decoding(params).rules
        self.renderer.check_reserve(params.max_tokens)
        if params.ignore_eos and rules:
            raise InputError(
                "`ignore_eos` cannot be used with this checkpoint, whose generation config sets "
                f"{', '.join(rules)}."
            )
        if params.json_schema is not None:
            if params.ignore_eos or params.stop:
                raise InputError("`json_schema` cannot be combined with `stop` or `ignore_eos`.")
            self.grammars.constraint(schema_grammar(params.json_schema))

    def template_options(self, chat_template_kwargs: str | None) -> dict[str, Any]:
        """Clients send the same variables to every model, so one that is not read only warns."""
        if chat_template_kwargs is None:
            return {}
        tokenizer = self.renderer.tokenizer
        variables = parse_template_kwargs(tokenizer, chat_template_kwargs)
        names = [] if self._warned_of_variables else list(variables)[:64]
        if unread := [name for name in names if not reads_variable(tokenizer, name[:200])]:
            self._warned_of_variables = True
            logger.warning("The chat template does not read %s (`chat_template_kwargs`).", unread)
        return variables

    @property
    def format(self) -> ReplyFormat:
        return detect_format(self.renderer.tokenizer)

    def effort_options(self, effort: str | None) -> dict[str, Any]:
        """`reasoning_effort`, as the variables that this template has for it."""
        if effort is None:
            return {}
        tokenizer, asked = self.renderer.tokenizer, [{"role": "user", "content": "a"}]
        meant: dict[str, Any] = dict.fromkeys(_THINKING_SWITCHES, effort != "none")
        # "none" is obeyed without a template that knows no such effort.
        if effort != "none" or try_rendering(tokenizer, asked, reasoning_effort=effort):
            meant["reasoning_effort"] = effort
        return {name: meant[name] for name in meant if reads_variable(tokenizer, name)}

    @cached_property
    def without_thinking(self) -> dict[str, Any]:
        """The variables by which this template switches thinking off."""
        return {
            name: False
            for name in _THINKING_SWITCHES
            if reads_variable(self.renderer.tokenizer, name)
        }

    @cached_property
    def around_choices(self) -> tuple[str, str]:
        """What the template has on either side of an answer with no reasoning before it."""
        tokenizer, asked = self.renderer.tokenizer, [{"role": "user", "content": "a"}]
        prompt = try_rendering(
            tokenizer, asked, add_generation_prompt=True, **self.without_thinking
        )
        opening, closing = Thinking.after(prompt, self.format).marks
        return opening or find_answer_prefix(tokenizer), closing

    def thinking(self, prompt: Prompt) -> Thinking:
        """Where a chat's prompt leaves the reply."""
        end = self.renderer.backend.decode(list(prompt.tokens[-_PROMPT_END:]), False)
        return Thinking.after(end, self.format, continued=prompt.continued)

    def call_grammar(self, schemas: Schemas) -> CallGrammar:
        tokenizer = self.renderer.tokenizer
        ids = {tag: tokenizer.convert_tokens_to_ids(tag) for tag in self.format.tokens}
        return CallGrammar(
            schemas, {t: id for t, id in ids.items() if self.grammars.is_control(id)}
        )

    def jobs(
        self,
        prompts: Sequence[Prompt],
        params: CompletionParams,
        *,
        choices: int = 1,
        default_max_tokens: int | None = DEFAULT_MAX_TOKENS,
        deltas: bool = False,
        logit_bias: Mapping[int, float] | None = None,
        logprobs: int | None = None,
        grammar: str | None = None,
        thinking: Thinking | None = None,
        constrain: Callable[[], Constraint] | None = None,
        cache_salt: str | None = None,
    ) -> list[Job]:
        """`choices` jobs for each prompt, with keys that count from 0. They share one `logit_bias`.

        `grammar` takes the place of `json_schema`. `constrain` makes each row's constraint, if that
        is more than the grammar. With `thinking`, the text keeps the special tokens of the reply's
        format, and a constraint binds what follows the reasoning.
        """
        self.check_params(params)
        if grammar and params.ignore_eos:
            raise InputError(
                "`ignore_eos` cannot be combined with a `json_schema`, a forced `tool_choice` or "
                "any other constraint on the output."
            )
        shown = thinking.format.special if thinking else ()
        if grammar is None and params.json_schema is not None:
            grammar = schema_grammar(params.json_schema)
        if grammar and not constrain:
            if thinking and any(thinking.marks):
                grammar = self.call_grammar({}).reply((), grammar, thinking.marks)
            constrain = partial(self.grammars.constraint, grammar)
        self.require_known("logit_bias", logit_bias or ())
        decoding, bias = self.decoding(params), Bias.of(logit_bias) if logit_bias else None
        shared = replace(decoding.sampling(params), logit_bias=bias, logprobs=logprobs)
        budgeted = thinking and thinking.tags and thinking.budget is not None
        beams = decoding.beams(params, shared, plain=choices == 1 and not (constrain or budgeted))
        # As in `generate`, the caller's stops replace the checkpoint's, which may not cut JSON.
        # An empty list replaces nothing, since MLflow sends one for a `stop` that is not given.
        stops = params.stop or (() if grammar else decoding.stops)
        adapter = self._adapters.get(params.adapter or "", -1)
        salt = _salt(adapter, cache_salt)
        jobs: list[Job] = []
        for prompt in prompts:
            self.require_known("prompt", prompt.tokens)
            room = self.renderer.room_after(prompt)
            declared = generation_defaults.max_new_tokens(
                decoding.checkpoint, len(prompt.tokens), self._max_context
            )
            max_tokens = params.max_tokens or min(room, declared or default_max_tokens or room)
            own_ends = decoding.turn_ends if prompt.templated else decoding.ends
            known_ends = self._grammar_ends if constrain else own_ends
            ends = frozenset(() if params.ignore_eos else known_ends)
            context = prompt.tokens if prompt.continued else ()
            # An image's features are kept by its digest, and are parted as prefixes are.
            media = tuple(replace(each, digest=salt + each.digest) for each in prompt.media)
            for choice in range(choices):
                # Choices get seeds far apart, so as not to repeat those of seed + 1.
                seed = secrets.randbits(63) if params.seed is None else params.seed + (choice << 48)
                constraint = self._constraint(constrain, thinking, ends)
                sampling = replace(shared, seed=seed, constraint=constraint)
                request = Request(
                    prompt.tokens,
                    max_tokens,
                    sampling,
                    ends,
                    media=media,
                    positions=prompt.positions,
                    adapter=adapter,
                    cache_salt=salt,
                )
                detokenizer = Detokenizer(self.renderer.backend, context, stops, shown)
                forced_end = "forced_eos_token_id" in decoding.rules
                job = Job(len(jobs), request, detokenizer, deltas, forced_end=forced_end)
                jobs.append(
                    decoding.with_beams(job, beams, paged=self._paged) if beams > 1 else job
                )
        return jobs

    def _constraint(
        self, make: Callable[[], Constraint] | None, thinking: Thinking | None, ends: frozenset[int]
    ) -> Constraint | None:
        if not (thinking and thinking.tags and (make or thinking.budget is not None)):
            return make and make()
        anything = self.grammars.anything
        make = make or (lambda: lambda generated: anything)
        return AfterReasoning(make, thinking, self.renderer.backend, ends, anything)

    def require_known(self, name: str, tokens: Collection[int]) -> None:
        if (highest := max(tokens, default=0)) >= self._vocabulary:
            raise InputError(
                f"`{name}` has token {highest}, and the model has only {self._vocabulary}."
            )


def _salt(adapter: int, given: str | None) -> bytes:
    """Rows share cached prefixes only under one adapter, one API key and one `cache_salt`."""
    scope = current_scope.get()
    parts = adapter, scope.cache_salt if scope else b"", given or ""
    return hashlib.sha256(ascii(parts).encode()).digest()
