"""Which files of a checkpoint are needed, and copying them."""

import ast
import json
import os
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from fnmatch import fnmatch
from itertools import chain
from pathlib import Path
from typing import Any

from ..errors import CheckpointError, SettingsError
from ..logs import progress
from ..model_info.checkpoint import REMAINDERS, WEIGHTS, WEIGHTS_INDEX, Checkpoint, Head, tuned_head
from ..model_info.compiled import FOLDER, SPEC
from ..model_info.decision import FILES as DECISION
from ..model_info.processors import CONFIGS as PROCESSOR
from ..model_info.sentence_config import TRANSFORMER_CONFIGS
from .checksums import is_litter

PICKLED = "pytorch_model.bin"
PICKLED_INDEX = f"{PICKLED}.index.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
CARD = ("README.md", "LICENSE*", "LICENCE*", "NOTICE*")
SENTENCE_TRANSFORMERS = (
    "modules.json",
    "config_sentence_transformers.json",
    "sentence_*_config.json",  # "bert" today; older releases wrote the model's family
)
# Some quantizers describe their weights here, and say nothing in config.json.
QUANTIZATION = ("hf_quant_config.json", "quant*_config.json")
_DESCRIPTIONS = (
    "config.json",
    ADAPTER_CONFIG,
    "generation_config.json",
    "tokenizer_config.json",
    *PROCESSOR,
    *SENTENCE_TRANSFORMERS,
    *QUANTIZATION,
    *DECISION,
)
NEED_A_LIBRARY = ("*.model", "*.spm", "*.tiktoken")  # sentencepiece or tiktoken reads these
VOCABULARIES = ("tokenizer.json", "tekken.json", "vocab*.json", "vocab*.txt", *NEED_A_LIBRARY)
TOKENIZER = (
    *VOCABULARIES,
    "merges.txt",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
)
CUSTOM_GENERATE = "custom_generate/generate.py"
# A checkpoint's own code may read any of these.
_DATA = ("*.json", "*.txt", "*.yaml", "*.yml", "*.jinja", "*.csv", "*.tsv", "*.codes", "*.vocab")
_NOT_DATA = ("*.index.json", "stoker*.json", "trainer_state.json")
# What to ask a Hub for when it does not list its files: the patterns above, as they are spelt.
USUAL = (
    *(name for name in (*_DESCRIPTIONS, *TOKENIZER) if "*" not in name),
    *TRANSFORMER_CONFIGS,
    *("quantize_config.json", "quant_config.json", "quantization_config.json"),
    *("vocab.json", "vocab.txt", "chat_template.jinja", "chat_template.json"),
    *("tokenizer.model", "spiece.model", "spm.model", "sentencepiece.bpe.model", "tiktoken.model"),
    *("source.spm", "target.spm"),
    *("README.md", "LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE", CUSTOM_GENERATE),
)


def select(names: Iterable[str], patterns: Iterable[str]) -> list[str]:
    """As in a shell, `*` does not cross a slash."""
    patterns = list(patterns)
    return [
        name
        for name in names
        if any(name.count("/") == p.count("/") and fnmatch(name, p) for p in patterns)
    ]


def list_small_files(
    names: Iterable[str], config_only: bool = False, code: bool = False
) -> list[str]:
    """The files that are needed besides the weights and the companions. With `code`, also all
    that a checkpoint's code might be or read: those are for fetching, and never for storing."""
    names = list(names)
    patterns = [*_DESCRIPTIONS, *(["*.py", CUSTOM_GENERATE] if code else [])]
    if not config_only:
        patterns += [*TOKENIZER, *CARD, *(_DATA if code else [])]
    unwanted = select(names, _NOT_DATA)
    return [name for name in select(names, patterns) if name not in unwanted]


def has_vocabulary(checkpoint: Checkpoint) -> bool:
    return bool(select(list_files(checkpoint.folder), VOCABULARIES))


def list_spare_vocabularies(names: Iterable[str]) -> list[str]:
    """Stored only if the tokenizer cannot do without: they need a library, or may be data."""
    found = select(names, VOCABULARIES)
    return [name for name in found if name not in USUAL or select([name], NEED_A_LIBRARY)]


def refuse_gguf(names: Iterable[str]) -> None:
    """Unless weights that we can read lie beside it."""
    names = list(names)
    gguf = [name for name in names if name.lower().endswith(".gguf")]
    if gguf and not select(names, ("*.safetensors", "*.bin")):
        raise CheckpointError(
            f"{gguf[0]} is a GGUF file, which is llama.cpp's format and is not supported. Start "
            "from the safetensors checkpoint that it was made from, and set `quantization` to "
            "'int8' or 'nf4'."
        )


def list_weight_entries(checkpoint: Checkpoint) -> list[str]:
    """The weight files, or indexes of shards, that a load could start from, best first."""
    named = checkpoint.named_weights
    return [named] if named else [WEIGHTS, WEIGHTS_INDEX, PICKLED, PICKLED_INDEX]


def list_weights_from(entry: str, checkpoint: Checkpoint) -> list[str]:
    """`entry`, its shards, and any files that this kind of model keeps beside them."""
    import transformers

    kind = (checkpoint.json("config.json") or {}).get("model_type")
    known = kind in transformers.CONFIG_MAPPING  # its `get` finds nothing, since it loads lazily
    config = transformers.CONFIG_MAPPING[kind] if known else None
    shards = checkpoint.shards(entry) if entry.endswith(".json") else []
    return [entry, *shards, *getattr(config, "extra_files", ())]


def list_weights(checkpoint: Checkpoint) -> list[str]:
    """One format of the model's own weights. Empty if it has none."""
    entries = list_present(checkpoint, list_weight_entries(checkpoint))
    names = [*list_weights_from(entries[0], checkpoint), REMAINDERS] if entries else []
    return list_present(checkpoint, names)


def read_modules(checkpoint: Checkpoint) -> dict[str, str]:
    """The folder of each sentence-transformers module after the transformer, and its kind."""
    with checkpoint.reading("modules.json"):
        listed = checkpoint.json("modules.json") or []
        return {m["path"]: m["type"].rpartition(".")[2] for m in listed if m["path"]}


def list_companions(checkpoint: Checkpoint) -> list[str]:
    """The files that sentence-transformers adds to a model, with its modules' weights."""
    names = select(list_files(checkpoint.folder), SENTENCE_TRANSFORMERS)
    for folder in read_modules(checkpoint):
        names += list_present(checkpoint, [f"{folder}/config.json"])
        names += list_present(checkpoint, [f"{folder}/{WEIGHTS}", f"{folder}/{PICKLED}"])[:1]
    return names


def companions_suit(origin: Checkpoint, head: Head) -> bool:
    """Whether they still describe a model that was tuned from `origin`. A classifier that began as
    an embedder has left its pooling behind, and the other way round."""
    classes = (origin.json("config.json") or {}).get("architectures") or [""]
    return (Head.EMBED if head is Head.SPARSE_EMBED else head) == (
        tuned_head(classes[0]) or Head.EMBED
    )


def list_own_classes(checkpoint: Checkpoint) -> list[str]:
    """The classes, as "module.Class", that the checkpoint's own code provides."""
    found: list[str] = []
    for name in ("config.json", "tokenizer_config.json", *PROCESSOR):
        with checkpoint.reading(name):
            for key, declared in _walk_items(checkpoint.json(name)):
                if key == "auto_map" and declared:
                    for entry in declared.values() if isinstance(declared, dict) else declared:
                        found += filter(None, entry if isinstance(entry, list) else [entry])
    return found


def _walk_items(content: Any) -> Iterator[tuple[str, Any]]:
    """At every depth, since the parts of a model or a processor have configs within its own."""
    for key, value in content.items() if isinstance(content, dict) else ():
        yield key, value
        yield from _walk_items(value)


def refuse_reaching_out(checkpoint: Checkpoint) -> None:
    """transformers would fetch and run a kernel that a config names, and read any file of this
    host as a vocabulary."""
    for key, value in _walk_items(checkpoint.json("config.json")):
        if key.endswith("_implementation") and "/" in str(value):
            raise CheckpointError(
                f"`{key}` in config.json would run code from the Hub: {value!r:.200}. Remove it "
                "from a copy of the checkpoint."
            )
    for key, value in _walk_items(checkpoint.json("tokenizer_config.json")):
        if key in ("vocab", "merges") and isinstance(value, str):
            raise CheckpointError(
                f"`{key}` in tokenizer_config.json names a file outside its folder: {value!r:.200}."
            )


def list_own_code(checkpoint: Checkpoint, fetch: Callable[[str], object] = str) -> list[str]:
    """The files of those classes, and all that they import from beside them. Each is given to
    `fetch` before it is looked for."""
    from transformers.dynamic_module_utils import get_relative_imports

    modules = (name.rpartition(".")[0] for name in list_own_classes(checkpoint) if "--" not in name)
    waiting, found = [f"{module}.py" for module in modules], []
    while waiting:
        fetch(name := waiting.pop())
        if name not in found and checkpoint.path(name).is_file():
            found.append(name)
            with checkpoint.reading(name):
                imported = get_relative_imports(checkpoint.path(name))
            waiting += ((Path(name).parent / f"{module}.py").as_posix() for module in imported)
    return sorted(found)


def list_included(checkpoint: Checkpoint, patterns: Iterable[str]) -> list[str]:
    """The files that the user names, to be stored with the checkpoint."""
    names: set[str] = set()
    for pattern in map(str, filter(None, patterns)):
        exact = checkpoint.path(pattern)
        paths = exact.rglob("*") if exact.is_dir() else checkpoint.folder.glob(pattern)
        found = {
            p.relative_to(checkpoint.folder).as_posix() for p in (exact, *paths) if p.is_file()
        }
        if not (found := {name for name in found if not is_litter(name)}):
            raise SettingsError(
                f"`include` names {pattern}, which is no visible file of the source."
            )
        names |= found
    if checkpoint.path(SPEC).is_file():  # each logging compiles anew
        names = {name for name in names if not name.startswith(f"{FOLDER}/")}
    return sorted(names - {"stoker.json"})


def list_mentioned_data(checkpoint: Checkpoint) -> list[str]:
    """The files that would not be stored, though its code spells out their names."""
    spelt = set()
    for name in list_own_code(checkpoint):
        with checkpoint.reading(name):
            nodes = ast.walk(ast.parse(checkpoint.path(name).read_bytes()))
        spelt |= {str(n.value).split("/")[-1] for n in nodes if isinstance(n, ast.Constant)}
    names = list_files(checkpoint.folder)
    stored = {*list_small_files(names), *_NOT_DATA}
    stored -= {*list_spare_vocabularies(names)}
    return [n for n in select(names, _DATA) if n in spelt and not select([n], stored)]


def list_present(checkpoint: Checkpoint, names: list[str]) -> list[str]:
    return [name for name in names if checkpoint.path(name).is_file()]


def list_files(folder: Path) -> list[str]:
    """Names at the top of a folder and one level down, which is as deep as transformers reads.
    Stored adapters and included files may lie deeper."""
    paths = (*folder.glob("*"), *folder.glob("*/*"))
    return sorted(path.relative_to(folder).as_posix() for path in paths if path.is_file())


def require_inside(root: Path, path: Path) -> None:
    """Neither `path` nor anything under it may lead out of `root`, by its name or as a link."""
    inside = os.path.realpath(root)
    for each in chain([path], path.rglob("*")):
        if not Path(os.path.realpath(each)).is_relative_to(inside):
            raise CheckpointError(
                f"The model names or links to a file outside its folder: {each}. If you made that "
                "link, copy the model with `cp -rL`."
            )


def overlay(
    source: Path, target: Path, written: Mapping[str, Any], without: Collection[str] = ()
) -> None:
    """Makes `target` a view of `source`, in which the `written` JSON files have new contents."""
    for name, content in written.items():
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (target / name).write_text(json.dumps(content, indent=2), encoding="utf-8")
    # `rglob` enters no linked folder, which is linked whole unless a file in it changes.
    opened = {source / parent for name in (*written, *without) for parent in Path(name).parents}
    paths = {*source.rglob("*"), *(path for folder in opened for path in folder.glob("*"))}
    leaves = paths - {path.parent for path in paths}
    for name in {path.relative_to(source).as_posix() for path in leaves} - {*without}:
        if not (link := target / name).exists():
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to((source / name).absolute())


def copy_files(source: Checkpoint, names: Iterable[str], target: Path) -> None:
    """Copies contents, so that the links in a Hub cache become files."""
    sizes = {name: source.path(name).stat().st_size for name in names}
    with progress(sum(sizes.values()), "Copying", "B", unit_scale=True, leave=False) as bar:
        for name, size in sizes.items():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source.path(name), target / name)
            bar.update(size)
