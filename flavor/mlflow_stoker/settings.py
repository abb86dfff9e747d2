"""The settings: one validated, frozen object, with one name for each setting everywhere."""

import difflib
import json
import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, JsonValue

from .errors import SettingsError
from .validation import Count, Integer, Strict, nearest, validate

STRATEGIES = ("auto", "balanced", "sequential")
_PILLOWS_LIMIT = 178_956_970  # pixels, above which it opens no image
_UNITS = {"": 1, "b": 1} | {
    f"{prefix}{suffix}": base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}


def parse_size(value: Any) -> int:
    """Bytes, from a whole number or from text such as `15GiB` or `500 MB`."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([a-z]*)", str(value).strip().lower())
    if not match or match[2] not in _UNITS or (not match[2] and not float(match[1]).is_integer()):
        raise ValueError(f"{value!r} is not a size; write bytes, or a size such as '15GiB'")
    return int(float(match[1]) * _UNITS[match[2]])


def _device(value: Any, also: tuple[str, ...] = ()) -> str:
    name = str(value).strip().lower()
    if name in ("cpu", *also):
        return name
    if match := re.fullmatch(r"cuda|(?:cuda:)?(\d+)", name):
        return f"cuda:{int(match[1] or 0)}"
    raise ValueError(f"{value!r} is not a known device. {nearest(name, [*also, 'cpu', 'cuda:0'])}")


def _mapping_from_text(value: Any) -> Any:
    """Flags and variables spell a mapping as JSON, or as `key=value,key=value`."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        return json.loads(value)
    if isinstance(value, str) and "=" in value:
        pairs = (pair.partition("=") for pair in value.split(","))
        return {key.strip(): item for key, _, item in pairs}
    return value


def _json_from_text(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) else value


def _device_map(value: Any) -> str | dict[str, str]:
    value = _mapping_from_text(value)
    if isinstance(value, Mapping):
        return {str(module): _device(device, ("disk",)) for module, device in value.items()}
    return _device(value, (*STRATEGIES, "mps"))


def _max_memory(value: Any) -> int | dict[str, int]:
    value = _mapping_from_text(value)
    if isinstance(value, Mapping):
        return {_device(device, ("mps",)): parse_size(size) for device, size in value.items()}
    return parse_size(value)


def _tensor_parallel(value: Any) -> str | int:
    if not (match := re.fullmatch(r"auto|([1-9]\d*)", str(value).strip())):
        raise ValueError("should be 'auto', or a number of processes from 1 up")
    return int(match[1]) if match[1] else "auto"


def _adapters(value: Any) -> dict[str, str]:
    value = _mapping_from_text(value)
    if not isinstance(value, Mapping):
        raise ValueError("should give each adapter a name, as in legal=models:/legal/1")
    sources = {n: os.fspath(s) if isinstance(s, os.PathLike) else s for n, s in value.items()}
    if not all(isinstance(text, str) and text.strip() for text in (*sources, *sources.values())):
        raise ValueError("should have a name, and a folder, Hub id or model URI, for each adapter")
    return sources


def _source(value: Any) -> str:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or not text.strip():
        raise ValueError("should be a folder, a Hub id, a model URI or 'none'")
    return text


class Settings(Strict):
    """None leaves the choice to the planner or the task. The descriptions are the CLI's help."""

    device_map: Annotated[str | dict[str, str], BeforeValidator(_device_map)] = Field(
        "auto", description="auto, balanced, sequential, one device, or module=device pairs."
    )
    max_memory: Annotated[int | dict[str, int], BeforeValidator(_max_memory)] | None = Field(
        None, description="A cap for every device (8GiB), or for each (0=10GiB,cpu=30GiB)."
    )
    backend: Literal["auto", "reference", "cpu", "cuda"] = Field(
        "auto", description="The kernels: auto, reference (plain torch), cpu (compiled) or cuda."
    )
    dtype: Literal["auto", "float32", "float16", "bfloat16"] = Field(
        "auto", description="The type of the arithmetic: auto, float32, float16 or bfloat16."
    )
    quantization: Literal["none", "int8", "nf4"] | None = Field(
        None, description="none, int8 or nf4. Left out, the checkpoint is used as it is."
    )
    int8_threshold: float = Field(
        0.0, ge=0, description="bitsandbytes' outlier threshold; above 0, rows affect each other."
    )
    offload: Literal["none", "cpu", "disk"] = Field(
        "none", description="Where layers that do not fit may go: none, cpu or disk."
    )
    replicas: Count = Field(1, description="Copies of the model, each on its share of the GPUs.")
    tensor_parallel: Annotated[Literal["auto"] | int, BeforeValidator(_tensor_parallel)] = Field(
        "auto", description="auto, or the number of processes that share each layer."
    )
    adapters: Annotated[dict[str, str], BeforeValidator(_adapters)] | None = Field(
        None, description="LoRA adapters to hold beside the model, as name=source pairs."
    )
    max_context: Count | None = Field(
        None, description="The most tokens in one row, prompt and output together."
    )
    max_batch_tokens: Count | None = Field(None, description="The most tokens in one step.")
    max_sequences: Count | None = Field(None, description="The most rows in one step.")
    kv_cache_memory: Annotated[int, BeforeValidator(parse_size)] | None = Field(
        None, description="The size of each replica's KV cache, such as 2GiB."
    )
    prefix_cache: bool = Field(
        True, description="Compute a prefix once for all rows that share it."
    )
    max_draft_tokens: Integer | None = Field(
        None,
        ge=0,
        le=64,
        description="The most draft tokens for a row in a step; 0 for none.",
    )
    draft_model: Annotated[str, BeforeValidator(_source)] = Field(
        "none",
        description="A small model with the same tokenizer that proposes draft tokens, or none.",
    )
    max_queue: Count = Field(1024, description="The most calls that may wait to start.")
    timeout: Annotated[float, Field(gt=0)] | None = Field(
        None, description="Seconds after which a call's work is stopped."
    )
    truncation: Literal["error", "left", "right"] | None = Field(
        None, description="For overlong input: error, or cut it on the left or right."
    )
    max_image_pixels: Annotated[Count, Field(le=_PILLOWS_LIMIT)] = Field(
        2**26, description="The most pixels in an image, checked before it is decoded."
    )
    max_images: Integer = Field(16, ge=0, description="The most images in one row; 0 for none.")
    image_options: Annotated[dict[str, JsonValue], BeforeValidator(_json_from_text)] | None = Field(
        None, description="Options of a vision-language model's image processor, as JSON."
    )
    max_audio_seconds: Annotated[float, Field(gt=0)] = Field(
        3600, description="The longest audio in a row, checked before it is decoded."
    )
    on_error: Literal["record", "raise"] = Field(
        "record", description="For a bad row: record it in the error column, or raise."
    )
    tracing: bool = Field(False, description="Record each call as an MLflow span.")
    trust_remote_code: bool = Field(
        False, description="Run Python code from the checkpoint. Each load must give it again."
    )

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> "Settings":
        """Exactly these values, whatever the environment holds."""
        return validate(cls, values, SettingsError, "setting")

    @classmethod
    def resolve(cls, logged: Mapping[str, Any], arguments: Mapping[str, Any]) -> "Settings":
        """Load-time arguments beat the environment, which beats what was logged."""
        return cls.of({**logged, **_from_environment(), **cls.of(arguments).given()})

    def given(self) -> dict[str, Any]:
        """The values that someone chose, in a form that JSON and YAML hold."""
        return self.model_dump(exclude_unset=True)

    def variables(self) -> dict[str, str]:
        """The values that someone chose, as environment variables for another process."""
        return {
            variable_for(name): value if isinstance(value, str) else json.dumps(value)
            for name, value in self.given().items()
        }


def variable_for(name: str) -> str:
    return f"STOKER_{name.upper()}"


def _from_environment() -> dict[str, Any]:
    found: dict[str, Any] = {}
    for variable, value in os.environ.items():
        name = variable.removeprefix("STOKER_").lower()
        if not variable.startswith("STOKER_") or not value:
            continue
        # Only near misses are refused: Kubernetes, for one, sets STOKER_PORT for its own ends.
        if difflib.get_close_matches(name, Settings.model_fields, cutoff=0.8):
            try:
                found |= Settings.of({name: value}).given()
            except SettingsError as error:
                raise SettingsError(f"In the environment variable {variable}: {error}") from None
    return found
