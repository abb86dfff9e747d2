"""The checkpoint that the `draft_model` setting names, once that has been opened as a folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..errors import CheckpointError
from ..settings import Settings
from .checkpoint import Checkpoint


def draft_checkpoint(settings: Settings) -> Checkpoint | None:
    if settings.draft_model == "none":
        return None
    return Checkpoint(Path(settings.draft_model), trust_remote_code=settings.trust_remote_code)


@contextmanager
def naming_the_draft() -> Iterator[None]:
    """Or its faults would be taken for the model's own."""
    try:
        yield
    except CheckpointError as error:
        raise CheckpointError(f"Cannot use the `draft_model`: {error}") from None
