"""Made-up models and hosts for the planner."""

from mlflow_stoker.planning.advice import make_plan
from mlflow_stoker.planning.footprint import Footprint, Unit
from mlflow_stoker.planning.hardware import Gpu, Hardware
from mlflow_stoker.settings import Settings

GIB = 2**30


def model(layers=12, hidden=2048, tied=False):
    table = 32_000 * hidden
    head = {"tied": table, "tied_to": "embed"} if tied else {"unquantized": table}
    units = (
        Unit("embed", embedding=table),
        *(
            Unit(f"layers.{n}", linear=12 * hidden**2, linear_rows=9 * hidden, kv=hidden)
            for n in range(layers)
        ),
        Unit("rotary", other=64, optional=True),
        Unit("head", logits=32_000, **head),
    )
    return Footprint(
        units, "continuous", "bfloat16", hidden, 4 * hidden, 16, 4 * hidden**2, 8192, 8192
    )


def host(*sizes, cpu=64, bfloat16=True):
    gpus = tuple(Gpu(f"cuda:{n}", int(size * GIB), bfloat16) for n, size in enumerate(sizes))
    return Hardware(int(cpu * GIB), gpus)


def plan(footprint, hardware, **values):
    return make_plan(footprint, hardware, Settings.of(values))
