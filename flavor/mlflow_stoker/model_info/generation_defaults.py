"""What a checkpoint's generation config asks of generation.

A key is obeyed, or known to leave the answer as it is. Any other that `generate` would act on is
reported by `unsupported`, and no row is answered without it unless the caller's params replace it.
"""

from typing import Any

from .checkpoint import Checkpoint

# The rules of `generate`'s logits processors, each with its neutral value.
_RULES = {
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1.0,
    "exponential_decay_length_penalty": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "renormalize_logits": False,
    "sequence_bias": [],
    "suppress_tokens": [],
}
_SAMPLING = {"top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}
_OBEYED = {
    *_RULES,
    *_SAMPLING,
    *("do_sample", "temperature", "max_length", "max_new_tokens"),
    *("num_beams", "early_stopping", "length_penalty"),
    *("bos_token_id", "decoder_start_token_id", "eos_token_id", "pad_token_id"),
}
_HARMLESS = {
    # Where the file came from, and what `generate` returns beside the tokens.
    *("_commit_hash", "_from_model_config", "_original_object_hash", "transformers_version"),
    *("output_attentions", "output_hidden_states", "output_logits", "output_scores"),
    "return_dict_in_generate",
    # Speed and memory.
    *("cache_config", "compile_config", "continuous_batching_config", "disable_compile"),
    *("low_memory", "max_cache_len", "prefill_chunk_size", "return_legacy_cache", "use_cache"),
    # Speculative decoding, which checks every token that it drafts.
    *("assistant_confidence_threshold", "assistant_early_exit", "assistant_lookbehind"),
    *("max_matching_ngram_size", "num_assistant_tokens", "num_assistant_tokens_schedule"),
    *("prompt_lookup_num_tokens", "speculation_type", "target_lookbehind", "use_mtp"),
    # Ours is exact, ends at the `timeout`, is one of the answers, and fails where theirs hides NaN.
    *("cache_implementation", "max_time", "num_return_sequences", "remove_invalid_values"),
    "diversity_penalty",  # it tunes `num_beam_groups`, which is reported
}
# Keys that we do not obey, each with the value that asks for nothing. Older files spell these out.
_IDLE = {
    "epsilon_cutoff": 0.0,
    "eta_cutoff": 0.0,
    "guidance_scale": 1.0,
    "is_assistant": False,
    "num_beam_groups": 1,
    "penalty_alpha": 0.0,
    "token_healing": False,
    "typical_p": 1.0,
}
FILTERS = ("epsilon_cutoff", "eta_cutoff", "top_h", "typical_p")  # they apply only to sampling


def _read_declared(checkpoint: Checkpoint, neutral: dict[str, Any]) -> dict[str, Any]:
    values = {name: getattr(checkpoint.generation_config, name, None) for name in neutral}
    return {name: value for name, value in values.items() if value not in (None, neutral[name])}


def rules(checkpoint: Checkpoint) -> dict[str, Any]:
    declared = _read_declared(checkpoint, _RULES)
    if checkpoint.generation_config.min_new_tokens is not None:  # even 0 takes its place
        declared.pop("min_length", None)
    return declared


def beam_tuning(checkpoint: Checkpoint) -> dict[str, Any]:
    return _read_declared(checkpoint, {"length_penalty": 1.0, "early_stopping": False})


def max_new_tokens(checkpoint: Checkpoint, prompt: int, max_context: int) -> int | None:
    """A decoder's `max_length` counts the prompt, and is often only the size of its context. Older
    files spell out transformers' own default of 20."""
    config = checkpoint.generation_config
    if config.max_new_tokens or config.max_length in (None, 20):
        return config.max_new_tokens
    if checkpoint.config.is_encoder_decoder:
        return config.max_length - 1
    return config.max_length - prompt if prompt < config.max_length < max_context else None


def unsupported(checkpoint: Checkpoint) -> dict[str, Any]:
    """What the config asks of `generate` that could change an answer, and that we do not do."""
    from transformers import GenerationConfig

    known = vars(GenerationConfig()).keys() - _OBEYED - _HARMLESS
    if stop_strings(checkpoint):
        known.remove("stop_strings")
    return {
        name: value
        for name, value in vars(checkpoint.generation_config).items()
        if name in known and value not in (None, [], _IDLE.get(name))
    }


def stop_strings(checkpoint: Checkpoint) -> list[str]:
    """Empty if they are malformed, which `unsupported` then reports."""
    declared = checkpoint.generation_config.stop_strings
    stops = declared if isinstance(declared, list) else [declared]
    return stops if all(stop and isinstance(stop, str) for stop in stops) else []


def end_of_text(checkpoint: Checkpoint) -> list[int]:
    declared = checkpoint.generation_config.eos_token_id
    if declared is None:
        declared = checkpoint.tokenizer.eos_token_id
    return [declared] if isinstance(declared, int) else list(declared or [])


def decoder_start(checkpoint: Checkpoint) -> int | None:
    """The token from which an encoder-decoder writes."""
    config = checkpoint.generation_config
    declared = config.decoder_start_token_id, config.bos_token_id
    return next((token for token in declared if token is not None), None)


def default_params(checkpoint: Checkpoint, *, may_sample: bool) -> dict[str, Any]:
    config = checkpoint.generation_config
    params = _read_declared(checkpoint, _SAMPLING)
    if may_sample and config.do_sample:
        params["temperature"] = 1.0 if config.temperature is None else config.temperature
    return params
