"""`plan`: whether a model fits, from its config alone."""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from ..catalog import choose_task
from ..devices.host import inspect_host
from ..model_info.engine_config import create_engine_config
from ..planning.plan import Plan
from ..resolve.adapters import attach_adapters
from ..resolve.resolver import open_source
from ..settings import Settings
from .draft import with_draft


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
    weights are fetched or read. `gpus` is written like "4x15GiB".
    """
    given = Settings.resolve({}, settings)
    with tempfile.TemporaryDirectory(prefix="stoker-") as scratch:
        opened = open_source(
            source, Path(scratch), revision=revision, config_only=True, given=given, task=task
        )
        resolve = partial(Settings.resolve, arguments=settings)
        opened, resolved = attach_adapters(opened, resolve, Path(scratch), config_only=True)
        opened, resolved = with_draft(opened, resolved, Path(scratch), config_only=True)
        checkpoint = opened.checkpoint(resolved.trust_remote_code)
        head = choose_task(task or opened.task, checkpoint).head
        host = inspect_host(with_gpus=gpus is None and resolved.device_map != "cpu")
        return create_engine_config(
            checkpoint, head, resolved, host.described_by(gpus, resolved)
        ).plan
