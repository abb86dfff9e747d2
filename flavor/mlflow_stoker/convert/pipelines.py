"""Objects that answer as transformers' pipelines do, and compute on our engine.

MLflow's own wrappers go around them, so its reading of inputs and shaping of replies is not copied
here. The wrappers tell pipelines apart by their classes, and use only a few keys of each result.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import transformers

from ..api.model import Model
from ..api.scorer import Scorer
from ..errors import InputError
from ..logs import logger
from ..model_info.checkpoint import Checkpoint
from ..tasks.answers import QuestionAnswering
from ..tasks.classify import TextClassification
from ..tasks.embed import FeatureExtraction, TokenEmbedding
from ..tasks.encoding import EncoderTask
from ..tasks.entities import TokenClassification
from ..tasks.masks import FillMask
from ..tasks.task import Task
from ..tasks.unsupported import our_name
from ..tasks.zero_shot import ZeroShotClassification
from .continuation import Continuation
from .interface import SENTENCES, Options, PipelineInterface, format_options, translate_options

Texts = str | list[Any]
_WRAPPERS_OWN = ("include_prompt", "collapse_whitespace")  # options that no pipeline sees


class EnginePipeline:
    kind: ClassVar[type[Task]]
    truncates: ClassVar[bool] = False  # its pipeline did, where our task reads windows
    _answer: ClassVar[Callable[..., object]]  # it names the options that it applies itself

    def __init__(self, scorer: Scorer, interface: PipelineInterface) -> None:
        self.task, self._defaults = interface.pipeline, interface.defaults
        self.tokenizer = scorer.engine_config.checkpoint.tokenizer
        task = self.kind(scorer.task.services, scorer.task.model_name)
        if isinstance(task, EncoderTask):
            task.takes_blanks = True
        settings = scorer.settings.model_copy(update={"on_error": "raise"})
        self._scorer = Scorer(scorer.engines, task, task.Params(), settings, scorer.identity)

    @classmethod
    def refused_options(
        cls, interface: PipelineInterface, checkpoint: Checkpoint, context: int | None
    ) -> Options:
        """Those of the model's logged options that would fail every call."""
        applied = {*inspect.signature(cls._answer).parameters, *_WRAPPERS_OWN}
        logged = _apply_defaults(interface.defaults, interface.options)
        options = {name: value for name, value in logged.items() if name not in applied}
        return translate_options(options, cls.kind, checkpoint, context)[1]

    def __call__(self, *inputs: Any, **options: Any) -> object:
        return self._answer(*inputs, **_apply_defaults(self._defaults, options))

    def _params(self, options: Options) -> dict[str, Any]:
        checkpoint, context = self._scorer.engine_config.checkpoint, self._scorer.plan.max_context
        params, others = translate_options(options, self.kind, checkpoint, context)
        if others:
            raise InputError(
                f"A converted model cannot obey {format_options(others)}. Leave that out."
            )
        return params

    def _score(self, rows: Texts, options: Options) -> pd.DataFrame:
        """As in a pipeline, one bad row fails the call."""
        return Model(self._scorer).predict(_as_list(rows), self._params(options))


def _apply_defaults(defaults: Options, options: Options) -> dict[str, Any]:
    given = {name: value for name, value in options.items() if value is not None}
    return {**options, **defaults, **given}


def _as_list(texts: Any) -> list[Any]:
    return [texts] if isinstance(texts, str | dict) else list(texts)


def _match_shape(texts: Texts, results: Sequence[object]) -> object:
    return results[0] if isinstance(texts, str) else results


class _Generator(EnginePipeline, transformers.TextGenerationPipeline):
    """It also stands in for the pipelines of seq2seq models, whose replies have the same shape."""

    kind = Continuation
    framework = "pt"  # which an old MLflow reads, to count tokens

    def _answer(
        self,
        texts: Texts,
        prefix: str | None = None,
        max_length: int | None = None,
        return_full_text: bool | None = None,
        return_tensors: bool = False,
        clean_up_tokenization_spaces: bool | None = None,
        skip_special_tokens: bool = True,
        **options: Any,
    ) -> object:
        limit = None if options.get("max_new_tokens") else max_length
        rows = [{"prompt": (prefix or "") + text, "max_length": limit} for text in _as_list(texts)]
        found = self._score(rows, options)
        echoes = return_full_text is not False and self.task == "text-generation"
        results = []
        for text, prompt, reply in zip(_as_list(texts), found.prompt_ids, found.ids, strict=True):
            written = self.tokenizer.decode(
                reply,
                skip_special_tokens=skip_special_tokens,
                clean_up_tokenization_spaces=clean_up_tokenization_spaces,
            )
            whole = {"generated_token_ids": [*prompt, *reply]}
            results.append(
                [whole if return_tensors else {"generated_text": text * echoes + written}]
            )
        return _match_shape(texts, results)


class _Classifier(EnginePipeline, transformers.TextClassificationPipeline):
    kind = TextClassification

    def _answer(self, texts: Texts, **options: Any) -> object:
        if "top_k" not in options:
            best = self._score(texts, options)
            return [{"label": row.label, "score": row.score} for row in best.itertuples()]
        count = options["top_k"] or self._scorer.engine_config.checkpoint.config.num_labels
        results = [
            [{"label": a, "score": b} for a, b in zip(row.labels, row.scores, strict=True)]
            for row in self._score(texts, options | {"top_k": count}).itertuples()
        ]
        return _match_shape(texts, results)


class _Tagger(EnginePipeline, transformers.TokenClassificationPipeline):
    kind = TokenClassification
    truncates = True

    def _answer(self, texts: Texts, **options: Any) -> object:
        strategy = options.get("aggregation_strategy") or "none"
        found = self._score(texts, options | {"aggregation_strategy": strategy}).entities
        # MLflow fails on a row with no entities. This makes an empty reply of it.
        labels = ([entity["label"] for entity in entities] or [""] for entities in found)
        return _match_shape(texts, [[{"entity": label} for label in own] for own in labels])


class _ZeroShot(EnginePipeline, transformers.ZeroShotClassificationPipeline):
    kind = ZeroShotClassification
    truncates = True

    def _answer(self, sequences: Texts, **options: Any) -> object:
        found, results = self._score(sequences, options), []
        choices = self._params(options)["choices"]
        for text, scores in zip(_as_list(sequences), found.scores, strict=True):
            order = np.argsort(scores)[::-1]
            ranked = {"labels": [choices[i] for i in order], "scores": [scores[i] for i in order]}
            results.append({"sequence": text, **ranked})
        return results


class _Answerer(EnginePipeline):
    """transformers no longer has its class, so MLflow knows it by its `task`."""

    kind = QuestionAnswering

    def _answer(self, question: Texts, context: Texts | None = None, **options: Any) -> object:
        rows = _as_list(question)  # an old MLflow passes a dict for each row, and no `context`
        if context is not None:
            pairs = zip(rows, _as_list(context), strict=True)
            rows = [{"question": asked, "context": text} for asked, text in pairs]
        return [{"answer": answer} for answer in self._score(rows, options).answer]


class _MaskFiller(EnginePipeline, transformers.FillMaskPipeline):
    kind = FillMask

    def _answer(self, texts: Texts, **options: Any) -> object:
        results = [[{"token_str": token}] for token in self._score(texts, options).token]
        return results[0] if len(results) == 1 else results


class _Extractor(EnginePipeline, transformers.FeatureExtractionPipeline):
    kind: ClassVar[type[Task]] = TokenEmbedding

    def _answer(self, texts: Texts, **options: Any) -> object:
        if len(rows := _as_list(texts)) > 1:
            logger.warning(
                "As in `mlflow.transformers`, only the first of these %d rows is answered. Convert "
                "the model without `compatible` to get an embedding for each.",
                len(rows),
            )
        states = self._score(rows[:1], options).embeddings[0]
        return _match_shape(texts, [[np.array(states, np.float64)]])


class _FirstTokens(EnginePipeline, transformers.FeatureExtractionPipeline):
    """For `llm/v1/embeddings`, whose checkpoint is converted to pool the first token."""

    kind = FeatureExtraction

    def _answer(self, texts: Texts, return_tensors: bool = True, **options: Any) -> object:
        return [[[vector]] for vector in self._score(texts, options).embedding]


class _Sentences(EnginePipeline):
    kind = FeatureExtraction

    def _answer(
        self,
        texts: Texts,
        truncate_dim: int | None = None,
        normalize_embeddings: bool = False,
        **options: Any,
    ) -> object:
        vectors = [vector[:truncate_dim] for vector in self._score(texts, options).embedding]
        if normalize_embeddings:
            vectors = [vector / max(np.linalg.norm(vector), 1e-12) for vector in vectors]
        return np.array(_match_shape(texts, vectors))

    encode = _answer


_PIPELINES: dict[str, type[EnginePipeline]] = {
    "text-generation": _Generator,
    "text-classification": _Classifier,
    "token-classification": _Tagger,
    "zero-shot-classification": _ZeroShot,
    "question-answering": _Answerer,
    "fill-mask": _MaskFiller,
    "feature-extraction": _Extractor,
    SENTENCES: _Sentences,
}


def pipeline_for(interface: PipelineInterface) -> type[EnginePipeline] | None:
    if interface.pipeline == "conversational":  # it kept one conversation for all its callers
        return None
    found = _PIPELINES.get(our_name(interface.pipeline))
    return _FirstTokens if found is _Extractor and interface.inference_task else found
