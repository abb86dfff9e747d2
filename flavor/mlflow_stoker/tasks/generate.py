"""The `text-generation` task."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import pyarrow as pa

from ..engine.events import Delta, Finished
from ..engine.job import Job
from ..errors import CutShortError, InputError, TooLongError
from ..generation.choices import ChoiceScorer, Columns
from ..generation.decoding import check_search
from ..generation.generator import JobOptions, require_language_model
from ..generation.grammar import columns_grammar, regex_grammar, schema_grammar
from ..generation.tool_parsers.parser import FormatParser
from ..generation.tool_parsers.reply_format import Thinking
from ..model_info.checkpoint import Checkpoint, Head, classes_for, is_generating
from ..model_info.sentence_config import saved_as
from ..params import GenerationParams
from ..preprocess.chat_template import Message
from ..preprocess.prompts import Content, Prompt, Renderer
from ..preprocess.tokenizer import require_text
from ..preprocess.truncation import CHARACTERS_PER_TOKEN, TOO_LONG
from ..services.output_processor import OutputProcessor, Result, Row
from ..services.services import Services
from .columns import CHOICE_COLUMNS, Inputs, check_temperature
from .examples import example_turns
from .labels import Labels
from .text import TextTask
from .typed_columns import check_property_names, shape_of

_SAMPLING_COLUMNS = ("max_tokens", "temperature", "top_p", "seed", "stop")


class TextGeneration(TextTask[GenerationParams]):
    name = "text-generation"
    head = Head.GENERATE
    Params = GenerationParams
    columns = Inputs(("prompt",), ("system", *_SAMPLING_COLUMNS, "adapter"))
    example: ClassVar[Row] = {"prompt": "Hi", "max_tokens": 2}
    main_output = "text"
    streams = True
    span_type = "LLM"
    check = staticmethod(require_language_model)

    def __init__(self, services: Services, model_name: str) -> None:
        super().__init__(services, model_name)
        self._generator = services.generator
        self._scorer = ChoiceScorer(services.config.checkpoint, self._generator)

    @classmethod
    def suits(cls, checkpoint: Checkpoint) -> bool:
        if saved_as(checkpoint):  # a language model that was made into an embedder or a ranker
            return False
        kind = checkpoint.config.model_type
        only_causal = kind in classes_for("CAUSAL_LM") and kind not in classes_for("MASKED_LM")
        return is_generating(checkpoint.architecture) if checkpoint.architecture else only_causal

    @classmethod
    def inputs(cls, params: GenerationParams) -> Inputs:
        """Choices are not sampled. To a model with no adapters, `adapter` is ordinary data."""
        inputs = super().inputs(params)
        inputs = inputs.without("adapter") if params.adapter is None else inputs
        return inputs.without(*_SAMPLING_COLUMNS) if params.choices else inputs

    @classmethod
    def outputs(cls, params: GenerationParams) -> pa.Schema:
        if len(given := params.constraints) > 1:
            raise InputError(
                f"`{given[0]}` cannot be combined with `{given[1]}`. Leave one out or, if it was "
                "logged, give it empty."
            )
        fields = [("text", pa.string())]
        if params.chat_template_kwargs is not None:
            fields.append(("reasoning", pa.string()))
        if params.choices:
            fields += CHOICE_COLUMNS
        if params.schema:
            fields += shape_of(params.schema).fields
        if params.logprobs:
            fields.append(("logprob", pa.float64()))
        counts = [("prompt_tokens", pa.int64()), ("completion_tokens", pa.int64())]
        return pa.schema([*fields, ("finish_reason", pa.string()), *counts])

    @classmethod
    def result_schema(cls, params: GenerationParams, truncation: str | None) -> pa.Schema:
        schema = super().result_schema(params, truncation)
        if params.schema:
            check_property_names(params.schema, schema.names)
        return schema

    def check_params(self, params: GenerationParams) -> None:
        if params.constraints:  # which may clash with one another, or with a column's name
            self.result_schema(params, self.services.config.settings.truncation)
        for name in set(params.option_columns or ()) - set(self.options()):
            raise InputError(f"`option_columns` has {name!r}, which is none of {self.options()}.")
        self._generator.check_params(params)
        if params.temperature is None and params.filters and not params.choices:
            raise InputError(
                f"`{params.filters[0]}` applies only to sampling, and without a `temperature` this "
                "task is greedy. Give the param `temperature`: above 0 to sample, or 0."
            )
        why = "raw=True skips it" if params.raw else "this model has none"
        if params.chat_template_kwargs is not None and not self._uses_template(params):
            raise InputError(f"`chat_template_kwargs` needs a chat template, and {why}.")
        self._variables(params)
        if params.system is not None and not self._uses_template(params):
            raise InputError(
                f"`system` needs a chat template, and {why}. Put the text in `prompt`."
            )
        if params.examples and not self._uses_template(params):
            raise InputError(
                f"`examples` need a chat template, and {why}. Write them into the `template`."
            )
        self._examples(params)
        if grammar := _grammar(params):
            if params.ignore_eos or params.stop:
                name = params.constraints[0]
                raise InputError(f"`{name}` cannot be combined with `stop` or `ignore_eos`.")
            self._generator.grammars.constraint(grammar)
        check_search(params)
        if params.choices:
            self._scorer.choices(params, templated=self._uses_template(params))

    def labels(self, params: GenerationParams) -> Labels | None:
        return Labels(params.choices) if params.choices else None

    def begin(self, row: Row, params: GenerationParams, *, stream: bool = False) -> OutputProcessor:
        text = self.content(row)
        check_temperature(row)
        names = (name for name in self.columns.optional if name not in self.columns.media)
        # A spreadsheet cannot tell an empty cell from a null one.
        params = params.override({n: row[n] for n in names if row.get(n, "") != ""})
        self.check_params(params)
        if params.choices:
            return self._choose(text, params, stream=stream)
        prompt = self._prompt(self._generator.renderer, text, params)
        parted, logprob = params.chat_template_kwargs is not None, bool(params.logprobs)
        parsed = parted or (prompt.templated and self._generator.format.needs_parsing)
        thinking = self._generator.thinking(prompt) if parsed else None
        options = JobOptions(
            deltas=stream or logprob,
            logprobs=0 if logprob else None,
            grammar=_grammar(params),
            thinking=thinking,
        )
        (job,) = self._generator.jobs([prompt], params, options)
        return _Written(job, prompt, params, partial(self._read, params), stream, thinking)

    def content(self, row: Row) -> Content:
        return require_text(row.get("prompt"), "prompt")

    def _choose(self, text: Content, params: GenerationParams, *, stream: bool) -> OutputProcessor:
        choices = self._scorer.choices(params, templated=self._uses_template(params))
        calibration = self.calibration_for(params)
        scoring = {"max_tokens": choices.longest + 1, "num_beams": 1, "temperature": 0.0}
        params = params.model_copy(update=scoring)
        prompt = self._prompt(self._scorer.renderer, text, params)
        if self._generator.thinking(prompt).opened:
            raise InputError(
                "`choices` cannot follow reasoning, and this model's prompt opens it. Use a "
                "`schema` with an `enum`, and `chat_template_kwargs`."
            )
        (job,) = self._generator.jobs([prompt], params, JobOptions(deltas=bool(params.logprobs)))
        columns: Columns = {}
        calibrate = calibration.apply if calibration else None
        job = self._scorer.with_search(job, choices, columns, calibrate)
        return _Chosen(job, prompt, params, lambda _: dict(columns), stream)

    def _prompt(self, renderer: Renderer, text: Content, params: GenerationParams) -> Prompt:
        if not self._uses_template(params):
            return renderer.raw(text, params.max_tokens)
        turns = [{"role": "user", "content": text}]
        if params.system is not None:
            system = require_text(params.system, "system", allow_blank=True)
            turns.insert(0, {"role": "system", "content": system})
        examples = self._examples(params)  # which, as a form adds them, are never truncated
        return renderer.chat(
            turns,
            params.max_tokens,
            lambda turns: [[*turns[:-1], *examples, turns[-1]]],
            **self._variables(params),
        )

    def _examples(self, params: GenerationParams) -> list[Message]:
        if not params.examples:
            return []
        turns = example_turns(params.examples, params.template, tuple(params.choices or ()))
        context = self._generator.renderer.max_context
        if sum(len(turn["content"]) for turn in turns) > context * CHARACTERS_PER_TOKEN:
            raise TooLongError(f"{TOO_LONG} The `examples` alone exceed max_context={context}.")
        return turns

    def _variables(self, params: GenerationParams) -> dict[str, Any]:
        """For the chat template. A choice is the whole reply, so it has no reasoning before it."""
        given = self._generator.template_options(params.chat_template_kwargs)
        off = self._generator.without_thinking if params.choices else {}
        for name in filter(given.get, off):
            raise InputError(
                f"`choices` cannot be combined with `{name}` in `chat_template_kwargs`."
            )
        return off | given

    def _read(self, params: GenerationParams, text: str) -> Result | None:
        if params.regex:
            whole = self._generator.grammars.accepts(regex_grammar(params.regex), text)
            return {} if whole else None
        return shape_of(params.schema).columns(text) if params.schema else {}

    def _uses_template(self, params: GenerationParams) -> bool:
        return bool(self._generator.renderer.tokenizer.chat_template) and not params.raw


def _grammar(params: GenerationParams) -> str | None:
    if params.json_schema is not None:
        return schema_grammar(params.json_schema)
    if params.regex:
        return regex_grammar(params.regex)
    return columns_grammar(params.schema) if params.schema else None


class _Written(OutputProcessor):
    """The row that is made of what the model writes."""

    def __init__(
        self,
        job: Job,
        prompt: Prompt,
        params: GenerationParams,
        read: Callable[[str], Result | None],
        stream: bool,
        thinking: Thinking | None = None,
    ) -> None:
        """`read` gives the columns that a param adds, or None for a text that is not whole. With
        `thinking`, the reasoning is taken out of the text."""
        super().__init__([job], truncated=prompt.truncated)
        self._read, self._stream = read, stream
        self._logprob = 0.0 if params.logprobs else None
        self._parser = FormatParser(thinking, {}) if thinking else None
        self._shows_reasoning = bool(thinking) and params.chat_template_kwargs is not None
        self._reasoning: list[str] = []
        self._answer: list[str] = []
        self._length = 0  # of the text so far

    def feed(self, key: int, event: Delta | Finished) -> list[Result]:
        super().feed(key, event)
        if isinstance(event, Delta) and self._logprob is not None:
            self._logprob += event.token.logprob or 0
        reasoning, text = self._split(event)
        if not self._stream:
            return []
        chunks: list[Result] = [{"text": text, "finish_reason": None}] if text else []
        if self.done:
            chunks.append(self.result() | {"text": ""})
        if not self._shows_reasoning:
            return chunks
        first: Result = {"text": "", "reasoning": reasoning, "finish_reason": None}
        chunks = [chunk | {"reasoning": ""} for chunk in chunks]
        return [first, *chunks] if reasoning else chunks

    def _split(self, event: Delta | Finished) -> tuple[str, str]:
        """What an event adds to the reasoning and to the answer."""
        if self._parser is None:
            return "", event.text if isinstance(event, Delta) else ""
        text = event.text if isinstance(event, Delta) else event.value[self._length :]
        self._length += len(text)
        found = self._parser.push(text, last=self.done)
        self._reasoning.append("".join(each.text for each in found if each.kind == "reasoning"))
        self._answer.append("".join(each.text for each in found if each.kind == "content"))
        return self._reasoning[-1], self._answer[-1]

    def result(self) -> Result:
        (end,) = self.finished
        text = "".join(self._answer) if self._parser else end.value
        if (added := self._read(text)) is None:
            raise CutShortError(
                f"The reply was cut short after {end.completion_tokens} tokens, before it had the "
                f"form that was asked for. Raise `max_tokens`. It ended with {text[-60:]!r}."
            )
        return {
            "text": text,
            **added,
            **({} if self._logprob is None else {"logprob": self._logprob}),
            "finish_reason": end.reason,
            "prompt_tokens": end.prompt_tokens,
            "completion_tokens": end.completion_tokens,
            **({"reasoning": "".join(self._reasoning) or None} if self._shows_reasoning else {}),
        }


class _Chosen(_Written):
    """Its text is the choice as it was given, which decoding its tokens might not give back."""

    def _split(self, event: Delta | Finished) -> tuple[str, str]:
        return "", str(self.result()["text"]) if self.done and self._stream else ""
