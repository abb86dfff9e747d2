"""OpenAI's `/v1/completions`. Prompts are always sent as they stand."""

from collections import defaultdict
from typing import Annotated, Any, ClassVar

from ...engine.batch import Token
from ...engine.events import Delta, Finished
from ...engine.job import Job
from ...errors import InputError
from ...generation.generator import require_language_model
from ...model_info.checkpoint import Head
from ...params import CompletionParams
from ...preprocess.encoder_input import collect_inputs
from ...preprocess.prompts import Prompt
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
from .echo import Echo, EchoedPrompt

MAX_ECHOED = 2_000_000  # log-probabilities of prompts in one answer
_MOST_TOKENS = 2**21  # of a request's prompts, which are all held at once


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
    return Echo(completion, echoed, completion.logprobs, tokenizer, generates=reserve != 0)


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
        cut = isinstance(job, Job) and job.request.sampling.constraint and job.detokenizer.stopped
        return "length" if cut else end.reason

    def logprobs(self, deltas: list[Delta]) -> dict[str, list[Any]] | None:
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
