"""CTranslate2's generator in int8. All the rows of a call must ask for as many tokens."""

import os
from pathlib import Path

import numpy as np

from .harness import Probed
from .workloads import Rows


def convert(path: Path, name: str) -> None:
    from ctranslate2.converters import TransformersConverter

    TransformersConverter(name).convert(str(path), quantization="int8")


def ctranslate2(name: str, path: Path) -> Probed:
    from ctranslate2 import Generator
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_pretrained(name)
    generator = Generator(str(path), compute_type="int8", intra_threads=os.cpu_count())

    def generate(rows: Rows) -> int:
        (length,) = {row["max_tokens"] for row in rows}
        prompts = [tokenizer.encode(row["prompt"]).tokens for row in rows]
        results = generator.generate_batch(
            prompts, max_length=length, min_length=length, include_prompt_in_result=False
        )
        outputs = [result.sequences_ids[0] for result in results]
        tokenizer.decode_batch(outputs)  # the others give text, so it must too
        return sum(map(len, outputs))

    return Probed(generate, lambda tokens: np.array(generator.forward_batch([tokens]))[0])
