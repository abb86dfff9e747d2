"""CTranslate2 in float32 and int8: it has no 16 bits on a CPU.

All the rows of a call must ask for as many tokens.
"""

import os
from collections.abc import Callable
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from .harness import Contender, Probed, Run, remembering
from .precisions import bits_of
from .workloads import Rows, spoken_sentences


def _convert(path: Path, name: str, kind: str) -> None:
    from ctranslate2.converters import TransformersConverter

    TransformersConverter(name).convert(str(path), quantization=kind)


def generator(name: str, path: Path) -> Probed:
    from ctranslate2 import Generator
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_pretrained(name)
    model = Generator(str(path), intra_threads=os.cpu_count())

    def generate(rows: Rows) -> int:
        (length,) = {row["max_tokens"] for row in rows}
        prompts = [tokenizer.encode(row["prompt"]).tokens for row in rows]
        results = model.generate_batch(
            prompts, max_length=length, min_length=length, include_prompt_in_result=False
        )
        outputs = [result.sequences_ids[0] for result in results]
        tokenizer.decode_batch(outputs)  # the others give text, so it must too
        return sum(map(len, outputs))

    return Probed(generate, lambda tokens: np.array(model.forward_batch([tokens]))[0])


def translator(name: str, path: Path) -> Probed:
    """Its outputs are the texts, and their tokens in all."""
    from ctranslate2 import Translator
    from tokenizers import Tokenizer
    from transformers import GenerationConfig

    tokenizer = Tokenizer.from_pretrained(name)
    model = Translator(str(path), intra_threads=os.cpu_count())
    unrepeated = GenerationConfig.from_pretrained(name).no_repeat_ngram_size or 0

    def generate(work: Any) -> tuple[list[str], int]:
        lengths = dict.fromkeys(("max_decoding_length", "min_decoding_length"), work.tokens)
        sources = [each.tokens for each in tokenizer.encode_batch(work.texts)]
        results = model.translate_batch(
            sources, beam_size=work.beams, no_repeat_ngram_size=unrepeated, **lengths
        )
        outputs = [[tokenizer.token_to_id(t) or 0 for t in each.hypotheses[0]] for each in results]
        return tokenizer.decode_batch(outputs), sum(map(len, outputs))

    return remembering(generate, itemgetter(1))


def whisper(name: str, path: Path) -> Probed:
    """With five beams, in one batch. It detects each clip's language from the encoder's output."""
    import ctranslate2
    from transformers import WhisperProcessor

    processor, recording = WhisperProcessor.from_pretrained(name), spoken_sentences()
    model = ctranslate2.models.Whisper(str(path), intra_threads=os.cpu_count())

    def transcribe(numbers: list[int]) -> list[str]:
        clips = [*recording[numbers]]
        features = processor(clips, sampling_rate=16_000).input_features
        encoded = model.encode(ctranslate2.StorageView.from_array(np.ascontiguousarray(features)))
        prompts = [
            ["<|startoftranscript|>", languages[0][0], "<|transcribe|>", "<|notimestamps|>"]
            for languages in model.detect_language(encoded)
        ]
        results = model.generate(encoded, prompts, beam_size=5)
        tokens = [result.sequences_ids[0] for result in results]
        return processor.batch_decode(tokens, skip_special_tokens=True)

    return remembering(transcribe)


def at_each_precision(
    bench: Run, name: str, load: Callable[[str, Path], Any]
) -> dict[str, Contender]:
    """Each of its two types that one of the run's precisions can meet."""
    kinds = ["float32"] * any(bits_of(own) > 8 for own in bench.precisions)
    kinds += ["int8"] * any(bits_of(own) <= 8 for own in bench.precisions)
    return {
        f"CTranslate2, {kind}": partial(
            load, name, bench.cached(f"{name}-ctranslate2", _convert, name, kind)
        )
        for kind in kinds
    }
