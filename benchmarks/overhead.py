"""What Python and HTTP add to embedding short sentences with MiniLM."""

import time
from functools import partial
from typing import Any

from tests.support.servers import server

from . import encoders
from .harness import Probed, Run, Times, loaded, ratio, times_table
from .precisions import wide_dtype
from .serving import load_test
from .stock_encoders import Encoder
from .workloads import MINILM_L12, distinct_sentences

_CALLERS = 16
_FRAME, _OUTSIDE, _HTTP = "a frame", "of which outside the kernels", f"{_CALLERS} callers over HTTP"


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
    texts = distinct_sentences(bench.sentences, 1000)
    bodies, times = (
        [{"input": text} for text in texts],
        Times({_FRAME: [], _OUTSIDE: [], _HTTP: []}),
    )
    with (
        loaded({_FRAME: partial(_load, dtype)}, texts) as field,
        server("stoker", "serve", MINILM_L12, STOKER_DTYPE=dtype) as running,
    ):
        call = partial(load_test, running.url, "/v1/embeddings", clients=_CALLERS)
        call(bodies[: 4 * _CALLERS])
        for _ in range(bench.rounds):
            (seconds,) = field.race([texts])[_FRAME]
            times[_FRAME].append(seconds)
            times[_OUTSIDE].append(seconds - field.outputs(_FRAME, None))
            times[_HTTP].append(call(bodies)[0])
    return times


def run(bench: Run) -> None:
    """The targets are for the default, float32. In bfloat16 the same costs weigh more."""
    results = {dtype: _measure(bench, dtype) for dtype in dict.fromkeys(["float32", wide_dtype()])}
    times_table({f"1,000 sentences in {dtype}": times for dtype, times in results.items()})
    for dtype, times in results.items():
        share, rate = (
            100 * ratio(times[_OUTSIDE], times[_FRAME]),
            ratio(times[_FRAME], times[_HTTP]),
        )
        if dtype == "float32":
            bench.target("per cent of a frame outside the kernels", share, 0, 10)
            bench.target(f"the rate of {_HTTP}, over a frame's", rate, 0.75)
        else:
            print(f"- the same two in {dtype}: {share:.4g} and {rate:.4g}")
