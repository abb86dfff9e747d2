"""Random operands for a backend's operators."""

import numpy as np
import torch

from mlflow_stoker.backends.kv_cache import CacheShape, LayerCache
from mlflow_stoker.backends.metadata import AttentionMetadata
from mlflow_stoker.backends.operands import NF4_GROUP, Norm, Weight

FORMATS = ["float32", "float16", "bfloat16", "int8", "nf4"]


def weight(inputs, outputs, format="float32", *, bias=False):
    """Its outputs are about as large as its inputs."""
    bias, scale = torch.randn(outputs) if bias else None, inputs**-0.5
    if format == "int8":
        values = torch.randint(-127, 128, (outputs, inputs), dtype=torch.int8)
        return Weight(values, bias, torch.rand(outputs, 1) * scale / 40)
    if format == "nf4":
        codes = torch.randint(256, (outputs, inputs // 2), dtype=torch.uint8)
        return Weight(
            codes, bias, torch.rand(outputs, inputs // NF4_GROUP) * scale, torch.randn(16)
        )
    return Weight((torch.randn(outputs, inputs) * scale).to(getattr(torch, format)), bias)


def norm(width, *, centred=False):
    return Norm(
        1 + 0.3 * torch.randn(width), 1e-5, torch.randn(width) if centred else None, centred
    )


def paged_step(spans, block_size, key_heads, key_width, value_width, dtype=torch.float32):
    """A metadata of (size, length) spans over scattered blocks, and a cache with NaN in every slot
    that none of them has."""
    sizes, lengths = np.array(spans).T
    width = -(-lengths.max() // block_size)
    table = torch.randperm(len(spans) * width).view(len(spans), width).numpy()
    metadata = AttentionMetadata(np.concatenate([[0], sizes.cumsum()]), lengths, table, block_size)
    shape = CacheShape(key_heads, key_width, value_width, dtype, torch.device("cpu"))
    cache = LayerCache.allocate(shape, table.size * block_size)
    used = np.concatenate([metadata.slots(at, np.arange(end)) for at, end in enumerate(lengths)])
    for part in (cache.keys, cache.values):
        part.fill_(torch.nan)[used] = torch.randn(len(used), *part.shape[1:]).to(dtype)
    return metadata, cache
