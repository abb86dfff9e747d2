"""Planning one model, with none of the imports that running it needs."""

from typing import Any

from ..catalog import task_entry
from ..convert.resolver import ConvertingResolver
from ..devices.host import inspect_host
from ..errors import diagnose_companions
from ..logs import quiet_libraries
from ..model_info.engine_config import create_engine_config
from ..planning.plan import Plan
from ..settings import Settings


@quiet_libraries()
@diagnose_companions()
def plan(
    source: Any,
    *,
    gpus: str | None = None,
    task: str | None = None,
    revision: str | None = None,
    **settings: Any,
) -> Plan:
    """Plan `source` on this host, or on the hardware that `gpus` or `max_memory` describes.

    `source` is anything that `log_model` takes, a config.json, or a transformers config. No
    weights are fetched or read. `gpus` is written like "4xT4", or by free memory like "2x23GiB".
    """
    with ConvertingResolver(Settings.resolve({}, settings), task, config_only=True) as resolver:
        model = resolver.resolve(source, revision=revision)
        head = task_entry(resolver.name_task(model)).head
        host = inspect_host(model.settings, with_gpus=gpus is None)
        host = host.described_by(gpus, model.settings)
        return create_engine_config(model.checkpoint, head, model.settings, host).plan
