"""Text generation at each precision, beside OpenVINO GenAI, llama.cpp and CTranslate2."""

from collections.abc import Mapping
from functools import partial

from . import contenders, ctranslate2_peer, divergence, llama_cpp_peer
from .divergence import GGUF_FORMS
from .gguf_file import write_gguf
from .harness import Contender, Run, loaded
from .machine import decoder_floor, print_shares
from .openvino_peer import openvino_genai
from .precisions import Targets, bits_of, judge, our_name, ours_at_each_precision, raced
from .workloads import SMOL_MEDIUM, WARM_UP, Rows, held_out, peer_workloads, salted

GPT2 = "openai-community/gpt2"
_ONCE = ["OpenVINO GenAI, float32"]  # on many rows it takes a quarter of a round
_TARGETS: Targets = {
    "mixed": {"bfloat16": 1.4, "int8": 1.7, "nf4": 1.1},
    "shared": {"bfloat16": 2.2, "int8": 2.7, "nf4": 1.1},
    "single": {"bfloat16": 1.2, "int8": 1.8, "nf4": 1.1},
    "rag": {"bfloat16": 1.2, "int8": 1.3, "nf4": 1.1},
    "24 rows": {"int8": 2.5},
}


def gguf_peers(bench: Run, model: str) -> dict[str, Contender]:
    llama, peers = llama_cpp_peer.built_in(bench.cache), dict[str, Contender]()
    for precision in raced(bench):
        form, exact = GGUF_FORMS[precision], precision == "float32"
        file = bench.cached(f"{model}-{form}.gguf", write_gguf, model, form)
        name = f"OpenVINO GenAI, {precision if exact else form}"
        peers[name] = partial(openvino_genai, model, file, exact)
        if llama and not exact:
            peers[f"llama.cpp, {form}"] = partial(llama_cpp_peer.llama_cpp, llama, file)
    return peers


def _simulated(bench: Run, model: str, peers: Mapping[str, Contender]) -> dict[str, float]:
    """The losses of OpenVINO GenAI, which gives no logits."""
    forms = {
        name: form for form in ("Q8_0", "Q4_0") if (name := f"OpenVINO GenAI, {form}") in peers
    }
    return {name: divergence.simulated(bench, model, form) for name, form in forms.items()}


def race(
    bench: Run,
    model: str,
    peers: Mapping[str, Contender],
    workloads: Mapping[str, Rows],
    targets: Targets,
) -> None:
    """With no drafts. llama.cpp runs only single rows, since on more it is far from the fastest."""
    ours = ours_at_each_precision(bench, partial(contenders.stoker, model, max_draft_tokens=0))
    results, slow = {}, [name for name in peers if name.startswith("llama.cpp")]
    with loaded({**ours, **peers}, WARM_UP) as field:
        for name, rows in workloads.items():
            one = len(rows) == 1  # it is short, and needs more rounds
            rounds = [salted(rows, n) for n in range(bench.rounds + 2 * one)]
            results[name] = field.race(rounds) if one else field.race(rounds, _ONCE, without=slow)
        probed = [*ours, *(name for name in peers if name.startswith(("CTranslate2", "llama.cpp")))]
        losses = {name: divergence.measured(bench, model, field, name) for name in probed}
    simulated = _simulated(bench, model, peers)
    cells = {name: f"KL {abs(loss):.4f}" for name, loss in losses.items()}
    cells |= {name: f"KL {loss:.4f}, simulated" for name, loss in simulated.items()}
    judge(bench, model, results, cells, targets)
    print_shares(results, {name: decoder_floor(model, rows) for name, rows in workloads.items()})
    if 8 in map(bits_of, simulated):
        divergence.judge_int8(bench, model, losses[our_name("int8")])


def _peers(bench: Run, model: str) -> dict[str, Contender]:
    if model == GPT2:
        return ctranslate2_peer.at_each_precision(bench, model, ctranslate2_peer.generator)
    served = {bench.url: partial(contenders.openai_server, bench.url)} if bench.url else {}
    return {**gguf_peers(bench, model), **served}


def prepare(bench: Run) -> None:
    for model in filter(bench.includes, (SMOL_MEDIUM, GPT2)):
        divergence.exact_logits(bench, model)
        _simulated(bench, model, _peers(bench, model))


def run(bench: Run) -> None:
    """GPT-2's prompts are of about one length, which suits CTranslate2."""
    alike = [{"prompt": text, "max_tokens": 32} for text in held_out(24, 40, 40)]
    for model, workloads in {SMOL_MEDIUM: peer_workloads(), GPT2: {"24 rows": alike}}.items():
        if bench.includes(model):
            with bench.attempt(model):
                race(bench, model, _peers(bench, model), workloads, _TARGETS)
