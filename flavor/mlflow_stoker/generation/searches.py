"""The params whose reply is searched for, and not sampled: `choices` and `num_beams`."""

from dataclasses import replace
from typing import Any

from ..engine.job import Job, Search
from ..errors import InputError
from ..model_info.engine_config import EngineConfig
from ..params import GenerationParams
from ..preprocess.tokenizer import encode_continuation, encode_text, require_text
from .choices import Choices, Tokens
from .detokenizer import Detokenizer
from .generator import Generator

_SAMPLED = ("temperature", "frequency_penalty", "presence_penalty", "ignore_eos")


class Searches:
    def __init__(self, engine_config: EngineConfig, generator: Generator) -> None:
        self._checkpoint, self._generator = engine_config.checkpoint, generator
        self._latest: tuple[object, Choices] | None = None  # a frame's rows share their choices

    def check_params(self, params: GenerationParams, *, templated: bool) -> None:
        if params.choices:
            penalized = {"repetition_penalty": params.repetition_penalty not in (None, 1)}
            _refuse(
                "choices", {**_values(params, _SAMPLED), **penalized, "num_beams": params.beams}
            )
            self._check_length(self.choices(params, templated=templated).longest, params)
        elif params.beams:
            _refuse("num_beams", _values(params, (*_SAMPLED, "stop", *params.constraints)))

    def _check_length(self, tokens: int, params: GenerationParams) -> None:
        if tokens > (params.max_tokens or tokens):
            raise InputError(
                f"One of the `choices` has {tokens} tokens, and "
                f"max_tokens={params.max_tokens}. Raise it, or leave it out."
            )
        self._generator.renderer.with_reserve_name("choices").check_reserve(tokens + 1)

    def choices(self, params: GenerationParams, *, templated: bool) -> Choices:
        labels, latest = params.choices or [], self._latest
        key = labels, params.stop, templated, self._generator.decoding(params).turn_ends
        if latest is None or latest[0] != key:
            if len(labels) < 2:
                raise InputError(f"`choices` should be a list of two or more, and not {labels}.")
            lead, tail = self._generator.around_choices if templated else ("", "")
            opening, spelt = self._opening(), []
            for text in labels:
                spelt.append(opening + self._spelt(lead + require_text(text, "choices") + tail))
                self._check_length(len(spelt[-1]), params)
                self._generator.require_known("choices", spelt[-1])
            latest = self._latest = key, Choices(labels, spelt, self._ends(params))
        return latest[1]

    def choosing(self, job: Job, choices: Choices, columns: dict[str, Any]) -> Job:
        request = replace(job.request, stop_tokens=frozenset(choices.ends))
        detokenizer = Detokenizer(
            self._generator.renderer.backend, (), ()
        )  # no stop may cut a choice
        search = Search(choices.strategy(columns))
        return replace(
            job, request=request, detokenizer=detokenizer, search=search, forced_end=False
        )

    def _spelt(self, text: str) -> Tokens:
        backend = self._generator.renderer.backend
        if self._checkpoint.config.is_encoder_decoder:
            return tuple(encode_text(backend, text).ids)
        return tuple(encode_continuation(backend, text))

    def _opening(self) -> Tokens:
        """What a seq2seq model writes before any reply, such as BART's `<s>`."""
        if not self._checkpoint.config.is_encoder_decoder:
            return ()
        declared = self._checkpoint.generation_config
        if declared.forced_bos_token_id is not None:
            return (declared.forced_bos_token_id,)
        sample = self._generator.renderer.backend.encode("a")
        opening = sample.ids[: sample.special_tokens_mask.index(0)]
        return tuple(id for id in opening if id != declared.decoder_start_token_id)

    def _ends(self, params: GenerationParams) -> set[int]:
        ends = set(self._generator.decoding(params).turn_ends)
        for stop in params.stop or ():
            if len(spelt := self._spelt(require_text(stop, "stop", allow_blank=True))) != 1:
                raise InputError(
                    f"With `choices`, each `stop` must be one token, and {stop!r} is {len(spelt)}."
                )
            ends.update(spelt)
        vocabulary = self._checkpoint.config.get_text_config().vocab_size
        if not (ends := {end for end in ends if end < vocabulary}):
            raise InputError("`choices` needs a model that has an end-of-text token, or a `stop`.")
        return ends


def _values(params: GenerationParams, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(params, name) for name in names}


def _refuse(name: str, others: dict[str, Any]) -> None:
    for other in (other for other, value in others.items() if value):
        raise InputError(
            f"`{name}` cannot be combined with `{other}`. Leave one out or, if it was logged, give "
            "it the value that switches it off."
        )
