"""What Python adds to embedding short sentences with MiniLM."""

import time
from functools import partial
from typing import Any

from . import encoders
from .harness import Probed, Run, Times, loaded, ratio, times_table
from .precisions import wide_dtype
from .stock_encoders import Encoder
from .workloads import MINILM_L12, distinct_sentences

_FRAME, _OUTSIDE = "a frame", "of which outside the kernels"


def _load(dtype: str) -> Probed:
    """Its output is the seconds that the last frame spent in the compiled library."""
    from mlflow_stoker.backends.cpu.library import Kernels

    run_kernel, spent = Kernels.run, list[float]()

    def timed(*arguments: Any, **options: Any) -> None:
        start = time.perf_counter()
        run_kernel(*arguments, **options)
        spent.append(time.perf_counter() - start)

    Kernels.run = timed  # type: ignore[method-assign]
    embed = encoders.stoker(Encoder(MINILM_L12, "feature-extraction"), dtype=dtype)

    def work(texts: list[str]) -> int:
        spent.clear()
        return embed({"text": texts})

    return Probed(work, lambda _: sum(spent))


def _measure(bench: Run, dtype: str) -> Times:
    texts, times = distinct_sentences(bench.sentences, 1000), Times({_FRAME: [], _OUTSIDE: []})
    with loaded({_FRAME: partial(_load, dtype)}, texts) as field:
        for _ in range(bench.rounds):
            (seconds,) = field.race([texts])[_FRAME]
            times[_FRAME].append(seconds)
            times[_OUTSIDE].append(seconds - field.outputs(_FRAME, None))
    return times


def run(bench: Run) -> None:
    """The target is for the default, float32. In bfloat16 the same costs weigh more."""
    results = {dtype: _measure(bench, dtype) for dtype in dict.fromkeys(["float32", wide_dtype()])}
    times_table({f"1,000 sentences in {dtype}": times for dtype, times in results.items()})
    share = 100 * ratio(results["float32"][_OUTSIDE], results["float32"][_FRAME])
    bench.target("per cent of a frame outside the kernels", share, 0, 10)
