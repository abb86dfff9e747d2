"""Text generation at each precision, beside OpenVINO GenAI, llama.cpp and CTranslate2."""

from collections.abc import Mapping
from functools import partial

from . import chart, contenders, ctranslate2_peer, divergence, llama_cpp_peer
from .divergence import GGUF_FORMS
from .gguf_file import write_gguf
from .harness import Contender, Run, Times, loaded, names_in, times_table
from .machine import decoder_floor, print_shares
from .openvino_peer import openvino_genai
from .precisions import bits_of, judge, our_name, our_settings
from .workloads import SMOL_MEDIUM, WARM_UP, Rows, passages, peer_workloads, salted

GPT2 = "openai-community/gpt2"
Targets = Mapping[str, Mapping[str, float]]  # by workload, then as `judge` takes them

_TARGETS: Targets = {
    "mixed": {"bfloat16": 1.4, "int8": 1.7, "nf4": 1.1},
    "shared": {"bfloat16": 2.2, "int8": 2.7, "nf4": 1.1},
    "single": {"bfloat16": 1.2, "int8": 1.8, "nf4": 1.1},
    "rag": {"bfloat16": 1.2, "int8": 1.3, "nf4": 1.1},
}
_GPT2_TARGETS: Targets = {"24 rows": {"int8": 2.5}}


def gguf_peers(bench: Run, model: str) -> dict[str, Contender]:
    server, peers = llama_cpp_peer.build(bench.cache / "llama.cpp"), dict[str, Contender]()
    for form in (GGUF_FORMS[precision] for precision in bench.precisions):
        file = bench.cached(f"{model}-{form}.gguf", write_gguf, model, form)
        peers[f"OpenVINO GenAI, {form}"] = partial(openvino_genai, model, file)
        peers[f"llama.cpp, {form}"] = partial(llama_cpp_peer.llama_cpp, server, file)
    return peers


def race(
    bench: Run,
    model: str,
    peers: Mapping[str, Contender],
    workloads: Mapping[str, Rows],
    targets: Targets,
) -> dict[str, Times]:
    """With no drafts. llama.cpp runs only single rows, since on more it is far from the fastest."""
    floors = {name: decoder_floor(model, workloads[name]) for name in targets}
    ours: dict[str, Contender] = {
        our_name(own): partial(contenders.stoker, model, max_draft_tokens=0, **our_settings(own))
        for own in bench.precisions
    }
    results, slow = {}, [name for name in peers if name.startswith("llama.cpp")]
    with loaded({**ours, **peers}, WARM_UP) as field:
        for name in targets:
            one = len(rows := workloads[name]) == 1  # it is short, and needs more rounds
            rounds = [salted(rows, n) for n in range(bench.rounds + 2 * one)]
            results[name] = field.race(rounds, without=() if one else slow)
        quantized = [name for name in names_in(results) if bits_of(name) < 16]
        forms = {name: form for name in quantized for form in GGUF_FORMS.values() if form in name}
        losses = {
            n: divergence.measured(bench, model, field, n) for n in quantized if n not in forms
        }
    cells = {name: f"{loss:.5f}" for name, loss in losses.items()}
    for name, form in forms.items():
        cells[name] = f"{divergence.simulated(bench, model, form):.5f}, simulated"
    print(f"\n### {model}")
    times_table(results, **{"KL divergence from float32": cells})
    print_shares(results, floors)
    for name, times in results.items():
        judge(bench, name, times, targets[name])
    if "Q8_0" in forms.values():
        divergence.judge_int8(bench, model, losses[our_name("int8")])
    return results


def _smol(bench: Run) -> None:
    peers = gguf_peers(bench, SMOL_MEDIUM)
    if bench.url:
        peers[bench.url] = partial(contenders.openai_server, bench.url)
    results = race(bench, SMOL_MEDIUM, peers, peer_workloads(), _TARGETS)
    if bench.chart:
        chart.draw(results, "Seconds with SmolLM2-360M on a CPU; shorter is better", bench.chart)


def _gpt2(bench: Run) -> None:
    """The prompts are of about one length, which suits CTranslate2."""
    rows = [{"prompt": text, "max_tokens": 32} for text in passages([40] * 24)]
    folder = bench.cached(f"{GPT2}-ctranslate2", ctranslate2_peer.convert, GPT2)
    peers = {"CTranslate2, int8": partial(ctranslate2_peer.ctranslate2, GPT2, folder)}
    race(bench.at("bfloat16", "int8"), GPT2, peers, {"24 rows": rows}, _GPT2_TARGETS)


def run(bench: Run) -> None:
    if bench.includes(SMOL_MEDIUM):
        _smol(bench)
    if bench.includes(GPT2) and "int8" in bench.precisions:
        _gpt2(bench)
