"""Fetches from the Hugging Face Hub only the files that a model needs."""

from collections.abc import Iterable
from pathlib import Path

from ..model_info.checkpoint import (
    WEIGHTS,
    Checkpoint,
    Head,
    is_generating,
    tuned_head,
)
from ..model_info.processors import declared_for_audio, declared_for_images
from ..model_info.sentence_config import TRANSFORMER_CONFIGS
from . import files
from .peft_folder import HEADS
from .repository import Repository


def fetch(
    repo: str,
    revision: str | None,
    target: Path,
    *,
    config_only: bool,
    code: bool,
    head: Head | None = None,
) -> str | None:
    """Fill `target` with links into the Hub cache. Returns the commit, if it is known."""
    files.refuse_gguf([repo])
    hub = _Fetch(repo, revision, target)
    files.refuse_gguf(hub.repository.listed)
    names = [*files.USUAL, *sorted(hub.repository.listed)]
    hub.get(files.small_files(names, config_only=config_only, code=code))
    hub.get(files.matching(names, ["[0-9]*_*/config.json"]))  # sentence-transformers' modules
    if code:  # without a listing, the modules are found from `auto_map` and from their imports
        files.own_code(hub.checkpoint, lambda name: hub.get_first([name]))
    head = head or likely_head(hub.checkpoint)
    hub.get_modules(head, weights=not config_only)
    if not config_only:
        if head.modality != "text":
            hub.get_processor()
        if head.has_tokenizer:
            hub.get_tokenizer(head)
        hub.get_weights()
    return hub.repository.commit


def fetch_companions(repo: str, revision: str | None, target: Path, head: Head) -> None:
    """Only what a model in memory does not carry: its card, and the modules around it."""
    hub = _Fetch(repo, revision, target)
    wanted = [
        "config.json",
        *files.CARD,
        *(files.SENTENCE_TRANSFORMERS if head is not Head.GENERATE else ()),
    ]
    hub.get(files.matching([*files.USUAL, *sorted(hub.repository.listed)], wanted))
    hub.get_modules(head, weights=head is Head.EMBED)


def likely_head(checkpoint: Checkpoint) -> Head:
    """From the JSON alone, since the config's class may be code that is not trusted."""
    config = checkpoint.json("config.json") or {}
    architecture = (config.get("architectures") or [""])[0]
    task = (checkpoint.json(files.ADAPTER_CONFIG) or {}).get("task_type") or ""
    head = tuned_head(architecture) or HEADS.get(task)
    if declared_for_audio(checkpoint) and (
        config.get("is_encoder_decoder") or "CTC" in architecture
    ):
        return Head.TRANSCRIBE
    body = Head.EMBED_IMAGE if declared_for_images(checkpoint) else Head.EMBED
    head = head or (Head.GENERATE if is_generating(architecture) else body)
    return Head.EMBED if head is Head.GENERATE and checkpoint.json("modules.json") else head


class _Fetch:
    """Some files name others, so they are fetched in steps. Each step refuses to go on without a
    file that would change the answers, unless the repository is known not to have it."""

    def __init__(self, repo: str, revision: str | None, target: Path) -> None:
        self.repository = Repository(repo, revision)
        self.checkpoint = Checkpoint(target)

    def get(self, names: Iterable[str]) -> list[str]:
        links = {name: self.checkpoint.path(name) for name in names}
        found = self.repository.get(links)
        for name in found:
            if not links[name].exists():
                links[name].parent.mkdir(parents=True, exist_ok=True)
                links[name].symlink_to(self.repository.found[name].absolute())
        return found

    def get_first(self, options: list[str]) -> str | None:
        found = next((name for name in options if self.get([name])), None)
        if found is None:
            self.repository.require_known(options)
        return found

    def get_modules(self, head: Head, *, weights: bool) -> None:
        labels = (self.checkpoint.json("config.json") or {}).get("id2label") or ()
        if head is Head.EMBED or (
            head is Head.CLASSIFY and len(labels) == 1
        ):  # which may be a ranker
            self.repository.require_known(["modules.json"])
        if head is Head.GENERATE or not self.checkpoint.json("modules.json"):
            return
        self.repository.require_known(["config_sentence_transformers.json"])
        self.get_first(list(TRANSFORMER_CONFIGS))
        for folder, kind in files.modules(self.checkpoint).items():
            self.get([f"{folder}/config.json"])
            if kind != "Normalize":
                self.repository.require_known([f"{folder}/config.json"])
            if weights and kind == "Dense":
                self.get_first([f"{folder}/{WEIGHTS}", f"{folder}/{files.PICKLED}"])

    def get_processor(self) -> None:
        if not (declared_for_images(self.checkpoint) or declared_for_audio(self.checkpoint)):
            self.repository.require_known(files.PROCESSOR)

    def get_tokenizer(self, head: Head) -> None:
        self.repository.require_known(["tokenizer_config.json", "tokenizer.json"])
        declared = self.checkpoint.json("tokenizer_config.json") or {}
        self.get(declared.get("fast_tokenizer_files") or ())
        config = self.checkpoint.json("config.json")
        if config and (
            head is Head.GENERATE or (head is Head.TRANSCRIBE and config.get("is_encoder_decoder"))
        ):
            self.repository.require_known(["generation_config.json"])
        if head is Head.GENERATE and not declared.get("chat_template"):
            self.repository.require_known(["chat_template.jinja"])

    def get_weights(self) -> None:
        if self.checkpoint.json(files.ADAPTER_CONFIG) is not None:
            self.get_first(list(files.ADAPTER_WEIGHTS))
        elif entry := self.get_first(files.weight_entries(self.checkpoint)):
            self.get(parts := files.weights_from(entry, self.checkpoint))
            self.repository.require_known(parts)
