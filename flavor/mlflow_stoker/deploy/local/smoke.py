"""One real row through a new version, before any client reaches it."""

from typing import Any

from ...api.scorer import Scorer
from ...errors import CheckpointError, CutShortError, StokerError


def smoke_test(scorer: Scorer, subject: str = "It") -> dict[str, Any]:
    """Its answer, which is empty if it was cut short."""
    params = scorer.defaults.overridden(scorer.task.needs)
    ((_, outcome),) = scorer.score([scorer.task.example_for(params)], params)
    if isinstance(outcome, CutShortError):
        return {}
    if isinstance(outcome, StokerError):
        raise CheckpointError(f"{subject} failed its smoke test: {outcome}")
    return outcome
