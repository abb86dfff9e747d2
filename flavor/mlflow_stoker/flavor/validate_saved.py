"""Opens a checkpoint that has just been stored as a load would, so that whatever saves, loads."""

from ..layers.pooling import Pooler
from ..loader.weights import from_pretrained
from ..model_info.checkpoint import Checkpoint, Head
from ..model_info.sentence_config import read_pooling_spec
from ..tasks.task import Task


def validate_saved(stored: Checkpoint, task: type[Task]) -> None:
    """On the meta device, the weights' names and shapes are matched and no memory is taken."""
    task.check(stored)
    stored.tensors()
    if task.head is Head.EMBED:
        Pooler(stored, read_pooling_spec(stored))
    if not stored.quantization_config:  # a quantizer needs real tensors, and often a GPU
        from_pretrained(stored, task.head, {"": "meta"}, "auto", "none")
