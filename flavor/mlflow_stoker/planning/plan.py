"""The result of planning, and how people read it: a bar for each device, in a terminal, a log or a
notebook."""

from dataclasses import asdict, dataclass, field
from html import escape
from itertools import accumulate, groupby, pairwise
from typing import Any

from rich.text import Text

_WIDTH = 40
_PARTS = (  # field, label, character, colour
    ("weights", "weights", "#", "#3b82f6"),
    ("kv_cache", "KV cache", "=", "#10b981"),
    ("state", "state", "%", "#8b5cf6"),
    ("activations", "activations", "+", "#f59e0b"),
    ("overhead", "overhead", "~", "#9ca3af"),
)


@dataclass(frozen=True)
class DevicePlan:
    """Bytes on one device. `overhead` is the CUDA context, or the CPU's runtime."""

    name: str
    budget: int
    weights: int = 0
    kv_cache: int = 0
    activations: int = 0
    overhead: int = 0
    state: int = 0  # of recurrent and convolutional layers

    @property
    def total(self) -> int:
        return self.weights + self.kv_cache + self.state + self.activations + self.overhead


@dataclass(frozen=True)
class Suggestion:
    """A change with which the planner has checked that the model fits."""

    description: str
    settings: dict[str, Any] = field(default_factory=dict)
    gpus: str | None = None


@dataclass(frozen=True)
class Plan:
    """Where a model goes and what it costs there. Limits and `kv_tokens` are for each replica."""

    fits: bool
    shortfall: int
    dtype: str
    weight_dtype: str
    quantization: str
    kv_tokens: int
    max_context: int
    max_batch_tokens: int
    max_sequences: int
    replicas: list[dict[str, str]]  # a device map for each
    devices: list[DevicePlan]
    reasons: list[str]
    suggestions: list[Suggestion]
    prepacked: bool = False  # the backend holds the weights in an order of its own
    backend: str = "reference"
    backend_note: str | None = None  # why that is not the device's own
    tensor_parallel: int = 1  # processes among which each layer is sharded
    # If there are several, the device of each, in every replica. A device map names the first's.
    ranks: list[list[str]] = field(default_factory=list)
    window_tokens: int = 0  # that sliding layers hold, if that is fewer than `kv_tokens`
    states: int = 0  # that recurrent layers hold: one for each row, and snapshots
    draft: "Plan | None" = None  # the draft model's own, whose bytes `devices` includes

    @property
    def device_map(self) -> dict[str, str]:
        """The device of each module, in the first replica."""
        return self.replicas[0]

    def to_dict(self) -> dict[str, Any]:
        """What `stoker plan --json` prints."""
        return {**asdict(self), "device_map": self.device_map}

    def __repr__(self) -> str:
        return _as_rich(self).plain

    def __rich__(self) -> Text:
        return _as_rich(self)

    def _repr_html_(self) -> str:
        return _as_html(self)


def size(count: int) -> str:
    if count >= 1024**3:
        return f"{count / 1024**3:.2f} GiB"
    return f"{count / 1024**2:.0f} MiB" if count >= 1024**2 else f"{count / 1024:.0f} KiB"


def _as_rich(plan: Plan) -> Text:
    text = Text()
    text.append(_headline(plan), style="bold green" if plan.fits else "bold red")
    for device in plan.devices:
        text.append(f"\n\n{device.name:<7} [")
        scale = _WIDTH / max(device.budget, device.total, 1)
        ends = accumulate((getattr(device, part[0]) for part in _parts(device)), initial=0)
        edges = [round(end * scale) for end in ends]
        for (_, _, character, colour), (start, end) in zip(
            _parts(device), pairwise(edges), strict=True
        ):
            text.append(character * (end - start), style=colour)
        text.append(f"{'.' * (_WIDTH - edges[-1])}] {_usage(device)}\n       ")
        for name, label, character, colour in _parts(device):
            text.append(f" {character} ", style=colour)
            text.append(f"{label} {size(getattr(device, name))} ")
        text.append(f"\n        {_modules(plan, device.name)}")
    return text.append("\n\n" + "\n".join(_notes(plan)))


def _as_html(plan: Plan) -> str:
    rows = [f"<p><b>{escape(_headline(plan))}</b></p>"]
    for device in plan.devices:
        whole = max(device.budget, device.total, 1)
        bar = legend = ""
        for name, label, _, colour in _parts(device):
            count = getattr(device, name)
            bar += f'<div style="width:{100 * count / whole:.2f}%;background:{colour}"></div>'
            legend += f'<span style="color:{colour}">&#9632;</span> {label} {size(count)} &nbsp;'
        rows.append(
            f"<p><b>{device.name}</b> {_usage(device)}</p>"
            f'<div style="display:flex;height:18px;border:1px solid #9ca3af">{bar}</div>'
            f"<p><small>{legend}<br>{escape(_modules(plan, device.name))}</small></p>"
        )
    rows.append(f"<p>{'<br>'.join(map(escape, _notes(plan)))}</p>")
    return f'<div style="max-width:48em">{"".join(rows)}</div>'


def _parts(device: DevicePlan) -> list[tuple[str, str, str, str]]:
    return [part for part in _PARTS if part[0] != "state" or device.state]


def _headline(plan: Plan) -> str:
    verdict = "Fits" if plan.fits else f"Does not fit, by {size(plan.shortfall)}"
    return f"{verdict}: {_choices(plan)}"


def summarize(plan: Plan) -> str:
    """One sentence, for the log of a load."""
    used = (f"{size(device.total)} on {device.name}" for device in plan.devices if device.total)
    return f"It takes {', '.join(used)}: {_choices(plan)}"


def _choices(plan: Plan) -> str:
    weights = plan.weight_dtype if plan.quantization == "none" else plan.quantization
    cache = f", KV cache for {plan.kv_tokens:,} tokens" if plan.kv_tokens else ""
    return f"{weights} weights, {plan.dtype} arithmetic{cache}, max_context {plan.max_context:,}."


def _usage(device: DevicePlan) -> str:
    if device.name == "disk":
        return f"{size(device.total)}, read at each step"
    return f"{size(device.total)} of {size(device.budget)}"


def _modules(plan: Plan, device: str) -> str:
    """Names on the device, with numbered runs folded: `model.layers.0-11`."""
    if device == "cpu" and plan.ranks:
        return f"{sum(map(len, plan.ranks))} ranks, each with its part of every layer"
    if ranks := next((ranks for ranks in plan.ranks if device in ranks), None):
        return f"rank {ranks.index(device)} of {len(ranks)}: its part of every layer"
    names = dict.fromkeys(n for map_ in plan.replicas for n, d in map_.items() if d == device)
    folded = []
    for _, run in groupby(names, key=lambda name: name.rstrip("0123456789")):
        first, *rest = run
        folded.append(f"{first}-{rest[-1].rpartition('.')[2]}" if rest else first)
    return ", ".join(folded)


def _notes(plan: Plan) -> list[str]:
    lines = [*plan.reasons, plan.backend_note or f"The backend is {plan.backend}."]
    if plan.suggestions:
        lines += [
            "Each of these changes fits:",
            *(f"  - {s.description}" for s in plan.suggestions),
        ]
    elif not plan.fits:
        lines.append("No change of settings that was tried makes it fit. It needs more memory.")
    return lines
