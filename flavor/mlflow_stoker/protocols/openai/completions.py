"""OpenAI's `/v1/completions`. Prompts are always sent as they stand."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar

from tokenizers import Tokenizer

from ...cancellation import raise_if_stopped
from ...engine.batch import Token
from ...engine.events import Delta, Finished
from ...engine.job import Job
from ...engine.request import Request, Sampling
from ...errors import InputError
from ...generation.detokenizer import Detokenizer
from ...generation.generator import require_language_model
from ...model_info.checkpoint import Head
from ...params import CompletionParams
from ...preprocess.encoder_input import collect_inputs
from ...preprocess.prompts import Prompt
from ...preprocess.tokenizer import encode_texts
from ...services.output_processor import OutputProcessor, Result
from ..generating import NonNegative
from ..route import MAX_INPUTS, Context, Route
from .common import (
    LEAST_LOGPROB,
    RESPONSE_KEYS,
    Alternatives,
    GenerationRequest,
    OpenAiOutputProcessor,
    texts_or_ids,
    texts_or_tokens,
)

MAX_ECHOED = 2_000_000  # log-probabilities of prompts in one answer
_MOST_TOKENS = 2**21  # of a request's prompts, which are all held at once

Logprobs = dict[str, list[Any]]


class CompletionRequest(GenerationRequest):
    refused: ClassVar[dict[str, Any]] = {"suffix": "", "best_of": 1}

    prompt: Annotated[Any, texts_or_ids({"type": "string", "minLength": 1})]
    max_tokens: NonNegative | None = None  # 0 only scores the prompt
    logprobs: Alternatives | None = None
    echo: bool = False

    def alternatives(self) -> int | None:
        return self.logprobs


def begin_completion(
    request: CompletionRequest, context: Context[CompletionParams]
) -> OutputProcessor:
    if request.max_tokens == 0 and not request.echo:
        raise InputError("`max_tokens` must be at least 1, unless `echo` is true.")
    generator, (params, options) = context.services.generator, request.resolve(context)
    renderer = generator.renderer_keeping(request.truncate_prompt_tokens)
    items = texts_or_tokens(request.prompt, "prompt")
    if len(items) * request.n > MAX_INPUTS:
        raise InputError(f"`n` times the number of prompts may not exceed {MAX_INPUTS}.")
    reserve = 0 if request.max_tokens == 0 else params.max_tokens
    made = (
        renderer.raw(item, reserve) if isinstance(item, str) else renderer.tokens(item, reserve)
        for item in items
    )
    prompts = collect_inputs(made, "prompt", _MOST_TOKENS)
    completion = _Completion(request, context, prompts, generator.jobs(prompts, params, options))
    if not request.echo:
        return completion
    _check_echo(request, prompts)
    tokenizer = renderer.backend
    echoed = [EchoedPrompt.of(*pair, tokenizer) for pair in zip(prompts, items, strict=True)]
    return _Echo(completion, echoed, tokenizer, generates=reserve != 0)


COMPLETIONS = Route(
    path="/v1/completions",
    request=CompletionRequest,
    begin=begin_completion,
    keys=RESPONSE_KEYS,
    head=Head.GENERATE,
    check=require_language_model,
    Params=CompletionParams,
    streams=True,
    name="llm/v1/completions",
    span_type="LLM",
)


def _check_echo(request: CompletionRequest, prompts: list[Prompt]) -> None:
    if not prompts[0].continued:
        raise InputError("`echo` needs a model that continues its prompt, not an encoder-decoder.")
    each = request.n * ((request.logprobs or 0) + 1)
    if each * sum(len(prompt.tokens) for prompt in prompts) > MAX_ECHOED:
        raise InputError(
            f"With `echo`, the prompts' tokens times `n` times one more than `logprobs` may not "
            f"exceed {MAX_ECHOED:,}. Split the request."
        )


class _Completion(OpenAiOutputProcessor):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(
        self, request: CompletionRequest, context: Context, prompts: list[Prompt], jobs: list[Job]
    ) -> None:
        super().__init__(request, context, prompts, jobs)
        self._deltas: dict[int, list[Delta]] = defaultdict(list)

    def choice(self, key: int, end: Finished) -> Result:
        return {
            "text": end.value,
            "finish_reason": self._reason(key, end),
            "logprobs": self.logprobs(self._deltas[key]),
        }

    def pieces(self, key: int, event: Delta | Finished) -> list[Result]:
        if isinstance(event, Finished):
            return [{"text": "", "finish_reason": self._reason(key, event), "logprobs": None}]
        self._deltas[key].append(event)
        logprobs = self.logprobs([event])
        piece = {"text": event.text, "finish_reason": None, "logprobs": logprobs}
        return [piece] if event.text or logprobs else []

    def _reason(self, key: int, end: Finished) -> str:
        """A constrained output that a stop string ended is not whole."""
        job = self.jobs[key]
        cut = job.request.sampling.constraint and job.detokenizer.stopped
        return "length" if cut else end.reason

    def logprobs(self, deltas: list[Delta]) -> Logprobs | None:
        if not self.with_logprobs:
            return None
        text = self.token_bytes.text
        tokens = [delta.token for delta in deltas]
        return {
            "tokens": [text(token.id) for token in tokens],
            "token_logprobs": [max(token.logprob or 0.0, LEAST_LOGPROB) for token in tokens],
            "top_logprobs": [self._likeliest(token) for token in tokens],
            "text_offset": [delta.offset for delta in deltas],
        }

    def _likeliest(self, token: Token) -> dict[str, float]:
        """The chosen token is always among them. Of two that read the same, the likelier counts."""
        likeliest: dict[str, float] = {}
        for id, logprob in (*token.alternatives, (token.id, token.logprob or 0.0)):
            likeliest.setdefault(self.token_bytes.text(id), max(logprob, LEAST_LOGPROB))
        return likeliest


@dataclass(frozen=True)
class EchoedPrompt:
    tokens: tuple[int, ...]
    text: str
    offsets: list[int]  # of each token in the text

    @classmethod
    def of(cls, prompt: Prompt, given: str | list[int], tokenizer: Tokenizer) -> "EchoedPrompt":
        if isinstance(given, str) and not prompt.truncated:
            (encoding,) = encode_texts(tokenizer, [given], special=True, offsets=True)
            offsets = [start for start, _ in encoding.offsets]
            return cls(prompt.tokens, given, offsets[-len(prompt.tokens) :])
        special = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
        detokenizer, offsets = Detokenizer(tokenizer, (), (), special), []
        for token in prompt.tokens:
            raise_if_stopped()
            detokenizer.push(token)
            offsets.append(detokenizer.offset)
        detokenizer.flush()
        return cls(prompt.tokens, detokenizer.text, offsets)

    def job(self, key: int, like: Request, tokenizer: Tokenizer, *, alone: bool) -> Job:
        """The prompt is dictated as if it were output, so a cached prefix hides none of it. Unless
        this row is `alone`, the one that completes the prompt counts its tokens."""
        logprobs = like.sampling.logprobs
        forced = () if logprobs is None else self.tokens[1:]
        sampling = Sampling(logprobs=logprobs, forced=forced)
        request = Request(self.tokens[:1], max(len(forced), 1), sampling)
        request = replace(request, adapter=like.adapter, cache_salt=like.cache_salt)
        scored = len(self.tokens) if alone else 0
        return Job(key, request, Detokenizer(tokenizer, (), ()), deltas=True, scored=scored)


class _Echo(OutputProcessor):
    """A completion that begins with its prompt. Each prompt is scored by a job of its own, so the
    completion is as it is without `echo`. A choice's events wait until its prompt has been
    scored."""

    def __init__(
        self,
        inner: _Completion,
        prompts: list[EchoedPrompt],
        tokenizer: Tokenizer,
        *,
        generates: bool,
    ) -> None:
        first = inner.jobs[0].request
        own = inner.jobs if generates else []
        # With nothing to generate, a prompt needs a row even so: only events move a reply on.
        to_score = [] if generates and first.sampling.logprobs is None else prompts
        scoring = [
            prompt.job(key, first, tokenizer, alone=not generates)
            for key, prompt in enumerate(to_score, len(own))
        ]
        super().__init__(own + scoring, truncated=inner.truncated)
        self._inner, self._prompts = inner, prompts
        self._first_scoring = len(own)
        self._choices = len(inner.jobs) // len(prompts)
        self._scored: list[list[Token]] = [[] for _ in prompts]
        self._heads: dict[int, Result] = {}  # by prompt, once it is scored
        if not to_score:
            self._heads = {index: self._head(prompt, []) for index, prompt in enumerate(prompts)}
        self._waiting: dict[int, list[Delta | Finished]] = defaultdict(list)
        self._unsent = set(range(len(inner.jobs)))
        for job in () if generates else inner.jobs:
            self._waiting[job.key] = [Finished(job.key, "", len(job.request.tokens), 0, "length")]

    def feed(self, key: int, event: Delta | Finished) -> list[Result]:
        super().feed(key, event)
        if (index := key - self._first_scoring) < 0:
            self._waiting[key].append(event)
            return self._release(key) if key // self._choices in self._heads else []
        if isinstance(event, Delta):
            self._scored[index].append(event.token)
            return []
        self._heads[index] = self._head(self._prompts[index], self._scored[index])
        keys = range(index * self._choices, (index + 1) * self._choices)
        return [chunk for key in keys for chunk in self._release(key)]

    def result(self) -> Result:
        result = self._inner.result()
        return result | {
            "choices": [self._prepend_prompt(c, first=True) for c in result["choices"]]
        }

    def _head(self, prompt: EchoedPrompt, scored: list[Token]) -> Result:
        tokens = [Token(prompt.tokens[0]), *scored]
        deltas = [Delta(0, "", *pair) for pair in zip(tokens, prompt.offsets, strict=False)]
        if logprobs := self._inner.logprobs(deltas):  # nothing predicts the first token
            logprobs["token_logprobs"][0] = logprobs["top_logprobs"][0] = None
        return {"text": prompt.text, "logprobs": logprobs}

    def _release(self, key: int) -> list[Result]:
        chunks = [c for event in self._waiting.pop(key, []) for c in self._inner.feed(key, event)]
        for chunk in (chunk for chunk in chunks if chunk["choices"]):
            chunk["choices"] = [
                self._prepend_prompt(chunk["choices"][0], first=key in self._unsent)
            ]
            self._unsent.discard(key)
        return chunks

    def _prepend_prompt(self, choice: Result, *, first: bool) -> Result:
        """A choice, or a piece of one, with offsets that count the prompt. The first has it too."""
        head, own = self._heads[choice["index"] // self._choices], choice["logprobs"]
        if own:
            own = own | {"text_offset": [len(head["text"]) + at for at in own["text_offset"]]}
        if not first:
            return choice | {"logprobs": own}
        if before := head["logprobs"]:
            own = {name: values + (own[name] if own else []) for name, values in before.items()}
        return choice | {"text": head["text"] + choice["text"], "logprobs": own}
