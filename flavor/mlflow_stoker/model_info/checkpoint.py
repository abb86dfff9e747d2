"""A Hugging Face checkpoint on disk, as far as it can be known without reading weights."""

from __future__ import annotations

import inspect
import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, cast

import torch
from pydantic import TypeAdapter
from safetensors import SafetensorError, safe_open

from ..errors import CheckpointError, SettingsError, StokerError, describe
from . import compat
from .facts import Facts, StoredConfig
from .stored_tokenizer import BareTokenizer
from .tokenizer import adopt_template, convert_canonical, convert_m2m100, convert_marian

if TYPE_CHECKING:
    import transformers

WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
REMAINDERS = "remainders.safetensors"  # beside weights in int8. Only we read it
FOLDER = "compiled"
SPEC = f"{FOLDER}/spec.json"
FLOATS = {
    torch.float16: "float16",
    torch.bfloat16: "bfloat16",
    torch.float32: "float32",
    torch.float64: "float32",
}
IMAGE_TEXT, IMAGE_AND_TEXT = "IMAGE_TEXT_TO_TEXT", "ZERO_SHOT_IMAGE_CLASSIFICATION"
_TOWER = re.compile(r"visual|vision")


Modality = Literal["text", "image", "audio"]


class Kind(Enum):
    """What runs for each row. Image and CTC models are encoders, and Whisper has both halves."""

    DECODER = "decoder"
    ENCODER = "encoder"
    ENCODER_DECODER = "encoder-decoder"


class Head(Enum):
    """What is read off a model. Each is its name, the modality of its input, and the suffix of
    transformers' classes for it: empty if it reads the body alone, or None if that depends on the
    kind of model."""

    GENERATE = "generate", "text", None
    EMBED = "embed", "text", ""
    TOKEN_EMBED = "token_embed", "text", ""
    CLASSIFY = "classify", "text", "ForSequenceClassification"
    TOKEN_CLASSIFY = "token_classify", "text", "ForTokenClassification"
    ANSWER = "answer", "text", "ForQuestionAnswering"
    FILL_MASK = "fill_mask", "text", "ForMaskedLM"
    SPARSE_EMBED = "sparse_embed", "text", "ForMaskedLM"
    CLASSIFY_IMAGE = "classify_image", "image", "ForImageClassification"
    EMBED_IMAGE = "embed_image", "image", ""
    TRANSCRIBE = "transcribe", "audio", None

    def __init__(self, _: str, modality: Modality, suffix: str | None) -> None:
        self.modality, self.suffix = modality, suffix
        self.body_only, self.has_tokenizer = suffix == "", modality != "image"


def classes_for(task: str) -> dict[str, str]:
    """By the type of model, the name of transformers' class for one of its auto classes' tasks."""
    return getattr(
        import_module("transformers.models.auto.modeling_auto"), f"MODEL_FOR_{task}_MAPPING_NAMES"
    )


def is_generating(architecture: str) -> bool:
    """Whether a class of this name writes text."""
    endings = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
    listed = (classes_for(task).values() for task in ("SEQ_TO_SEQ_CAUSAL_LM", IMAGE_TEXT))
    return architecture.endswith(endings) or any(architecture in names for names in listed)


def tuned_head(architecture: str) -> Head | None:
    """The head that a class of this name was fine-tuned with. Pretraining's does not count."""
    found = (head for head in Head if head.suffix and architecture.endswith(head.suffix))
    return next((head for head in found if head.suffix != Head.FILL_MASK.suffix), None)


class Checkpoint:
    def __init__(
        self, folder: Path, *, trust_remote_code: bool = False, compiled: Path | None = None
    ) -> None:
        """`compiled` is the folder of what logging worked out. Only the resolver, which checks a
        logged model's files, can vouch for one."""
        self.folder, self.compiled = folder, compiled
        self.trust_remote_code = trust_remote_code

    @property
    def options(self) -> dict[str, Any]:
        """For every `from_pretrained` call: no network, and no prompt about remote code."""
        return {"local_files_only": True, "trust_remote_code": self.trust_remote_code}

    def path(self, name: str) -> Path:
        """A file that the checkpoint names. The name may not lead out of the folder."""
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise CheckpointError(f"The checkpoint names a file outside its folder: {name!r}.")
        return self.folder / name

    def json(self, name: str) -> Any:
        """The contents of a JSON file, or None if there is no such file."""
        if not self.path(name).is_file():
            return None
        with self.reading(name):
            return json.loads(self.path(name).read_bytes())

    @contextmanager
    def reading(self, what: str) -> Iterator[None]:
        """Turns the many errors that transformers raises about a bad file into ours."""
        try:
            yield
        except (StokerError, MemoryError):
            raise
        except Exception as error:
            if "trust_remote_code" in str(error) and not self.trust_remote_code:
                raise SettingsError(
                    "This checkpoint needs to run Python code of its own. Read that code, and if "
                    "you trust it, set trust_remote_code=True."
                ) from None
            raise CheckpointError(
                f"Cannot read the checkpoint's {what}: {describe(error)}"
            ) from error

    @cached_property
    def facts(self) -> Facts | None:
        if self.compiled is None:
            return None
        with self.reading(SPEC):
            return TypeAdapter(Facts).validate_python(self.json(SPEC)["facts"])

    @cached_property
    def config(self) -> transformers.PreTrainedConfig:
        """For reading. Whatever copies it, or goes by its class, needs the `stock_config`."""
        if self.facts:
            return StoredConfig(self.facts.config, lambda: self.stock_config)
        return self.stock_config

    @cached_property
    def stock_config(self) -> transformers.PreTrainedConfig:
        import transformers

        if self.json("config.json") is None:
            raise CheckpointError(
                f"{self.folder} has no config.json, so it is not a checkpoint.{self._inner()}"
            )
        with self.reading("config.json"):
            return transformers.AutoConfig.from_pretrained(self.folder, **self.options)

    def _inner(self) -> str:
        """Names the checkpoints one level down, as in a Trainer's `output_dir`, by their step."""
        configs = (*self.folder.glob("*/config.json"), *self.folder.glob("*/adapter_config.json"))
        names = sorted({path.parent.name for path in configs}, key=lambda name: (len(name), name))
        shown = ", ".join(names if len(names) <= 10 else ["...", *names[-10:]])
        return f" Pass one of the folders inside it: {shown}." if names else ""

    @cached_property
    def tokenizer(self) -> transformers.PreTrainedTokenizerBase:
        import transformers

        with self.reading("tokenizer"):
            if self.facts and self.facts.tokenizer:
                return self.facts.tokenizer.open(self.folder)
            tokenizer = transformers.AutoTokenizer.from_pretrained(self.folder, **self.options)
            files = {"tokenizer.json", "tekken.json", *tokenizer.vocab_files_names.values()}
            if hasattr(tokenizer, "spm_source"):
                tokenizer = convert_marian(tokenizer)
            elif hasattr(tokenizer, "lang_token_to_id") and hasattr(tokenizer, "sp_model"):
                tokenizer = convert_m2m100(tokenizer)
            elif hasattr(tokenizer, "canonicalize_text") and hasattr(tokenizer, "sp_model"):
                tokenizer = convert_canonical(tokenizer)
        # Given no vocabulary file, transformers builds an empty tokenizer without a word.
        if not any(self.path(name).is_file() for name in files - {"tokenizer_config.json"}):
            raise CheckpointError(
                "The checkpoint has no tokenizer.json. Save its tokenizer into the same folder."
            )
        if (self.json("config.json") or {}).get("model_type") in classes_for(IMAGE_TEXT):
            adopt_template(tokenizer, (self.json("chat_template.json") or {}).get("chat_template"))
        return tokenizer

    @cached_property
    def bare_tokenizer(self) -> BareTokenizer:
        if "tokenizer" in vars(self) or not (self.facts and self.facts.tokenizer):
            return self.tokenizer
        with self.reading("tokenizer"):
            return self.facts.tokenizer.open_bare(self.folder)

    @cached_property
    def generation_config(self) -> transformers.GenerationConfig:
        import transformers

        with self.reading("generation_config.json"):
            if declared := self.json("generation_config.json"):
                return transformers.GenerationConfig.from_dict(declared)
            return transformers.GenerationConfig.from_dict(
                {**self.json("config.json"), "_from_model_config": True}
            )

    @property
    def architecture(self) -> str:
        return (self.config.architectures or [""])[0]

    @cached_property
    def is_dual_encoder(self) -> bool:
        """Whether it embeds texts and images in one space, as CLIP does."""
        if self.facts:
            return self.facts.is_dual_encoder
        import transformers

        name = classes_for(IMAGE_AND_TEXT).get(self.config.model_type, "")
        named = name.endswith("Model") and self.architecture in ("", name)
        return named and hasattr(getattr(transformers, name), "get_image_features")

    @property
    def is_image_text(self) -> bool:
        """Whether its type of model writes about images."""
        if self.facts:
            return self.facts.is_image_text
        return self.config.model_type in classes_for(IMAGE_TEXT)

    @cached_property
    def answers(self) -> tuple[int, ...]:
        """The tokens for yes and for no, if it is a language model that ranks by its answer.
        Some have only the first."""
        with self.reading("modules.json"):
            for module in (self.json("modules.json") or [])[1:2]:
                if module["type"].endswith(".LogitScore"):
                    config = self.json(f"{module['path']}/config.json")
                    yes, no = int(config["true_token_id"]), config.get("false_token_id")
                    return (yes,) if no is None else (yes, int(no))
        return ()

    def kind(self, head: Head) -> Kind:
        """A language model that only embeds or classifies runs as an encoder."""
        if head.suffix is None and self.config.is_encoder_decoder:
            return Kind.ENCODER_DECODER
        return Kind.DECODER if head is Head.GENERATE else Kind.ENCODER

    def auto_class(self, head: Head) -> type[transformers.AutoModel]:
        import transformers

        if head is Head.CLASSIFY and self.answers:
            return transformers.AutoModelForCausalLM
        if head.suffix:
            return getattr(transformers, f"AutoModel{head.suffix}")
        if head is Head.TRANSCRIBE:
            writes = self.config.is_encoder_decoder
            return (
                transformers.AutoModelForSpeechSeq2Seq if writes else transformers.AutoModelForCTC
            )
        if head.body_only:
            if self.config.is_encoder_decoder or self.architecture.endswith("EncoderModel"):
                return transformers.AutoModelForTextEncoding
            return transformers.AutoModel
        if self._has_tower_to_keep:
            return transformers.AutoModelForImageTextToText
        text = transformers.AutoModelForCausalLM
        if self.config.is_encoder_decoder:
            text = transformers.AutoModelForSeq2SeqLM
        own_code = getattr(self.config, "auto_map", None) or {}
        # Most models of images and text have no class for their text alone.
        for auto in (text, transformers.AutoModelForImageTextToText):
            if compat.class_for(auto, self.stock_config) or auto.__name__ in own_code:
                return auto
        raise CheckpointError(
            f"{self.architecture or self.config.model_type} cannot generate from text: "
            f"transformers {transformers.__version__} has no language model of this type. Choose "
            "another task, or log it with `mlflow.transformers`."
        )

    @cached_property
    def _has_tower_to_keep(self) -> bool:
        """Some types also have a class for their text alone, which would drop a vision tower that
        could be given images. Some checkpoints of such a type are published without its weights."""
        import transformers

        whole = compat.class_for(transformers.AutoModelForImageTextToText, self.stock_config)
        if not (
            whole and whole.__name__ == self.architecture and hasattr(self.config, "vision_config")
        ):
            return False
        if "mm_encoder_outputs" not in inspect.signature(cast(Any, whole).forward).parameters:
            return False
        return not self.has_weights or any(_TOWER.search(key) for key in self.tensors())

    @property
    def named_weights(self) -> str | None:
        """The file or index that the config names, which transformers reads before all others."""
        with self.reading("config.json"):
            return (self.json("config.json") or {}).get("transformers_weights")

    def weight_files(self) -> list[str]:
        """The names of the safetensors files. Empty if the checkpoint has none."""
        if named := self.named_weights:
            return self.shards(named) if named.endswith(".json") else [named]
        return [WEIGHTS] if self.path(WEIGHTS).is_file() else self.shards(WEIGHTS_INDEX)

    def shards(self, index: str) -> list[str]:
        with self.reading(index):
            content = self.json(index)
            return sorted(set(content["weight_map"].values())) if content else []

    @property
    def has_weights(self) -> bool:
        """A plan needs only the config."""
        names = self.weight_files()
        return bool(names) and all(self.path(name).is_file() for name in names)

    def tensors(self) -> dict[str, torch.Tensor]:
        """Views of the mapped files, of which only the headers are read. Refuses a missing or cut
        file."""
        found: dict[str, torch.Tensor] = {}
        for name in self.weight_files():
            try:
                with safe_open(self.path(name), framework="pt") as file:
                    found |= {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
            except FileNotFoundError:
                raise CheckpointError(f"The weight file {name} is missing.") from None
            except SafetensorError as error:
                raise CheckpointError(
                    f"The weight file {name} is truncated or damaged ({error}). Fetch it again."
                ) from None
        return found

    @cached_property
    def dtype(self) -> str:
        """The narrowest type that holds nearly all the weights exactly: a few norms or routers
        may be wider. Headers beat the config's claim."""
        declared = str(self.stock_config.dtype).removeprefix("torch.")
        stored: Counter[str] = Counter()
        for key, tensor in self.tensors().items() if self.has_weights else ():
            if key.endswith("weight") and tensor.dtype in FLOATS:
                stored[FLOATS[tensor.dtype]] += tensor.numel()
        if bulk := [name for name, count in stored.items() if count >= 0.99 * stored.total()]:
            return bulk[0]
        if (not stored or self.quantization_config) and declared in FLOATS.values():
            return declared
        return "float32"

    @property
    def quantization_config(self) -> dict[str, Any]:
        config = self.json("config.json") or {}
        places = (config, config.get("text_config") or {})
        return next(filter(None, (place.get("quantization_config") for place in places)), {})


def text_prefix(model: transformers.PreTrainedModel) -> str:
    """What the names of its language model's modules start with. Empty if it has no other."""
    if model.config.model_type not in classes_for(IMAGE_TEXT):
        return ""
    decoder = model.get_decoder()
    name = next((name for name, module in model.named_modules() if module is decoder), "")
    return name and f"{name}."
