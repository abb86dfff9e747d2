"""Decoders of each kind of layer, in the proportions of deployed ones, with random weights."""

from pathlib import Path
from typing import Any

from .harness import Run
from .workloads import SMOL

_COMMON = {
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
KINDS: dict[str, dict[str, Any]] = {
    "dense": {"model_type": "qwen3"},
    "sliding": {"model_type": "gemma3_text", "sliding_window": 128},
    "latent": {
        "model_type": "deepseek_v3",
        "first_k_dense_replace": 99,
        "q_lora_rank": 384,
        "num_key_value_heads": 8,
        "head_dim": 64,
    },
    "hybrid": {"model_type": "qwen3_5_text", "head_dim": 256, "linear_num_value_heads": 16},
    "expert": {
        "model_type": "qwen3_moe",
        "num_experts": 32,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 192,
    },
}


def _write(path: Path, kind: dict[str, Any], layers: int, vocabulary: int | None) -> None:
    import torch
    import transformers

    from tests.support.tiny import byte_tokenizer

    tokenizer = byte_tokenizer() if vocabulary else transformers.AutoTokenizer.from_pretrained(SMOL)
    config = transformers.AutoConfig.for_model(
        **kind, num_hidden_layers=layers, vocab_size=vocabulary or len(tokenizer)
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(path)
    tokenizer.save_pretrained(path)


def random_checkpoint(
    bench: Run, kind: dict[str, Any], layers: int, vocabulary: int | None = None
) -> str:
    """Its folder. It reads bytes if given a `vocabulary`, else SmolLM2's tokens."""
    return str(bench.cached(kind["model_type"], _write, _COMMON | kind, layers, vocabulary))


def random_model(bench: Run, kind: str, layers: int, vocabulary: int | None = None) -> str:
    """The saved model's folder."""
    return bench.saved(random_checkpoint(bench, KINDS[kind], layers, vocabulary))
