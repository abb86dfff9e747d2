"""An encoder as a peer runs it: transformers' network, on padded batches of similar lengths."""

import base64
from collections.abc import Callable, Iterable, Iterator
from io import BytesIO
from typing import Any, NamedTuple

import numpy as np

Columns = dict[str, list[str]]  # as `predict` takes them
Batch = tuple[list[int], list[np.ndarray]]  # the places of some rows, and the network's inputs

_BATCH_TOKENS = 1024
_BATCH_IMAGES = 4
_IMAGE_TOKENS = 197  # of a ViT at 224 pixels
_CLASSES = {
    "feature-extraction": "AutoModel",
    "text-ranking": "AutoModelForSequenceClassification",
    "text-classification": "AutoModelForSequenceClassification",
    "image-classification": "AutoModelForImageClassification",
}


class Encoder(NamedTuple):
    name: str
    task: str


def stock_network(encoder: Encoder) -> Any:
    """In float32. It gives logits, or the mean of the last layer's states."""
    import torch
    import transformers

    class Network(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            kind = getattr(transformers, _CLASSES[encoder.task])
            self.model = kind.from_pretrained(encoder.name, dtype=torch.float32)

        def forward(self, first: Any, mask: Any = None, types: Any = None) -> Any:
            if mask is None:
                return self.model(first).logits
            if encoder.task == "text-classification":
                return self.model(first, attention_mask=mask).logits
            if types is not None:
                return self.model(first, attention_mask=mask, token_type_ids=types).logits
            states, weights = self.model(first, attention_mask=mask)[0], mask[..., None].float()
            return (states * weights).sum(1) / weights.sum(1)

    return Network().eval().requires_grad_(False)


def make_batches(encoder: Encoder) -> Callable[[Columns], Iterator[Batch]]:
    if encoder.task == "image-classification":
        return _image_batches(encoder.name)
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(encoder.name).backend_tokenizer
    tokenizer.no_padding()
    tokenizer.no_truncation()
    padding = next(
        id for id in map(tokenizer.token_to_id, ("<pad>", "[PAD]")) if id is not None
    )  # MPNet counts positions from it

    def batches(rows: Columns) -> Iterator[Batch]:
        paired = "query" in rows
        texts = list(zip(rows["query"], rows["text"], strict=True)) if paired else rows["text"]
        encoded = tokenizer.encode_batch_fast(texts)
        left = sorted(range(len(encoded)), key=lambda at: -len(encoded[at]))
        while left:
            width = len(encoded[left[0]])
            count = max(1, _BATCH_TOKENS // width)
            places, left = left[:count], left[count:]
            own = [encoded[at] for at in places]
            for row in own:
                row.pad(width, pad_id=padding)
            fields = ("ids", "attention_mask", "type_ids")[: 2 + paired]
            yield places, [np.array([getattr(row, field) for row in own]) for field in fields]

    return batches


def _image_batches(name: str) -> Callable[[Columns], Iterator[Batch]]:
    import transformers
    from PIL import Image

    processor = transformers.AutoImageProcessor.from_pretrained(name)

    def batches(rows: Columns) -> Iterator[Batch]:
        images = [Image.open(BytesIO(base64.b64decode(cell))) for cell in rows["image"]]
        for start in range(0, len(images), _BATCH_IMAGES):
            own = images[start : start + _BATCH_IMAGES]
            pixels = processor(own, return_tensors="np").pixel_values
            yield [*range(start, start + len(own))], [pixels]

    return batches


def run_batches(network: Callable[[list[np.ndarray]], Any], batches: Iterable[Batch]) -> np.ndarray:
    """[rows, outputs], in the order in which the rows were given."""
    places, outputs = zip(*((own, network(arrays)) for own, arrays in batches), strict=True)
    return np.concatenate(outputs)[np.argsort(np.concatenate(places))]


def count_tokens(encoder: Encoder, rows: Columns) -> int:
    if "image" in rows:
        return _IMAGE_TOKENS * len(rows["image"])
    return sum(int(arrays[1].sum()) for _, arrays in make_batches(encoder)(rows))
