"""`echo`: a completion that begins with its prompt, and with the prompt's log-probabilities."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from tokenizers import Tokenizer

from ...cancellation import raise_if_stopped
from ...engine.batch import Token
from ...engine.events import Delta, Finished
from ...engine.job import Job
from ...engine.request import Request, Sampling
from ...generation.detokenizer import Detokenizer
from ...preprocess.prompts import Prompt
from ...preprocess.tokenizer import encode_texts
from ...services.output_processor import OutputProcessor

Logprobs = dict[str, list[Any]]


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


class Echo(OutputProcessor):
    """Each prompt is scored by a job of its own, so the completion is as it is without `echo`. A
    choice's events wait until its prompt has been scored."""

    def __init__(
        self,
        inner: OutputProcessor,
        prompts: list[EchoedPrompt],
        logprobs_of: Callable[[list[Delta]], Logprobs | None],
        tokenizer: Tokenizer,
        *,
        generates: bool,
    ) -> None:
        jobs = [job for job in inner.jobs if isinstance(job, Job)]
        first = jobs[0].request
        own = jobs if generates else []
        # With nothing to generate, a prompt needs a row even so: only events move a reply on.
        to_score = [] if generates and first.sampling.logprobs is None else prompts
        scoring = [
            prompt.job(key, first, tokenizer, alone=not generates)
            for key, prompt in enumerate(to_score, len(own))
        ]
        super().__init__(own + scoring, truncated=inner.truncated)
        self._inner, self._prompts, self._logprobs_of = inner, prompts, logprobs_of
        self._first_scoring = len(own)
        self._choices = len(inner.jobs) // len(prompts)
        self._scored: list[list[Token]] = [[] for _ in prompts]
        self._heads: dict[int, dict[str, Any]] = {}  # by prompt, once it is scored
        if not to_score:
            self._heads = {index: self._head(prompt, []) for index, prompt in enumerate(prompts)}
        self._waiting: dict[int, list[Delta | Finished]] = defaultdict(list)
        self._unsent = set(range(len(inner.jobs)))
        for job in () if generates else inner.jobs:
            self._waiting[job.key] = [Finished(job.key, "", len(job.request.tokens), 0, "length")]

    def feed(self, key: int, event: Delta | Finished) -> list[dict[str, Any]]:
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

    def result(self) -> dict[str, Any]:
        result = self._inner.result()
        return result | {"choices": [self._joined(c, first=True) for c in result["choices"]]}

    def _head(self, prompt: EchoedPrompt, scored: list[Token]) -> dict[str, Any]:
        tokens = [Token(prompt.tokens[0]), *scored]
        deltas = [Delta(0, "", *pair) for pair in zip(tokens, prompt.offsets, strict=False)]
        if logprobs := self._logprobs_of(deltas):  # nothing predicts the first token
            logprobs["token_logprobs"][0] = logprobs["top_logprobs"][0] = None
        return {"text": prompt.text, "logprobs": logprobs}

    def _release(self, key: int) -> list[dict[str, Any]]:
        chunks = [c for event in self._waiting.pop(key, []) for c in self._inner.feed(key, event)]
        for chunk in (chunk for chunk in chunks if chunk["choices"]):
            chunk["choices"] = [self._joined(chunk["choices"][0], first=key in self._unsent)]
            self._unsent.discard(key)
        return chunks

    def _joined(self, choice: dict[str, Any], *, first: bool) -> dict[str, Any]:
        """A choice, or a piece of one, with offsets that count the prompt. The first has it too."""
        head, own = self._heads[choice["index"] // self._choices], choice["logprobs"]
        if own:
            own = own | {"text_offset": [len(head["text"]) + at for at in own["text_offset"]]}
        if not first:
            return choice | {"logprobs": own}
        if before := head["logprobs"]:
            own = {name: values + (own[name] if own else []) for name, values in before.items()}
        return choice | {"text": head["text"] + choice["text"], "logprobs": own}
