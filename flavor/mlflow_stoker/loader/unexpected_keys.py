"""Tensors that a checkpoint holds and its model does not read.

Most mean that the model is not the one that was trained: the scales of an unknown quantization,
or layers beyond the config's count. Only those of the kinds below are passed over.
"""

import re
from collections.abc import Iterable

from transformers import PreTrainedModel

from ..model_info.checkpoint import Head

# Tables that the model now computes, scales for a quantized KV cache, which ours is not, and the
# vector with which training masks frames of audio.
_RECOMPUTED = re.compile(
    r"(^|\.)(position_ids|token_type_ids|inv_freq|cos_cached|sin_cached|masked_bias|causal_mask"
    r"|_float_tensor|(attn|attention|crossattention)\.bias|embed_positions\.weights?"
    r"|(k|v|kv|q|prob)_scale|masked_spec_embed)$"
)
# Modules beside the model that only training, drafting or other kinds of input use.
_BESIDE = re.compile(
    r"pooler|cls|lm_head|lm_predictions|mask_predictions|predictions|sop_classifier|lm_loss"
    r"|vocab_(transform|layer_norm|projector)|(discriminator|generator)_\w+|(v|value)_head"
    r"|multiple_choice_head|mtp\w*|medusa_head|visual|\w*(vision|audio|image|multi_modal)\w*"
)
_NEXT_SENTENCE = "cls.seq_relationship."  # pretraining's other head, inside that for masks


def unexplained(names: Iterable[str], model: PreTrainedModel, head: Head) -> set[str]:
    """`names` are those that `from_pretrained` found no place for."""
    prefix, config = f"{model.base_model_prefix}.", model.config.get_text_config()
    own = {name for part in (model, model.base_model) for name, _ in part.named_children()}
    # An embedder runs the body of a checkpoint that has a head, or the encoder of a pair.
    declared = (model.config.architectures or [type(model).__name__])[0]
    runs_a_part = head.body_only and declared != type(model).__name__
    layers, drafting = (
        getattr(config, key, 0) or 0 for key in ("num_hidden_layers", "num_nextn_predict_layers")
    )
    drafts = tuple(f"layers.{layers + index}." for index in range(drafting))

    def harmless(name: str) -> bool:
        path = name.removeprefix(prefix)
        top = path.partition(".")[0]
        return bool(
            _RECOMPUTED.search(path)
            or path.startswith((*drafts, _NEXT_SENTENCE))
            or (top not in own and (runs_a_part or _BESIDE.fullmatch(top)))
        )

    return {name for name in names if not harmless(name)}
