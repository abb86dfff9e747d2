"""Turns prompts and params into jobs, for all the tasks and protocols that generate."""

import hashlib
import secrets
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache, partial
from typing import Any

import numpy as np

from ..cancellation import current_scope
from ..engine.job import Job
from ..engine.request import GREEDY, Bias, Constraint, Request, Sampling, Source
from ..errors import CheckpointError, InputError
from ..logs import logger
from ..model_info import generation_defaults
from ..model_info.checkpoint import Checkpoint, is_generating
from ..model_info.engine_config import EngineConfig
from ..model_info.vision import has_tower
from ..params import CompletionParams, GenerationParams
from ..preprocess.chat_template import parse_template_kwargs, reads_variable
from ..preprocess.multimodal import MultiModalProcessor
from ..preprocess.prompts import DEFAULT_MAX_TOKENS, Prompt, Renderer
from ..validation import nearest
from .decoding import Decoding
from .detokenizer import Detokenizer, TokenBytes
from .grammar import Grammars
from .languages import Languages
from .reasoning import AfterReasoning
from .tool_grammar import CallGrammar
from .tool_parsers.format_probe import detect_format
from .tool_parsers.parser import Schemas
from .tool_parsers.reply_format import ReplyFormat, Thinking

THINKING_SWITCHES = ("enable_thinking", "thinking")
_PROMPT_END = 32  # tokens: enough to hold a tag and the line breaks after it

MakeConstraint = Callable[[], Constraint]  # each row has its own


def require_language_model(checkpoint: Checkpoint) -> None:
    if checkpoint.architecture and not is_generating(checkpoint.architecture):
        raise CheckpointError(
            f"{checkpoint.architecture} cannot generate text. Choose another task."
        )


@dataclass(frozen=True, slots=True)
class JobOptions:
    """What a task or a protocol asks of its jobs, beside the params."""

    n: int = 1  # jobs for each prompt
    may_sample: bool = False  # without a `temperature`, as a request may and a table's row may not
    default_max_tokens: int | None = DEFAULT_MAX_TOKENS
    deltas: bool = False
    logprobs: int | None = None
    logit_bias: Mapping[int, float] | None = None
    cache_salt: str | None = None
    grammar: str | None = None  # of the whole answer
    constrain: MakeConstraint | None = None  # where a constraint is more than that grammar
    # With it, the text keeps the special tokens of the reply's format, and a constraint binds what
    # follows the reasoning.
    thinking: Thinking | None = None


class Generator:
    def __init__(self, config: EngineConfig) -> None:
        checkpoint, context = config.checkpoint, config.plan.max_context
        self._paged = config.footprint.path == "continuous"
        side, seq2seq = config.settings.truncation or "error", checkpoint.config.is_encoder_decoder
        self.renderer = Renderer.of(checkpoint.tokenizer, context, side, seq2seq=seq2seq)
        self._start = (generation_defaults.decoder_start(checkpoint) or 0,) * seq2seq
        if has_tower(checkpoint):
            vision = config.spec.require_vision
            self.renderer.images = cache(lambda: MultiModalProcessor(config, vision()))
        self.vocabulary: int = checkpoint.config.get_text_config().vocab_size
        self._adapters = {adapter.name: at for at, adapter in enumerate(config.adapters)}
        base = Decoding(checkpoint, context)
        self._decodings = {"": base}
        for adapter in config.adapters:
            own = adapter.over(checkpoint)
            self._decodings[adapter.name] = base if own is checkpoint else Decoding(own, context)
        # The adapters share their grammars, so any one's end token ends a constrained output.
        ends = (id for decoding in self._decodings.values() for id in decoding.turn_ends)
        self._grammar_ends = list(dict.fromkeys(ends))
        self.grammars = Grammars(self.renderer.backend, self.vocabulary, self._grammar_ends)
        self._languages = Languages(checkpoint)
        self._warned_of_variables = False

    @cached_property
    def token_bytes(self) -> TokenBytes:
        return TokenBytes(self.renderer.backend, self.grammars.table)

    def decoding(self, params: CompletionParams) -> Decoding:
        if (decoding := self._decodings.get(params.adapter or "")) is None:
            remedy = "The model has no `adapters`: give that setting when you log or load it."
            remedy = nearest(params.adapter, self._adapters) if self._adapters else remedy
            raise InputError(f"Unknown adapter {params.adapter!r:.200}. {remedy}")
        return decoding

    def check_params(self, params: CompletionParams) -> None:
        self.decoding(params).beams(params, GREEDY, plain=True)
        self.renderer.check_reserve(params.max_tokens)
        if isinstance(params, GenerationParams):
            self._languages.check(params)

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

    @cached_property
    def without_thinking(self) -> dict[str, bool]:
        """The variables by which this template switches thinking off."""
        tokenizer = self.renderer.tokenizer
        return {name: False for name in THINKING_SWITCHES if reads_variable(tokenizer, name)}

    def thinking(self, prompt: Prompt) -> Thinking:
        """Where a chat's prompt leaves the reply."""
        end = self.renderer.backend.decode(list(prompt.tokens[-_PROMPT_END:]), False)
        return Thinking.after(end, self.format, continued=prompt.continued)

    def call_grammar(self, schemas: Schemas) -> CallGrammar:
        tokenizer = self.renderer.tokenizer
        ids = {tag: tokenizer.convert_tokens_to_ids(tag) for tag in self.format.tokens}
        control = {tag: id for tag, id in ids.items() if self.grammars.is_control(id)}
        return CallGrammar(schemas, control)

    def jobs(
        self, prompts: Sequence[Prompt], params: CompletionParams, options: JobOptions
    ) -> list[Job]:
        """Their keys count from 0, and they share one `logit_bias`."""
        self.check_params(params)
        if options.grammar and params.ignore_eos:
            raise InputError(
                "`ignore_eos` cannot be combined with a `json_schema`, a forced `tool_choice` or "
                "any other constraint on the output."
            )
        self.require_known("logit_bias", options.logit_bias or ())
        decoding, thinking = self.decoding(params), options.thinking
        constrain = self._constrain(options)
        shared = replace(
            decoding.sampling(params, may_sample=options.may_sample),
            logit_bias=Bias.of(options.logit_bias) if options.logit_bias else None,
            logprobs=options.logprobs,
        )
        budgeted = thinking and thinking.tags and thinking.budget is not None
        beams = decoding.beams(params, shared, plain=options.n == 1 and not (constrain or budgeted))
        # As in `generate`, the caller's stops replace the checkpoint's, which may not cut JSON.
        # An empty list replaces nothing, since MLflow sends one for a `stop` that is not given.
        stops = params.stop or (() if options.grammar else decoding.stops)
        shown = thinking.format.special if thinking else ()
        forced_end = bool(shared.rules and shared.rules.last)
        unseeded = bool(shared.temperature) and params.seed is None
        make_job = partial(Job, forced_end=forced_end, unseeded=unseeded)
        jobs: list[Job] = []
        for prompt in prompts:
            own_ends = decoding.turn_ends if prompt.templated else decoding.ends
            known_ends = self._grammar_ends if constrain else own_ends
            ends = frozenset(() if params.ignore_eos else known_ends)
            request = self._request(prompt, params, options, ends)
            context = prompt.tokens if prompt.continued else ()
            for choice in range(options.n):
                # Choices get seeds far apart, so as not to repeat those of seed + 1.
                seed = secrets.randbits(63) if params.seed is None else params.seed + (choice << 48)
                constraint = self._constraint(constrain, thinking, ends)
                sampling = replace(shared, seed=seed, constraint=constraint)
                detokenizer = Detokenizer(self.renderer.backend, context, stops, shown)
                job = make_job(len(jobs), request(sampling), detokenizer, options.deltas)
                if beams > 1:
                    job = decoding.with_beams(job, beams, paged=self._paged)
                jobs.append(job)
        return jobs

    def _request(
        self, prompt: Prompt, params: CompletionParams, options: JobOptions, ends: frozenset[int]
    ) -> Callable[[Sampling], Request]:
        """All that the choices of one prompt share."""
        self.require_known("prompt", prompt.tokens)
        room, default = self.renderer.room_after(prompt), options.default_max_tokens
        max_tokens = params.max_tokens or max(
            self.decoding(params).max_new_tokens(len(prompt.tokens), room, default),
            min(room, params.min_tokens or 0),
        )
        adapter, scope = self._adapters.get(params.adapter or "", -1), current_scope.get()
        salt = _hash_salt(adapter, scope.cache_salt if scope else b"", options.cache_salt or "")
        source = Source.of(np.array(prompt.tokens, np.int64)) if self._start else None
        make = partial(
            Request,
            self._start or prompt.tokens,
            max_tokens,
            stop_tokens=ends,
            # An image's features are kept by its digest, and are parted as prefixes are.
            media=tuple(replace(each, digest=salt + each.digest) for each in prompt.media),
            positions=prompt.positions,
            adapter=adapter,
            cache_salt=salt,
            source=source,
        )

        def request(sampling: Sampling) -> Request:
            if (rules := sampling.rules) and rules.last:
                sampling = replace(sampling, rules=replace(rules, last_at=max_tokens - 1))
            if isinstance(params, GenerationParams):
                return self._languages.apply(make(sampling), params)
            return make(sampling)

        return request

    def _constrain(self, options: JobOptions) -> MakeConstraint | None:
        grammar, thinking = options.grammar, options.thinking
        if options.constrain or not grammar:
            return options.constrain
        if thinking and any(thinking.marks):
            grammar = self.call_grammar({}).reply((), grammar, thinking.marks)
        return partial(self.grammars.constraint, grammar)

    def _constraint(
        self, make: MakeConstraint | None, thinking: Thinking | None, ends: frozenset[int]
    ) -> Constraint | None:
        if not (thinking and thinking.tags and (make or thinking.budget is not None)):
            return make and make()
        anything = self.grammars.anything
        make = make or (lambda: lambda generated: anything)
        return AfterReasoning(make, thinking, self.renderer.backend, ends, anything)

    def require_known(self, name: str, tokens: Collection[int]) -> None:
        if (highest := max(tokens, default=0)) >= self.vocabulary:
            raise InputError(
                f"`{name}` has token {highest}, and the model has only {self.vocabulary}."
            )


@lru_cache(maxsize=64)
def _hash_salt(adapter: int, of_key: bytes, given: str) -> bytes:
    """Rows share cached prefixes only under one adapter, one API key and one `cache_salt`."""
    return hashlib.sha256(ascii((adapter, of_key, given)).encode()).digest()
