"""Tiny random-weight models of images and text with their own processors, and what `generate`
answers with them."""

import json
from functools import partial
from pathlib import Path

import pandas as pd
import torch
import transformers

from mlflow_stoker.model_info.checkpoint import Checkpoint
from mlflow_stoker.model_info.processors import whole_processor
from tests.support.images import encoded, picture, randomised
from tests.support.tiny import byte_tokenizer, tiny_model

_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
_SQUARE = {**_TOWER, "num_hidden_layers": 2, "image_size": 32, "patch_size": 8}
_SIDES = {"size": {"height": 32, "width": 32}}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
_QWEN_TOWER = {**_TOWER, "depth": 2, "num_heads": 2, "out_hidden_size": 64, "patch_size": 4}
_QWEN = {
    "marker": "<|vision_start|><|image_pad|><|vision_end|>",
    "tokens": ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"],
    "images": ("Qwen2VL", {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 1600}}),
}
# The first of a family's `tokens` is the one that features replace.
FAMILIES = {
    "llava": {
        "text": {"model_type": "llama"},
        "tower": {**_SQUARE, "model_type": "clip_vision_model"},
        "marker": "<image>",
        "tokens": ["<image>"],
        "images": ("CLIP", {"size": {"shortest_edge": 32}, "crop_size": 32}),
        "processor": (
            "Llava",
            {
                "patch_size": 8,
                "num_additional_image_tokens": 1,
                "vision_feature_select_strategy": "default",
            },
        ),
        "start": "",  # its processor adds the BOS
    },
    "mistral3": {
        "text": {"model_type": "mistral", "sliding_window": None},
        "tower": {**_SQUARE, "model_type": "pixtral", "patch_size": 4},
        "marker": "[IMG]",
        "tokens": ["[IMG]", "[IMG_BREAK]", "[IMG_END]"],
        "images": ("Pixtral", {"size": {"longest_edge": 32}, "patch_size": 4}),
        "processor": ("Pixtral", {"patch_size": 4, "spatial_merge_size": 2}),
    },
    "qwen2_5_vl": {
        **_QWEN,
        "text": {"model_type": "qwen2_5_vl_text", "rope_parameters": _MROPE},
        "tower": {**_QWEN_TOWER, "window_size": 16, "fullatt_block_indexes": [1]},
        "processor": ("Qwen2_5_VL", {}),
    },
    "qwen3_vl": {
        **_QWEN,
        "text": {"model_type": "qwen3_vl_text", "rope_parameters": _MROPE},
        "tower": {**_QWEN_TOWER, "num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]},
        "processor": ("Qwen3VL", {}),
    },
    "qwen3_5": {  # a hybrid, whose type also has a class for text alone
        **_QWEN,
        "text": {
            "model_type": "qwen3_5_text",
            "layer_types": ["linear_attention", "full_attention"],
            "rope_parameters": _MROPE | {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]},
            **{f"linear_num_{part}_heads": 2 for part in ("key", "value")},
            **{f"linear_{part}_head_dim": 16 for part in ("key", "value")},
        },
        "tower": {**_QWEN_TOWER, "num_position_embeddings": 16},
        "processor": ("Qwen3VL", {}),
    },
    "gemma3": {
        "text": {
            "model_type": "gemma3_text",
            "sliding_window": 24,
            "layer_types": ["sliding_attention", "full_attention"],
            "rope_parameters": None,
        },
        "tower": _SQUARE,
        "config": {"mm_tokens_per_image": 16, "tie_word_embeddings": False},
        "marker": "<start_of_image>",
        "tokens": {
            "image_token": "<soft>",
            "boi_token": "<start_of_image>",
            "eoi_token": "<end_of_image>",
        },
        "images": ("Gemma3", _SIDES),
        "processor": ("Gemma3", {"image_seq_length": 16}),
    },
    "idefics3": {  # SmolVLM's, which cuts an image into tiles
        "text": {"model_type": "llama"},
        "tower": _SQUARE,
        "marker": "<image>",
        "tokens": ["<image>", "<fake_token_around_image>", "<end_of_utterance>"],
        "images": (
            "Idefics3",
            {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}},
        ),
        "processor": ("Idefics3", {"image_seq_len": 4}),
    },
}
_NEED_TORCHVISION = ("Pixtral", "Qwen2_5_VL", "Qwen3VL")  # to be made in the usual way
_TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{% for part in m.content %}"
    "{% if part.type == 'image' %}MARKER{% else %}{{ part.text }}{% endif %}{% endfor %}"
    "{{ '\\n' }}{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)


def write_vision_language(folder, name, family=None):
    family, tokenizer = family or FAMILIES[name], byte_tokenizer(None)
    named = family["tokens"] if isinstance(family["tokens"], dict) else {}
    tokens = list(named.values() or family["tokens"])
    tokenizer.add_tokens(tokens, special_tokens=True)
    tokenizer.save_pretrained(folder)
    tokenizer = type(tokenizer).from_pretrained(folder, **named)
    text = tiny_model(vocab_size=len(tokenizer), max_position_embeddings=1024).config.to_diff_dict()
    config = transformers.AutoConfig.for_model(
        name,
        text_config=text | family["text"],
        vision_config=dict(family["tower"]),
        **family.get("config", {}),
    )
    config.image_token_id = tokenizer.convert_tokens_to_ids(tokens[0])
    torch.manual_seed(0)
    randomised(transformers.AutoModelForImageTextToText.from_config(config)).save_pretrained(folder)

    kind, options = family["images"]
    images = getattr(transformers, f"{kind}ImageProcessorPil")(**options)
    template = family.get("start", "{{ bos_token }}") + _TEMPLATE.replace(
        "MARKER", family["marker"]
    )
    kind, options = family["processor"]
    if kind not in _NEED_TORCHVISION:
        stock = getattr(transformers, f"{kind}Processor")
        stock(images, tokenizer, chat_template=template, **options).save_pretrained(folder)
    else:  # as on the Hub
        images.save_pretrained(folder)
        declared = {"processor_class": f"{kind}Processor", **options}
        (folder / "processor_config.json").write_text(json.dumps(declared))
        (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    return folder


class Stock:
    """`generate` on one conversation at a time, which the processor prepares as a whole."""

    def __init__(self, source, **image_options):
        auto = transformers.AutoModelForImageTextToText
        self.model = auto.from_pretrained(source, dtype=torch.float32)
        self._options = {"processor_kwargs": image_options} if image_options else {}
        if Path(source, "chat_template.json").is_file():
            self.processor = whole_processor(Checkpoint(source))
            self.processor.chat_template = Checkpoint(source).json("chat_template.json")[
                "chat_template"
            ]
        else:
            self.processor = transformers.AutoProcessor.from_pretrained(source, backend="pil")

    def answer(self, *turns, limit=6):
        """Each turn is a list of texts and images, and users' turns alternate with the model's."""
        messages = [
            {"role": ("user", "assistant")[at % 2], "content": list(map(_part, turn))}
            for at, turn in enumerate(turns)
        ]
        inputs = self.processor.apply_chat_template(
            messages,
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            **self._options,
        )
        output = self.model.generate(
            **inputs,
            max_new_tokens=limit,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        length = inputs["input_ids"].shape[1]
        tokens = output.sequences[0, length:]
        logprobs = torch.cat(output.logits).log_softmax(-1)[range(len(tokens)), tokens]
        decode = partial(self.processor.tokenizer.decode, skip_special_tokens=True)
        text, logprobs = decode(tokens), logprobs[[bool(decode([token])) for token in tokens]]
        return {"text": text, "prompt_tokens": length, "logprobs": logprobs.tolist()}


def _part(item):
    return (
        {"type": "text", "text": item}
        if isinstance(item, str)
        else {"type": "image", "image": item}
    )


# The first two differ only in their pixels.
ROWS = [
    ("What is this?", [picture(0)]),
    ("What is this?", [picture(1)]),
    ("Name a colour.", []),
    ("How do they differ?", [picture(2, (30, 60)), picture(1)]),
    ("What is it for?", [picture(0)]),
]


def frame_of(rows):
    def cell(images):
        return (
            list(map(encoded, images)) if len(images) > 1 else encoded(*images) if images else None
        )

    return pd.DataFrame([{"prompt": prompt, "image": cell(images)} for prompt, images in rows])


def assert_frame_as_generate(result, stock, rows):
    for row, (prompt, images) in zip(result.itertuples(), rows, strict=True):
        wanted = stock.answer([*images, prompt])
        assert row.error is None
        assert (row.prompt_tokens, row.text) == (wanted["prompt_tokens"], wanted["text"])
