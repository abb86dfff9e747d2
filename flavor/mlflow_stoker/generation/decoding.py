"""How a row is decoded: the caller's params over a generation config."""

import reprlib
from dataclasses import replace
from typing import Any

from ..engine.job import Job, Search
from ..engine.request import Sampling
from ..errors import InputError
from ..model_info import generation_defaults
from ..model_info.checkpoint import Checkpoint
from ..params import SamplingParams
from .beam_search import beam_search
from .tool_parsers.format_probe import end_tokens

_PASSED_ON = (
    *("temperature", "top_p", "top_k", "min_p"),
    *("repetition_penalty", "frequency_penalty", "presence_penalty"),
)


class Decoding:
    """The checkpoint has one, and so has each adapter that brings a generation config."""

    def __init__(self, checkpoint: Checkpoint, *, may_sample: bool) -> None:
        """With `may_sample`, a checkpoint or a `top_p` that asks for sampling gets it."""
        self.checkpoint, self._may_sample = checkpoint, may_sample
        self.rules = generation_defaults.rules(checkpoint)
        self.stops = generation_defaults.stop_strings(checkpoint)
        self.ends = generation_defaults.end_of_text(checkpoint)
        vocabulary = checkpoint.config.get_text_config().vocab_size
        of_turns = (id for id in end_tokens(checkpoint.tokenizer) if id < vocabulary)
        self.turn_ends = list(dict.fromkeys([*self.ends, *of_turns]))
        self._defaults = generation_defaults.default_params(checkpoint, may_sample=may_sample)
        self._unsupported = generation_defaults.unsupported(checkpoint)

    def sampling(self, params: SamplingParams) -> Sampling:
        given = {name: getattr(params, name) for name in _PASSED_ON}
        implied = {"temperature": 1.0} if self._may_sample and params.filters else {}
        given = {name: value for name, value in given.items() if value is not None}
        values: dict[str, Any] = implied | self._defaults | given
        self._refuse_unsupported(params, sampled=bool(values.get("temperature")))
        return Sampling(**values)

    def _refuse_unsupported(self, params: SamplingParams, *, sampled: bool) -> None:
        """A caller who says how to decode has no need of the checkpoint's way."""
        for name, value in self._unsupported.items():
            if name in generation_defaults.FILTERS:
                filters = params.top_p, params.top_k, params.min_p
                settled, remedy = not sampled or filters != (None,) * 3, "`top_p` (1 for none)"
            else:
                settled, remedy = params.temperature is not None, "`temperature` (0 for greedy)"
            if not settled:
                raise InputError(
                    f"The checkpoint's generation config asks for {name}={reprlib.repr(value)}, "
                    f"which is not supported. To answer without it, give or log a {remedy}."
                )

    def beams(self, params: SamplingParams, sampling: Sampling, *, plain: bool) -> int:
        """The checkpoint's number gives way to any param that a beam search cannot obey."""
        if given := getattr(params, "num_beams", None):
            return given
        penalized = sampling.frequency_penalty or sampling.presence_penalty or sampling.logit_bias
        if not plain or penalized or sampling.temperature or sampling.logprobs or params.ignore_eos:
            return 1
        return self.checkpoint.generation_config.num_beams or 1

    def with_beams(self, job: Job, width: int, *, paged: bool) -> Job:
        """`generate` has a search of its own, which spares it a new start for each probe."""
        if not paged:
            sampling = replace(job.request.sampling, beams=width)
            return replace(job, request=replace(job.request, sampling=sampling))
        tuning = generation_defaults.beam_tuning(self.checkpoint)
        return replace(job, search=Search(beam_search(job.request, width, **tuning)))
