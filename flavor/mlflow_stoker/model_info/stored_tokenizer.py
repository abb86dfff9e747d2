"""A logged model's tokenizer, as its own class built it at logging, for the plain class to run.

transformers rebuilds a tokenizer's pipeline in code that is particular to its class, so a
checkpoint's tokenizer.json may not be what runs.
"""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, get_args

from pydantic import ConfigDict, JsonValue, TypeAdapter, with_config
from tokenizers import Tokenizer
from tokenizers.models import Unigram
from typing_extensions import TypedDict

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_SAMPLE = " Ünï  côde ﬁ①, it's 12345!\n\t日本語 😀 "  # where tokenizers are most likely to differ
_File = Literal["tokenizer.json", "compiled/tokenizer.json"]


@with_config(ConfigDict(extra="forbid"))  # some of the class's other arguments name files
class _Options(TypedDict, total=False):
    """Attributes that are also arguments of the plain class."""

    add_prefix_space: bool | None
    chat_control_tokens: list[str] | None
    chat_template: str | dict[str, str] | None
    clean_up_tokenization_spaces: bool
    clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output: bool
    extra_special_tokens: list[str]
    model_input_names: list[str]
    model_max_length: int | float
    padding_side: Literal["left", "right"]
    response_template: dict[str, JsonValue] | None
    sanitize_control_tokens: bool
    split_special_tokens: bool
    truncation_side: Literal["left", "right"]


class BareTokenizer(NamedTuple):
    """All that an encoder's input needs of a tokenizer. It takes no import of transformers."""

    backend_tokenizer: Tokenizer
    all_special_ids: list[int]
    model_input_names: list[str]
    split_special_tokens: bool
    truncation_side: str


@dataclass(frozen=True)
class TokenizerFacts:
    file: _File
    options: _Options
    special_tokens: dict[str, str]

    def open(self, folder: Path) -> "PreTrainedTokenizerBase":
        from transformers import PreTrainedTokenizerFast as Plain

        usual, special = Plain.SPECIAL_TOKENS_ATTRIBUTES, self.special_tokens
        tokenizer = Plain(
            tokenizer_file=str(folder / self.file),
            model_specific_special_tokens={n: t for n, t in special.items() if n not in usual},
            **{name: special.get(name) for name in usual},
            **self.options,
        )
        _read_exact_scores(tokenizer.backend_tokenizer, folder / self.file)
        return tokenizer

    def open_bare(self, folder: Path) -> BareTokenizer:
        _read_exact_scores(
            backend := Tokenizer.from_file(str(folder / self.file)), folder / self.file
        )
        special = (*self.special_tokens.values(), *self.options["extra_special_tokens"])
        return BareTokenizer(
            backend,
            [id for id in map(backend.token_to_id, dict.fromkeys(special)) if id is not None],
            self.options["model_input_names"],
            self.options["split_special_tokens"],
            self.options["truncation_side"],
        )


def _read_exact_scores(backend: Tokenizer, file: Path) -> None:
    """The library's own reader may miss a score's last bit, which decides between ties."""
    if isinstance(backend.model, Unigram):
        model = json.loads(file.read_bytes())["model"]
        scored = list(map(tuple, model["vocab"]))
        backend.model = Unigram(scored, model["unk_id"], model.get("byte_fallback", False))


def store_tokenizer(tokenizer: "PreTrainedTokenizerBase", folder: Path) -> TokenizerFacts | None:
    """Writes its pipeline, unless the checkpoint's own file holds the same. None if the plain class
    would not behave as it does."""
    own, rebuilt = get_args(_File)
    with suppress(Exception):  # such a tokenizer is opened by its own class
        if not _has_own_behaviour(tokenizer):
            options = TypeAdapter(_Options).validate_python(_read_options(tokenizer))
            pipeline, results = _read_pipeline(tokenizer), _describe(tokenizer)
            for file in (own, rebuilt) if (folder / own).is_file() else (rebuilt,):
                if file == rebuilt:
                    tokenizer.backend_tokenizer.save(str(folder / file), pretty=False)
                facts = TokenizerFacts(file, options, tokenizer.special_tokens_map)
                same = _read_pipeline(facts.open_bare(folder)) == pipeline
                if same and _describe(facts.open(folder)) == results:
                    return facts
    (folder / rebuilt).unlink(missing_ok=True)
    return None


def _has_own_behaviour(tokenizer: "PreTrainedTokenizerBase") -> bool:
    """Whether it replaces a method of the plain class, or of its backend."""
    from transformers import PreTrainedTokenizerFast as Plain

    kinds = [kind for kind in type(tokenizer).__mro__ if kind not in Plain.__mro__]
    code = {
        name
        for each in (tokenizer, *kinds)
        for name, value in vars(each).items()
        if callable(value) or hasattr(value, "__get__")
    }
    replaced = (code & {*dir(Plain)}) - {"__init__", "model"}  # these only build the pipeline
    return bool(replaced or getattr(tokenizer.backend_tokenizer, "__dict__", None))


def _read_options(tokenizer: "PreTrainedTokenizerBase") -> dict[str, Any]:
    return {n: getattr(tokenizer, n) for n in _Options.__annotations__ if hasattr(tokenizer, n)}


def _read_pipeline(tokenizer: "PreTrainedTokenizerBase | BareTokenizer") -> tuple[object, ...]:
    """Without its padding and truncation, which each call sets anew."""
    pipeline = json.loads(tokenizer.backend_tokenizer.to_str()) | {"padding": 0, "truncation": 0}
    return pipeline, set(tokenizer.all_special_ids)


def _describe(tokenizer: "PreTrainedTokenizerBase") -> tuple[object, ...]:
    declared = _read_options(tokenizer), tokenizer.special_tokens_map
    return _read_pipeline(tokenizer), declared, probe_tokenizer(tokenizer)


def probe_tokenizer(tokenizer: "PreTrainedTokenizerBase") -> tuple[object, ...]:
    ids = []
    with suppress(Exception):  # what `tokenizers` raises if a vocabulary has no unknown token
        ids = tokenizer(_SAMPLE, _SAMPLE, verbose=False)["input_ids"]
    special = (tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token)
    return ids, tokenizer.decode(ids), len(tokenizer), special, tokenizer.chat_template
