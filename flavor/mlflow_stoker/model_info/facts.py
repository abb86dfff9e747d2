"""What transformers made of a checkpoint's config when it was logged. To read any config, it
imports its modelling code."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pydantic import PositiveInt, TypeAdapter, ValidationError
from typing_extensions import TypedDict

from .stored_tokenizer import TokenizerFacts

_Size = PositiveInt | list[PositiveInt] | None


class _Values(TypedDict, total=False):
    """The attributes that are read on the way to a plan or a first answer."""

    architectures: list[str] | None
    auto_map: dict[str, str]
    bos_token_id: int | None
    custom_pipelines: None
    embed_dim: PositiveInt
    hidden_size: PositiveInt
    id2label: dict[int, str]
    image_size: _Size
    image_token_id: int | None
    inputs_to_logits_ratio: PositiveInt
    intermediate_size: PositiveInt
    is_causal: bool
    is_encoder_decoder: bool
    label2id: dict[str, int] | None
    max_source_positions: PositiveInt
    max_target_positions: PositiveInt
    mm_tokens_per_image: PositiveInt
    model_type: str
    num_labels: PositiveInt
    num_mel_bins: PositiveInt
    patch_size: _Size
    problem_type: str | None
    vocab_size: PositiveInt


@dataclass(frozen=True)
class ConfigFacts:
    values: _Values
    absent: list[str]
    text: "ConfigFacts | None"  # if that is not the config itself
    vision: "ConfigFacts | None"

    @classmethod
    def of(cls, config: Any, *, nested: bool = False) -> "ConfigFacts":
        values, absent, adapter = _Values(), [], TypeAdapter(_Values)
        for name in (*_Values.__annotations__, "vision_config"):
            # An odd value is left out, and so is one that the config gives only layer by layer.
            with suppress(ValidationError, RuntimeError):
                if hasattr(config, name):
                    values |= adapter.validate_python({name: getattr(config, name)}, strict=True)
                else:
                    absent.append(name)
        if nested:
            return cls(values, absent, None, None)
        parts = config.get_text_config(), getattr(config, "vision_config", None)
        own = (p if p is not config and hasattr(p, "get_text_config") else None for p in parts)
        return cls(values, absent, *(part and cls.of(part, nested=True) for part in own))


class StoredConfig:
    """Answers as the config would. For an attribute that was not stored, it reads the config."""

    def __init__(self, facts: ConfigFacts, read: Callable[[], Any]) -> None:
        self._facts, self._read = facts, read
        vars(self).update(facts.values)
        if facts.vision:
            self.vision_config = StoredConfig(facts.vision, lambda: read().vision_config)

    def get_text_config(self) -> "StoredConfig":
        text = self._facts.text
        return StoredConfig(text, lambda: self._read().get_text_config()) if text else self

    def __getattr__(self, name: str) -> object:
        if name.startswith("_") or name in self._facts.absent:
            raise AttributeError(f"The checkpoint's config has no `{name}`.")
        return getattr(self._read(), name)


@dataclass(frozen=True)
class Facts:
    config: ConfigFacts
    is_dual_encoder: bool
    is_image_text: bool
    tokenizer: TokenizerFacts | None  # unless only its own class can run it
