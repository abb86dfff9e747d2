"""What `auto` does with several GPUs: one card, then replicas, then shared layers, then split."""

from collections.abc import Callable
from dataclasses import dataclass

from ..settings import Settings
from .footprint import Footprint
from .placement import is_offloaded
from .plan import Plan
from .sites import Shape
from .tensor_parallel import rank_counts, sharing_obstacle

_LONG_ROW = 8192  # tokens


@dataclass(frozen=True)
class Attempt:
    plan: Plan
    wanted: int  # cached tokens for a full step of usual rows
    context: int  # the longest row, if memory allowed

    @property
    def fits(self) -> bool:
        return self.plan.fits and not any(map(is_offloaded, self.plan.replicas))

    @property
    def serves(self) -> bool:
        """It has room for a long row."""
        return self.fits and self.plan.kv_tokens >= min(self.wanted, self.context, _LONG_ROW)

    @property
    def ample(self) -> bool:
        """More cards for more cache would not be worth it."""
        return self.serves and 2 * self.plan.kv_tokens >= self.wanted


def preferred(
    attempt: Callable[[Shape], Attempt], footprint: Footprint, settings: Settings, gpus: int
) -> tuple[Plan, str]:
    """The plan, and why it was chosen."""
    copies = settings.replicas
    alone = attempt(Shape(copies))
    if alone.serves and not alone.ample and "replicas" not in settings.given():
        for count in range(min(gpus, alone.wanted // alone.plan.kv_tokens), 1, -1):
            if (several := attempt(Shape(count))).serves:
                return several.plan, (
                    f"One GPU holds the model, but with a small cache, so {count} replicas serve "
                    "it, each on its own. replicas=1 keeps it on one."
                )
    tried = [(alone, "One GPU holds the model, so no step has to cross between cards.")]
    if alone.serves:
        return alone.plan, tried[0][1]

    lack = f"One GPU cannot hold the model{' and a long row' if alone.fits else ''}"
    counts, hindrance = _counts(footprint, settings, gpus // copies)
    for ranks in counts:
        shared = attempt(Shape(copies, ranks))
        why = f"{lack}, so {ranks} share every layer and work at once (tensor_parallel={ranks})."
        tried.append((shared, why))
        if shared.ample:
            break
    if not any(each.serves for each, _ in tried):
        why = f"{lack}, so its layers are split among cards that work in turn."
        tried.append((attempt(Shape(copies, split=True)), f"{why} Not shared: {hindrance}."))
    if fitting := [(each, why) for each, why in tried if each.fits]:
        best, why = max(fitting, key=lambda option: option[0].plan.kv_tokens)
        return best.plan, why
    return tried[-1][0].plan, "The GPUs cannot hold the model, even with its layers split."


def _counts(footprint: Footprint, settings: Settings, gpus: int) -> tuple[list[int], str]:
    """The numbers of ranks to try, and the reason to give if none is taken."""
    if settings.tensor_parallel == 1:
        return [], "tensor_parallel is 1"
    if cause := sharing_obstacle(footprint, settings):
        return [], cause
    counts = [count for count in rank_counts(footprint) if count <= gpus]
    return counts, f"no number of ranks up to {gpus} both divides its heads and holds it"
