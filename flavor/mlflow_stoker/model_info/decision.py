"""What a checkpoint declares for transformers' decision pipeline."""

import math
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import TYPE_CHECKING

from ..errors import CheckpointError
from .checkpoint import Checkpoint, is_generating

if TYPE_CHECKING:
    from transformers.decision import DecisionConfig

# Each describes a trained head that lies beside a language model's weights, if it has this key.
_HEADS = {"decision_config.json": "codes", "judge_config.json": "slots"}
FILES = ("decision.json", "decision_template.jinja", *_HEADS)
_USE_THE_PIPELINE = 'Run it with transformers\' pipeline("decision"), or use a chat model.'


def decision_library() -> ModuleType:
    import transformers

    if not find_spec("transformers.decision"):
        raise CheckpointError(
            "The task `decision` follows transformers' pipeline of that name, which transformers "
            f"{transformers.__version__} lacks. Run: pip install 'transformers>=5.27'"
        )
    return import_module("transformers.decision")


def read_decision_config(checkpoint: Checkpoint) -> "DecisionConfig":
    """Refuses a checkpoint whose answers would not be the logits of the options' labels."""
    library, config, name = decision_library(), checkpoint.config, checkpoint.architecture
    with checkpoint.reading("decision head"):
        heads = [file for file, key in _HEADS.items() if key in (checkpoint.json(file) or {})]
    if heads or name.endswith("ForDecision"):
        raise CheckpointError(
            f"This checkpoint has a trained decision head ({[*heads, name][0]}), which is not "
            f"supported. {_USE_THE_PIPELINE}"
        )
    if "decision" in (getattr(config, "custom_pipelines", None) or ()):
        raise CheckpointError(
            "This checkpoint decides by code of its own (`custom_pipelines`), which is not "
            f"supported. {_USE_THE_PIPELINE}"
        )
    if config.is_encoder_decoder or (name and not is_generating(name)):
        raise CheckpointError(f"Decisions need a decoder-only language model, and not {name}.")
    with checkpoint.reading(FILES[0]):
        declared = library.DecisionConfig.from_pretrained(checkpoint.folder, local_files_only=True)
        if not all(0 < value < math.inf for value in declared.temperature.values()):
            raise ValueError("each `temperature` should be above 0")
    if declared.adapter:
        raise CheckpointError(
            f"`adapter` in {FILES[0]} is not supported. In a copy of the checkpoint, remove that "
            f"key, and log its folder {declared.adapter!r:.200} with the copy as `base`."
        )
    if not (declared.chat_template or checkpoint.tokenizer.chat_template):
        raise CheckpointError(
            f"Decisions need a chat template or a {FILES[1]}, and this model has neither. Use "
            "`choices` with text-generation."
        )
    return declared
