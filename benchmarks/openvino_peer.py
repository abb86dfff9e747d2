"""OpenVINO GenAI on 16-bit weights, which it reads from a GGUF file that is written here."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from .workloads import Generate, Rows, shared_length


def write_gguf(name: str, path: Path) -> None:
    """For the Llama family with a byte-level BPE tokenizer, as SmolLM2 is."""
    import gguf
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    _add_tokenizer(writer, transformers.AutoTokenizer.from_pretrained(name))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for key, weight in model.named_parameters():
        if key.endswith(("q_proj.weight", "k_proj.weight")):  # GGUF interleaves RoPE's halves
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2)
            weight = weight.flatten(0, 2)
        values = weight.half() if weight.dim() == 2 else weight.float()
        writer.add_tensor(str(names.get_name(key, [".weight"])), values.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_tokenizer(writer: Any, tokenizer: Any) -> None:
    vocabulary, special = tokenizer.get_vocab(), tokenizer.added_tokens_decoder
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_types([3 if id in special else 1 for id in range(len(vocabulary))])
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_unk_token_id(tokenizer.unk_token_id)
    writer.add_pad_token_id(tokenizer.pad_token_id)


def openvino(name: str, path: Path, *, speculate: bool = False) -> Generate:
    """`speculate` turns on its prompt lookup, which is the same idea as our drafts."""
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    import openvino as ov
    import openvino_genai as genai
    from tokenizers import Tokenizer

    tokenizer, scheduler = Tokenizer.from_pretrained(name), genai.SchedulerConfig()
    scheduler.enable_prefix_caching = True
    scheduler.max_num_batched_tokens = 512
    scheduler.cache_size = 2  # GB
    properties = {"prompt_lookup": True} if speculate else {}
    pipeline = genai.ContinuousBatchingPipeline(path, scheduler, "CPU", properties)
    drafts = {"num_assistant_tokens": 3, "max_ngram_size": 3} if speculate else {}

    def run(rows: Rows) -> int:
        prompts = [ov.Tensor(np.array([tokenizer.encode(row["prompt"]).ids])) for row in rows]
        configs = [
            genai.GenerationConfig(max_new_tokens=row["max_tokens"], ignore_eos=True, **drafts)
            for row in rows
        ]
        outputs = [result.m_generation_ids[0] for result in pipeline.generate(prompts, configs)]
        tokenizer.decode_batch(outputs)  # the others give text, so it must too
        return sum(map(len, outputs))

    def generate(rows: Rows) -> int:
        """Its prefix cache serves only rows that come after the prefix has been computed."""
        shared = len(rows) > 1 and shared_length([row["prompt"] for row in rows]) > 100
        return run(rows[:1]) + run(rows[1:]) if shared else run(rows)

    return generate
