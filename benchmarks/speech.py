"""Whisper on short clips with five beams, beside CTranslate2."""

import json
from pathlib import Path
from typing import Any

from . import contenders, ctranslate2_peer
from .harness import Contender, Probed, Run, loaded, remembering
from .precisions import judge, ours_at_each_precision
from .word_errors import word_error_rate
from .workloads import spoken_sentences

_WHISPER, _CLIPS = "openai/whisper-base", [12, 13, 14, 15]
_WORK = f"{len(_CLIPS)} clips, 5 beams"


def _stoker(**settings: Any) -> Probed:
    import pandas as pd

    model, recording = contenders.load(_WHISPER, prefix_cache=False, **settings), spoken_sentences()
    return remembering(
        lambda numbers: model.predict(pd.DataFrame({"audio": [*recording[numbers]]})).text.tolist()
    )


def _write_exact(path: Path, name: str, numbers: list[int]) -> None:
    import transformers

    pipeline = transformers.pipeline("automatic-speech-recognition", name, dtype="float32")
    path.write_text(json.dumps([pipeline(clip)["text"] for clip in spoken_sentences()[numbers]]))


def _exact(bench: Run) -> list[str]:
    path = bench.cached(f"{_WHISPER}-texts.json", _write_exact, _WHISPER, _CLIPS)
    return json.loads(path.read_text())


def _peers(bench: Run) -> dict[str, Contender]:
    return ctranslate2_peer.at_each_precision(bench, _WHISPER, ctranslate2_peer.whisper)


def prepare(bench: Run) -> None:
    _peers(bench)
    _exact(bench)


def run(bench: Run) -> None:
    field_of, exact = ours_at_each_precision(bench, _stoker) | _peers(bench), _exact(bench)
    with loaded(field_of, [0]) as field:
        times = field.race([_CLIPS] * bench.rounds)
        losses = {n: f"WER {word_error_rate(exact, field.outputs(n, _CLIPS)):.0%}" for n in times}
    judge(bench, _WHISPER, {_WORK: times}, losses, {_WORK: {"bfloat16": 3, "int8": 2}})
