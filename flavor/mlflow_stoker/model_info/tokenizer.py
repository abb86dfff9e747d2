"""Repairs to a checkpoint's tokenizer, as it is read."""

from __future__ import annotations

import re
import string
from typing import TYPE_CHECKING, Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE, Model, Unigram
from tokenizers.processors import TemplateProcessing

from ..errors import CheckpointError

if TYPE_CHECKING:
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]
    from transformers import PreTrainedTokenizerBase

_MARK = "Qz7mark"  # text that no template has of its own
_LANGUAGE = re.compile(r"__[a-z]{2,3}__|[a-z]{2,3}_[A-Za-z]{2,4}")
_INTO_PARTS = """\
{% set parted = namespace(turns=[]) %}
{% for turn in messages %}
{% set parts = [{"type": "text", "text": turn.content}] %}
{% set turn = dict(turn, content=parts) if turn.content is string else turn %}
{% set parted.turns = parted.turns + [turn] %}
{% endfor %}
{% set messages = parted.turns %}
"""
_UNIGRAM, _BPE, _PLAIN_PIECE = 1, 2, 1  # in SentencePiece's enums
_UNLIKELY = -1e3  # so that of the target language's pieces only single characters are ever read


def adopt_template(tokenizer: PreTrainedTokenizerBase, processors: str | None) -> None:
    """Gives the tokenizer a chat template that takes plain text. A processor's may take only
    lists of parts, and then leaves a string out of the prompt without a word."""
    template = tokenizer.chat_template = processors or tokenizer.chat_template
    parts = [{"type": "text", "text": _MARK}]
    if isinstance(template, str) and not _shows(tokenizer, _MARK) and _shows(tokenizer, parts):
        tokenizer.chat_template = _INTO_PARTS + template


def _shows(tokenizer: PreTrainedTokenizerBase, content: object) -> bool:
    try:
        turns = [{"role": "user", "content": content}]
        return _MARK in tokenizer.apply_chat_template(turns, tokenize=False)
    except Exception:  # a template can raise anything
        return False


def convert_marian(slow: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
    """transformers has no version of Marian's tokenizer in `tokenizers`. A SentencePiece model of
    the source language splits the text, and a vocabulary of both languages numbers the pieces."""
    source = _read_pieces(slow, slow.spm_source, _UNIGRAM)
    if slow.separate_vocabs:
        raise _refusal(slow)
    scores = {piece.piece: piece.score for piece in source.pieces if piece.type == _PLAIN_PIECE}
    pieces = (slow.decoder.get(id, f"<unused {id}>") for id in range(max(slow.decoder) + 1))
    scored = [(piece, scores.get(piece, _UNLIKELY * len(piece) ** 2)) for piece in pieces]
    backend = _build_unigram(slow, source, scored)
    backend.add_tokens(
        [AddedToken(code, normalized=False) for code in slow.supported_language_codes]
    )
    return _wrap(slow, backend, [piece for piece in scores if piece in slow.encoder])


def convert_canonical(slow: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
    """Nor has it one of SigLIP's, which drops case and punctuation before SentencePiece."""
    source = _read_pieces(slow, slow.sp_model, _UNIGRAM)
    marks = "".join(f"\\{mark}" for mark in string.punctuation)
    before = [normalizers.Prepend(" "), *[normalizers.Lowercase()] * bool(slow.do_lower_case)]
    before += [_replace(f"[{marks}]", ""), _replace(r"[\s\x1c-\x1f\u2581]", " ")]
    after = [_replace(r"(?<= ) +| +\z", ""), _replace(" ", "\u2581")]
    backend = _build_unigram(slow, source, [(p.piece, p.score) for p in source.pieces])
    backend.normalizer = normalizers.Sequence([*before, *_charsmap(source), *after])
    # Text after a special token has no opening mark. A space shields that of the first piece.
    shield = pre_tokenizers.Metaspace(" ", "first", split=False)
    opening = pre_tokenizers.Split(Regex(r"\A[ \u2581]"), "removed")
    words = pre_tokenizers.Metaspace(prepend_scheme="never")
    backend.pre_tokenizer = pre_tokenizers.Sequence([shield, opening, words])
    backend.add_special_tokens([*slow.added_tokens_decoder.values()])
    return _wrap(slow, backend, [p.piece for p in source.pieces if p.type == _PLAIN_PIECE])


def convert_m2m100(slow: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
    """Nor of M2M100's, whose pieces merge in the order of their scores."""
    source, ids = _read_pieces(slow, slow.sp_model, _BPE), slow.encoder | slow.lang_token_to_id
    ranked = sorted(source.pieces, key=lambda piece: -piece.score)
    pieces = [p.piece for p in ranked if p.type == _PLAIN_PIECE and p.piece in ids]
    halves = ((piece[:at], piece[at:]) for piece in pieces for at in range(1, len(piece)))
    merges = [(left, right) for left, right in halves if left in ids and right in ids]
    model = BPE(ids, merges, unk_token=slow.unk_token, fuse_unk=True)
    backend = _build(slow, source, model, slow.get_lang_token(slow.src_lang))
    backend.add_special_tokens(list(slow.lang_token_to_id))
    return _wrap(slow, backend, pieces)


def language_ids(tokenizer: PreTrainedTokenizerBase) -> dict[str, int]:
    """By code, the tokens that name languages to M2M100, NLLB and mBART."""
    added = tokenizer.added_tokens_decoder.items()
    return {t.content.strip("_"): id for id, t in added if _LANGUAGE.fullmatch(t.content)}


def _read_pieces(slow: PreTrainedTokenizerBase, processor: Any, kind: int) -> ModelProto:
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    source = ModelProto.FromString(processor.serialized_model_proto())
    if source.trainer_spec.model_type != kind:
        raise _refusal(slow)
    return source


def _replace(pattern: str, text: str) -> normalizers.Normalizer:
    return normalizers.Replace(Regex(pattern), text)


def _charsmap(source: ModelProto) -> list[normalizers.Normalizer]:
    table = source.normalizer_spec.precompiled_charsmap
    return [normalizers.Precompiled(table)] if table else []


def _build_unigram(
    slow: PreTrainedTokenizerBase, source: ModelProto, scored: list[tuple[str, float]]
) -> Tokenizer:
    model = Unigram(scored, slow.unk_token_id, source.trainer_spec.byte_fallback)
    return _build(slow, source, model)


def _build(
    slow: PreTrainedTokenizerBase, source: ModelProto, model: Model, *opening: str
) -> Tokenizer:
    backend = Tokenizer(model)
    spaces = _replace(" +", " "), _replace(r"\A | \z", "")
    backend.normalizer = normalizers.Sequence([*_charsmap(source), *spaces])
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    end = slow.eos_token
    backend.post_processor = TemplateProcessing(
        single=[*opening, "$A", end],
        pair=[*opening, "$A", "$B", end],
        special_tokens=[(each, slow.convert_tokens_to_ids(each)) for each in (*opening, end)],
    )
    return backend


def _wrap(
    slow: PreTrainedTokenizerBase, backend: Tokenizer, pieces: list[str]
) -> PreTrainedTokenizerBase:
    from transformers import PreTrainedTokenizerFast

    kept = {n: getattr(slow, n) for n in ("model_max_length", "model_input_names", "padding_side")}
    fast = PreTrainedTokenizerFast(tokenizer_object=backend, **kept, **slow.special_tokens_map)
    sample = "".join(pieces[:64]).replace("\u2581", "  ")
    if fast(sample).input_ids != slow(sample).input_ids:
        raise _refusal(slow)
    return fast


def _refusal(slow: PreTrainedTokenizerBase) -> CheckpointError:
    return CheckpointError(
        f"This {type(slow).__name__} cannot be converted for the tokenizers library, which takes "
        "a unigram model and one vocabulary for both languages. Log it with `mlflow.transformers`."
    )
