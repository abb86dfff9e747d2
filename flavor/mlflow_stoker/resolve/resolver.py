"""The one way from whatever names a model to the folders that a log, a plan or a load reads."""

from __future__ import annotations

import os
import shutil
import tempfile
import weakref
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import CheckpointError, SettingsError
from ..model_info.checkpoint import Checkpoint, Head
from ..model_info.engine_config import naming_the_draft
from ..settings import Settings
from . import adapters, files, hub, in_memory, lora_merge, overrides
from .adapters import OWN
from .logged import LoggedModel, is_logged
from .manifest import FLAVOR, Origin, require_consent
from .source import Resolved, Source
from .store import store_checkpoint

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Resolver(ExitStack):
    """It owns the scratch folders, so what it returns can be read until it is closed.

    A reference is a Hub id, a folder, a model URI, a model in memory, a `LoggedModel` or a
    `Source`. `ConvertingResolver` adds the models of other flavors.
    """

    head: Head | None = None  # that the model is wanted for, which says what files it needs
    needed: tuple[str, ...] = ()  # the files that its task reads, if it has them

    def __init__(
        self,
        given: Settings | None = None,
        *,
        defaults: Mapping[str, Any] | None = None,
        config_only: bool = False,
        parent: Path | None = None,
    ) -> None:
        """The `given` settings beat those that were logged, which beat `defaults`. With
        `config_only` no model's weights are fetched. The scratch folders are made in `parent`."""
        super().__init__()
        self._given, self._defaults = given.given() if given else {}, defaults or {}
        self._config_only, self._parent = config_only, parent
        self._code = self._settings_over({}).trust_remote_code

    def resolve(
        self,
        reference: object,
        *,
        revision: str | None = None,
        base: object = None,
        merge: bool | None = None,
        pooling: str | None = None,
        tokenizer: PreTrainedTokenizerBase | None = None,
    ) -> Resolved:
        """An adapter is merged into its `base`, which is otherwise the one that it names. One that
        was logged unmerged stays so, unless `merge` is True. False keeps any adapter unmerged."""
        source, merged = self._open_model(reference, revision, base, merge)
        source = self._convert(source)
        if source.is_adapter:
            model = self._open_unmerged(source, base, pin=merge is False)
            if tokenizer is not None:
                adapters.require_same_tokenizer(OWN, tokenizer, model.checkpoint)
        else:
            source = self._override(source, pooling, tokenizer)
            settings = self._settings_over(source.defaults.settings)
            model = Resolved(source, source, source.defaults, settings, merged=merged)
        model = self.add_adapters(model, model.chosen.adapters or {})
        return replace(model, draft=self._open_draft(model))

    def add_adapters(self, model: Resolved, references: Mapping[str, str | Source]) -> Resolved:
        """The model with these adapters beside it, by name."""
        if references and model.defaults.compatible:
            raise SettingsError(
                "A compatible model cannot take `adapters`, since its callers cannot choose one. "
                "Log it again with compatible=False."
            )
        held, stored = dict(model.adapters), model.defaults.settings.get("adapters") or {}
        for name, reference in references.items():
            if name == OWN and model.is_unmerged:
                raise SettingsError(
                    f"{OWN!r} is this model's own adapter. Give the other a new name."
                )
            if name in held:
                raise SettingsError(f"The model has an adapter {name!r} already. Use another name.")
            if reference in stored.values():  # it was checked when it was logged with the model
                if model.merged:
                    raise SettingsError(
                        f"Merging would change the base of the stored adapter {name!r}. Pass "
                        "merge=False to keep both, or adapters={} to leave that one behind."
                    )
                folder = Checkpoint(model.source.folder).path(str(reference))
                held[name] = Source(folder, identity=model.source.identity)
            else:
                adapter = self.open_adapter(name, reference)
                adapters.require_base(name, adapter, model.base)
                held[name] = self._prepare_adapter(name, adapter, model.base)
        return replace(model, adapters=held)

    def reach(self, uri: str) -> LoggedModel:
        """A model of any flavor, of which only MLmodel is fetched."""
        return self.enter_context(closing(LoggedModel(uri, self.new_folder())))

    def locate(self, uri: str | os.PathLike[str]) -> LoggedModel:
        """A model of this flavor, of which only MLmodel is fetched."""
        logged = self.reach(uri := os.path.expanduser(uri))
        if FLAVOR not in logged.flavors:
            raise CheckpointError(
                f"{uri} has the flavors {list(logged.flavors)}, and not {FLAVOR}. To convert a "
                "model of `mlflow.transformers` or `mlflow.sentence_transformers`, pass its URI to "
                "`log_model` or `stoker log`."
            )
        return logged

    def pin(self, reference: str) -> str:
        """With an alias or a stage replaced by the version that it stands for."""
        is_registered = reference.startswith("models:/")
        return self.reach(reference).uri if is_registered else reference

    def open_adapter(self, name: str, reference: str | Source) -> Source:
        """With its weights, since a plan counts them too."""
        try:
            adapter = self._open(reference, None, Head.GENERATE, config_only=False)
            adapter.check_weights()
        except CheckpointError as error:
            raise CheckpointError(f"Cannot open the adapter {name!r}: {error}") from None
        if not adapter.is_adapter:
            raise CheckpointError(
                f"The adapter {name!r} is a whole model: {reference} has no {files.ADAPTER_CONFIG}."
                " An adapter is logged whole unless `log_model` is given merge=False."
            )
        return adapter

    def open_base(self, adapter: Source, given: object = None) -> Source:
        """The base that the user has `given`, or else the one that the adapter names."""
        config = lora_merge.read_config(Checkpoint(adapter.folder))
        named = adapter.base or (config.get("base_model_name_or_path"), config.get("revision"))
        name, commit = named if given is None else (given, None)
        remedy = (
            "It must be within reach wherever the adapter is loaded."
            if adapter.is_logged and given is None
            else "Pass a model URI, a Hub id or a folder as `base`, or set "
            f"`base_model_name_or_path` in {files.ADAPTER_CONFIG}."
        )
        if not name:
            raise CheckpointError(f"The adapter does not name its base model. {remedy}")
        commit = None if commit and Path(str(name)).exists() else commit
        head = lora_merge.HEADS.get(config.get("task_type") or "")
        try:
            base = self._open(name, commit, head, config_only=self._config_only)
        except CheckpointError as error:
            raise CheckpointError(f"Cannot open the adapter's base: {error} {remedy}") from None
        if base.is_adapter:
            raise CheckpointError(
                f"The adapter's base, {name}, is itself an adapter. Log it merged."
            )
        return base

    def convert_pickles(self, source: Source, head: Head) -> Source:
        """A load reads only safetensors."""
        if (checkpoint := source.checkpoint(self._code)).compiled:  # logging has converted them
            return source
        weights = (*files.list_weights(checkpoint), *files.list_companions(checkpoint))
        if self._config_only or not any(files.PICKLED in name for name in weights):
            return source
        store_checkpoint(checkpoint, head, "none", folder := self.new_folder())
        return replace(source, folder=folder)

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._scratch))

    @cached_property
    def _scratch(self) -> Path:
        """Made on first use, and removed even if the resolver is only dropped."""
        folder = Path(tempfile.mkdtemp(prefix="stoker-", dir=self._parent))
        self.callback(weakref.finalize(self, _remove_scratch, folder, os.getpid()))
        return folder

    def _settings_over(self, logged: Mapping[str, Any]) -> Settings:
        return Settings.of({**self._defaults, **logged, **self._given})

    def _open(
        self, reference: object, revision: str | None, head: Head | None, *, config_only: bool
    ) -> Source:
        """As it is: an adapter stays one."""
        if isinstance(reference, str) and _is_hub_id(reference):
            folder = self.new_folder()
            fetch = partial(hub.fetch, config_only=config_only, code=self._code, needed=self.needed)
            commit = fetch(reference, revision, folder, head=head)
            origin = Origin.from_card(folder, reference, commit)
            return Source(folder, origin, address=(reference, commit))
        if revision is not None:
            raise SettingsError(
                "`revision` applies only to a Hub id. Leave it out for this source."
            )
        if isinstance(reference, str | os.PathLike):
            if not is_logged(text := os.path.expanduser(reference)):
                return self._open_path(text, config_only)
            reference = self.reach(text)
        if isinstance(reference, LoggedModel):
            source = self._open_logged(reference, head, config_only)
            reference = replace(source, identity=reference.identity, address=(reference.uri, None))
        if not isinstance(reference, Source):
            return self._open_in_memory(reference, head, config_only)
        require_consent(reference.remote_code, self._code)
        return reference

    def _open_path(self, text: str, config_only: bool) -> Source:
        path = Path(text).absolute()
        files.refuse_gguf(files.list_files(path) if path.is_dir() else [path.name])
        if config_only and path.is_file():
            return Source(shutil.copyfile(path, self.new_folder() / "config.json").parent)
        if not path.is_dir():
            raise CheckpointError(f"There is no folder {text}.")
        name, commit = path.name, None
        if path.parent.name == "snapshots":  # in the Hub's cache
            name, commit = path.parents[1].name.removeprefix("models--").replace("--", "/"), name
        return Source(path, Origin.from_card(path, name, commit), address=(str(path), None))

    def _open_logged(self, logged: LoggedModel, head: Head | None, config_only: bool) -> Source:
        if FLAVOR not in logged.flavors:
            raise CheckpointError(
                f"This model has the flavors {list(logged.flavors)}, and none of {FLAVOR}, "
                "transformers and sentence_transformers."
            )
        source = Source.stored(logged.fetch_checkpoint(config_only), verify=not config_only)
        return replace(source, is_checked=logged.is_checked)

    def _open_in_memory(self, reference: object, head: Head | None, config_only: bool) -> Source:
        return in_memory.write_model(reference, self.new_folder(), head, config_only=config_only)

    def _convert(self, source: Source) -> Source:
        """The step in which a subclass turns another flavor's defaults into ours."""
        return source

    def _open_model(
        self, reference: object, revision: str | None, base: object, merge: bool | None
    ) -> tuple[Source, Source | None]:
        """The model, and the adapter that was merged into it, if there was one."""
        if merge is False and revision is None and in_memory.holds_adapter(reference):
            reference = in_memory.write_adapter(reference, self.new_folder())
        head = Head.GENERATE if merge is False else self.head
        source = self._open(reference, revision, head, config_only=self._config_only)
        if merge is False and not source.is_adapter:
            raise SettingsError("merge=False applies only to a LoRA adapter. Leave it out.")
        if base is not None and not source.is_adapter:
            raise SettingsError("`base` applies only to the files of an adapter. Leave it out.")
        if source.is_adapter and (merge or (merge is None and not source.is_logged)):
            return self._merge(source, base, self._settings_over({}).dtype), source
        return self._check_code(source), None

    def _check_code(self, source: Source) -> Source:
        """Before transformers reads any of its files."""
        source.checkpoint(self._code)
        if self._code and (source.folder / files.CUSTOM_GENERATE).is_file():
            raise CheckpointError(
                f"The checkpoint replaces generation with {files.CUSTOM_GENERATE}, which is not "
                "supported. To decode in the usual way, remove that folder from a copy of it."
            )
        return source

    def _merge(self, adapter: Source, given: object, dtype: str) -> Source:
        adapter.checkpoint(self._code)
        base, folder = self.open_base(adapter, given), self.new_folder()
        for each in (adapter, base):
            each.check_weights()
        files.copy_files(Checkpoint(base.folder), base.defaults.included, folder)
        own = Checkpoint(adapter.folder, trust_remote_code=self._code)
        under = base.checkpoint(self._code)
        lora_merge.merge(own, under, folder, dtype, config_only=self._config_only)
        named, license = adapter.origin, adapter.origin.license or base.origin.license
        params = {name: v for name, v in adapter.defaults.params.items() if name != "adapter"}
        merged = replace(
            adapter,
            folder=folder,
            origin=Origin(named.name, named.revision, license, base=base.origin.label),
            defaults=replace(adapter.defaults, params=params, included=base.defaults.included),
            remote_code=base.remote_code,
            unchecked={},
            unknown_pooling=adapter.unknown_pooling or base.unknown_pooling,
        )
        return self._check_code(merged)

    def _open_unmerged(self, adapter: Source, given: object, *, pin: bool) -> Resolved:
        """With `pin`, its origin comes to name this very base. Otherwise it must do so already."""
        adapter.check_weights()
        base = self.open_base(adapter, given)
        if pin:
            adapter = adapters.pin_base(adapter, base, self._scratch)
        else:
            adapters.require_base(OWN, adapter, base)
            if not self._config_only:
                adapters.require_same_files(adapter, base)
        defaults = adapters.inherit_defaults(adapter.defaults, base.defaults)
        held = {OWN: self._prepare_adapter(OWN, adapter, base)}
        return Resolved(adapter, base, defaults, self._settings_over(defaults.settings), held)

    def _prepare_adapter(self, name: str, adapter: Source, base: Source) -> Source:
        """Refuses one that cannot run beside `base`, and converts a pickle."""
        own = Checkpoint(adapter.folder, trust_remote_code=self._code)
        adapters.require_runnable(name, own, base.checkpoint(self._code))
        if own.path(files.ADAPTER_WEIGHTS[0]).is_file():
            return adapter
        return replace(adapter, folder=adapters.convert_pickle(own, self.new_folder()))

    def _override(
        self, source: Source, pooling: str | None, tokenizer: PreTrainedTokenizerBase | None
    ) -> Source:
        if pooling is not None:
            source = overrides.set_pooling(source, pooling, self.new_folder())
        elif source.unknown_pooling and not self._config_only:
            raise CheckpointError(
                "The embedder's pooling is unknown, since it is declared where the model came "
                f"from. {source.unknown_pooling} Or log it with `pooling`, such as 'mean' or 'cls',"
                " and with normalize=True if its vectors should have unit length."
            )
        if tokenizer is not None:
            source = overrides.set_tokenizer(source, tokenizer, self.new_folder())
        return source

    def _open_draft(self, model: Resolved) -> Source | None:
        if (reference := model.chosen.draft_model) == "none":
            return None
        if reference == model.defaults.settings.get("draft_model"):  # stored with the model
            return Source(Path(reference), Origin(model.source.origin.draft_model))
        with naming_the_draft():
            draft = self._open(reference, None, Head.GENERATE, config_only=self._config_only)
            draft = (
                self._merge(draft, None, "auto") if draft.is_adapter else self._check_code(draft)
            )
            draft.check_weights()
            _require_same_tokens(model.checkpoint, draft.checkpoint(self._code))
            return self.convert_pickles(draft, Head.GENERATE)


def _is_hub_id(text: str) -> bool:
    is_path = not text or text.startswith((".", "/", "~")) or Path(text).exists()
    return not (is_path or is_logged(text))


def _remove_scratch(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # a forked child's parent needs the files
        shutil.rmtree(folder, ignore_errors=True)


def _require_same_tokens(model: Checkpoint, draft: Checkpoint) -> None:
    """Added tokens may differ, as between a base model and its tuned form. That costs draft
    tokens."""
    if not (files.has_vocabulary(model) and files.has_vocabulary(draft)):
        return  # a plan needs only the configs
    added = {id for each in (model, draft) for id in each.tokenizer.added_tokens_decoder}
    ours, theirs = (
        {token: id for token, id in each.tokenizer.get_vocab().items() if id not in added}
        for each in (model, draft)
    )
    if ours != theirs:
        raise SettingsError(
            "The `draft_model` has another tokenizer than the model, so its draft tokens would be "
            "wrong. Choose a small model of the same family."
        )
