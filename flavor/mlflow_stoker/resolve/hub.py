"""Fetches from the Hugging Face Hub only the files that a model needs, one by one, as
`from_pretrained` does.

Mirrors differ in all else: a listing may be refused, partial, or of another commit. So a listing
only saves requests, and the commit is the one that the files came with.
"""

import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from types import ModuleType

import huggingface_hub as hub

from ..errors import CheckpointError, describe
from ..logs import logger
from ..model_info.checkpoint import WEIGHTS, Checkpoint, Head, is_generating, tuned_head
from ..model_info.processors import declared_for_audio, declared_for_images
from ..model_info.sentence_config import TRANSFORMER_CONFIGS
from . import files
from .lora_merge import HEADS

_PATIENCE = 60  # seconds; by default the Hub's client would wait for ever on a silent server
_FIRST = ("config.json", files.ADAPTER_CONFIG)  # every model has one of these
_COMMIT = re.compile("[0-9a-f]{40}")


def fetch(
    repo: str,
    revision: str | None,
    target: Path,
    *,
    config_only: bool,
    code: bool,
    head: Head | None = None,
    needed: Iterable[str] = (),
) -> str | None:
    """Fill `target` with links into the Hub cache. Returns the commit, if it is known.
    Each of the `needed` files must be there, or be known not to exist."""
    files.refuse_gguf([repo])
    fetcher = _Fetcher(repo, revision, target)
    files.refuse_gguf(fetcher.repository.listed)
    fetcher.get(files.list_small_files(fetcher.names, config_only=config_only, code=code))
    fetcher.repository.require_known(() if config_only else needed)
    fetcher.get(files.select(fetcher.names, ["[0-9]*_*/config.json"]))  # an embedder's modules
    if code:  # without a listing, the modules are found from `auto_map` and from their imports
        files.list_own_code(fetcher.checkpoint, lambda name: fetcher.get_first([name]))
    head = head or guess_head(fetcher.checkpoint)
    fetcher.get_modules(head, weights=not config_only)
    if not config_only:
        if head.modality != "text":
            fetcher.get_processor()
        if head.has_tokenizer:
            fetcher.get_tokenizer(head)
        fetcher.get_weights()
    return fetcher.repository.commit


def fetch_companions(repo: str, revision: str | None, target: Path, head: Head) -> None:
    """Only what a model in memory does not carry: its card, and the modules around it."""
    fetcher = _Fetcher(repo, revision, target)
    modules = files.DECISION if head is Head.GENERATE else files.SENTENCE_TRANSFORMERS
    fetcher.get(files.select(fetcher.names, ["config.json", *files.CARD, *modules]))
    fetcher.get_modules(head, weights=head is Head.EMBED)


def guess_head(checkpoint: Checkpoint) -> Head:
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


class _Fetcher:
    """Some files name others, so they are fetched in steps. Each step refuses to go on without a
    file that would change the answers, unless the repository is known not to have it."""

    def __init__(self, repo: str, revision: str | None, target: Path) -> None:
        self.repository, self.checkpoint = Repository(repo, revision), Checkpoint(target)
        self.names = [*files.USUAL, *sorted(self.repository.listed)]  # those that it may have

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
        may_rank = head is Head.CLASSIFY and len(labels) == 1
        if head in (Head.EMBED, Head.SPARSE_EMBED) or may_rank:
            self.repository.require_known(["modules.json"])
        if head is Head.GENERATE or not self.checkpoint.json("modules.json"):
            return
        self.repository.require_known(["config_sentence_transformers.json"])
        self.get_first(list(TRANSFORMER_CONFIGS))
        for folder, kind in files.read_modules(self.checkpoint).items():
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
        elif entry := self.get_first(files.list_weight_entries(self.checkpoint)):
            self.get(parts := files.list_weights_from(entry, self.checkpoint))
            self.repository.require_known(parts)


class UnknownFileError(CheckpointError):
    """A file that would change the answers is not here, and may exist."""


class Repository:
    """Each file that is asked for is found, absent, or unknown. "Not cached" is unknown."""

    def __init__(self, name: str, revision: str | None) -> None:
        self.name, self._revision = name, revision
        self.found: dict[str, Path] = {}
        self._absent: set[str] = set()
        self._unknown: dict[str, Exception] = {}
        self._outage: Exception | None = None  # while there is one, only the cache is read
        self._snapshot = self._locate()
        self.listed, self._listed_all = self._list_cached() if self._outage else self._list_files()

    @property
    def commit(self) -> str | None:
        """None unless every file came with the same commit."""
        commits = {_snapshot_of(name, path).name for name, path in self.found.items()}
        known = commits == {self._snapshot.name} and _COMMIT.fullmatch(self._snapshot.name)
        return self._snapshot.name if known else None

    def get(self, names: Iterable[str]) -> list[str]:
        """Bring these files into the Hub cache, and return the names of those that were found."""
        names = list(dict.fromkeys(names))
        settled = {*self.found, *self._absent, *self._unknown}
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(self._get, [name for name in names if name not in settled]))
        return [name for name in names if name in self.found]

    def require_known(self, names: Iterable[str]) -> None:
        for name in names:
            if (cause := self._unknown.get(name)) is not None:
                raise UnknownFileError(
                    f"{self.name} may have a {name}, which the model's answers would depend on. "
                    f"It is not in the Hub cache, and cannot be fetched ({describe(cause)}). Try "
                    "again when the Hub answers. If you know that there is no such file, pass the "
                    f"folder {self._snapshot} instead."
                )

    def _get(self, name: str) -> None:
        if self._listed_all and name not in self.listed:
            return self._note_absent(name)
        if self._outage:
            if (self._snapshot / name).is_file():
                self.found[name] = self._snapshot / name
            elif self._locate_note(name).exists() or self._find_cached(name) is not None:
                self._absent.add(name)
            else:
                self._unknown[name] = self._outage
            return None
        try:
            path = self._download(name, self._revision)
        except Exception as error:
            if _read_status(error) == 404 and name not in self.listed:
                return self._note_absent(name)
            withheld = _read_status(error) in (403, 404) and not isinstance(
                error, _errors().GatedRepoError
            )
            if not withheld and not files.select([name], files.CARD):
                raise self._explain_failure(name, error) from error
            self._unknown[name] = error.__cause__ or error  # type: ignore[assignment]
            return None
        if _snapshot_of(name, path) != self._snapshot:  # the branch has moved meanwhile
            with suppress(OSError):  # or else this mirror gives each file a commit of its own
                path = self._download(name, self._snapshot.name)
        self.found[name] = path
        return None

    def _download(self, name: str, revision: str | None) -> Path:
        return Path(hub.hf_hub_download(self.name, name, revision=revision))

    def _find_cached(self, name: str) -> object:
        """A path, the library's mark for a file that is known to be absent, or None."""
        return hub.try_to_load_from_cache(self.name, name, revision=self._revision)

    def _locate_note(self, name: str) -> Path:
        return self._snapshot.parents[1] / ".stoker_absent" / self._snapshot.name / name

    def _note_absent(self, name: str) -> None:
        """For offline use. The library keeps such notes only if a 404 has the Hub's own headers."""
        self._absent.add(name)
        with suppress(OSError):  # a cache may be read-only
            self._locate_note(name).parent.mkdir(parents=True, exist_ok=True)
            self._locate_note(name).touch()

    def _locate(self) -> Path:
        """The revision's folder in the Hub cache."""
        try:
            first = self._find_first_file()
        except _errors().HFValidationError as error:
            raise self._explain_refusal(error) from None
        except Exception as error:
            for name in _FIRST:
                if isinstance(path := self._find_cached(name), str):
                    logger.warning(
                        "The Hub cannot be reached (%s). Using the cached %s.",
                        describe(error),
                        self.name,
                    )
                    self._outage = error
                    return Path(path).parent
            if _read_status(error) != 429 and _read_status(error) < 500:
                raise self._explain_refusal(error) from None
            first = None  # the Hub is busy, and a download is retried
        for name in [first] if first else _FIRST:
            try:
                snapshot = self._download(name, self._revision).parent
                break
            except Exception as error:
                if _read_status(error) != 404 or name == (first or _FIRST[-1]):
                    raise self._explain_failure(name, error) from error
        if _COMMIT.fullmatch(self._revision or "") and snapshot.name != self._revision:
            raise CheckpointError(
                f"Asked for {self.name} at revision {self._revision}, the Hub sent {snapshot.name}."
                " Leave `revision` out, or set HF_ENDPOINT to a mirror that has that commit."
            )
        return snapshot

    def _find_first_file(self) -> str:
        """Asks without the retries of a download, so that an outage is noticed at once."""
        for name in _FIRST:
            url = hub.hf_hub_url(self.name, name, revision=self._revision)
            try:
                hub.get_hf_file_metadata(url, timeout=_PATIENCE)
                break
            except _errors().HfHubHTTPError as error:
                if _read_status(error) not in (403, 404) or name == _FIRST[-1]:
                    raise
        return name

    def _list_files(self) -> tuple[set[str], bool]:
        """The names that the Hub lists, and whether they are all that this commit has."""
        names, commit = set(), None
        with suppress(Exception):
            with suppress(_errors().HfHubHTTPError):
                info = hub.model_info(self.name, revision=self._revision, timeout=_PATIENCE)
                names, commit = {sibling.rfilename for sibling in info.siblings or []}, info.sha
            names = names or set(hub.list_repo_files(self.name, revision=self._revision))
        return names, commit == self._snapshot.name and bool(names.intersection(_FIRST))

    def _list_cached(self) -> tuple[set[str], bool]:
        with suppress(Exception):  # `hf download` leaves one, in the library's newer releases
            tree = hub.get_cached_repo_tree(self.name, revision=self._snapshot.name)
            return {file.path for file in tree}, True
        names = set(files.list_files(self._snapshot))
        return names, ".gitattributes" in names  # only a download of everything fetches that

    def _explain_failure(self, name: str, error: Exception) -> CheckpointError:
        if isinstance(error, _errors().RepositoryNotFoundError):
            return self._explain_refusal(error)
        return UnknownFileError(
            f"The download of {name} from {self.name} failed "
            f"({describe(error.__cause__ or error)}). Try again. HF_HOME chooses where it is kept."
        )

    def _explain_refusal(self, error: Exception) -> CheckpointError:
        if isinstance(error, _errors().GatedRepoError):
            return CheckpointError(
                f"{self.name} is gated. Accept its terms on huggingface.co, then run "
                "`hf auth login` or set HF_TOKEN."
            )
        if isinstance(error, _errors().RevisionNotFoundError):
            return CheckpointError(f"{self.name} has no revision {self._revision!r}.")
        if isinstance(error, _errors().EntryNotFoundError):
            return CheckpointError(
                f"{self.name} has no config.json, so it is not a transformers checkpoint."
            )
        return CheckpointError(
            f"{self.name!r} is not a folder here, and could not be fetched from the Hugging Face "
            f"Hub ({describe(error)}). Check the name and the network; for a private model, set "
            "HF_TOKEN."
        )


def _errors() -> ModuleType:
    """That module imports the Hub's client, which a logged model does without."""
    return import_module("huggingface_hub.errors")


def _snapshot_of(name: str, path: Path) -> Path:
    return path.parents[len(Path(name).parts) - 1]


def _read_status(error: BaseException) -> int:
    """The HTTP status behind an error, or 0. A bare 404 is the cause of a "not in the cache"."""
    answers = (e for e in (error, error.__cause__) if isinstance(e, _errors().HfHubHTTPError))
    return next((answer.response.status_code for answer in answers), 0)
