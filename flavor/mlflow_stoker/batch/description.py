"""What a job needs to know of its model, so as to refuse a mistake before any weight is read."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from ..api.prompt_registry import with_prompt_text
from ..api.table import stored_schema
from ..catalog import task_named
from ..errors import CheckpointError, SettingsError
from ..params import Params
from ..resolve.logged import LoggedModel, is_logged
from ..resolve.manifest import FLAVOR, require_consent
from ..resolve.resolver import Resolver
from ..settings import Settings
from ..tasks.task import Task
from ..template import REGISTRY


@dataclass(frozen=True)
class Description:
    uri: str  # with an alias or a stage replaced by the version that it stood for
    model_uuid: str | None
    task: type[Task]
    params: Params  # the job's, over those that were logged
    settings: Settings  # likewise, and with the versions of its adapters
    given: Mapping[str, object]  # the job's own params
    template: str | None  # the job's own, as text
    pins: dict[str, str]  # the version for each alias or stage, of a model, adapter or prompt
    logged: LoggedModel
    flavor: Mapping[str, Any]  # its entry in MLmodel
    compatible: bool  # its signature is that of an old flavor

    @property
    def signature(self) -> Any:
        return self.logged.model.signature

    @property
    def schema(self) -> pa.Schema:
        """Of its results."""
        return stored_schema(self.task, self.params, self.settings.truncation)

    @property
    def adapters(self) -> dict[str, Any]:
        """The setting by which a load gets the versions that were found here."""
        return self.settings.model_dump(include={"adapters"})


def describe_job(
    model_uri: str | os.PathLike[str],
    params: Mapping[str, object] | None,
    settings: Mapping[str, Any],
    template: str | None = None,
    pins: Mapping[str, str] | None = None,
) -> Description:
    """`pins` are those of an earlier description, and hold wherever an alias has moved since."""
    pins, named = dict(pins or {}), os.path.expanduser(model_uri)
    uri = pins.get(named, named)
    remedy = "Log it with `stoker log` or `log_model`, and pass the URI that gives."
    if not is_logged(uri):
        raise CheckpointError(f"{uri} is not a logged model. {remedy}")
    with Resolver() as resolver:
        logged = resolver.reach(uri)
        if FLAVOR not in logged.flavors:
            raise CheckpointError(f"{uri} does not have the flavor {FLAVOR}. {remedy}")
        manifest = logged.fetch_manifest()
        resolved = Settings.resolve(manifest.settings, settings)
        require_consent(manifest.remote_code, resolved.trust_remote_code)
        sources = resolved.adapters or {}
        adapters = {name: resolver.pin(pins.get(each, each)) for name, each in sources.items()}
    for source, version in ((named, logged.uri), *((sources[n], v) for n, v in adapters.items())):
        if source.startswith("models:/") and source.rstrip("/") != version:
            pins[source] = version
    task = task_named(manifest.task)
    text, params = _resolve_prompt(task, template, params, pins)
    given = task.Params.of(params).given()
    merged = task.Params.pick_from(manifest.params).override(given)
    if text is not None and (manifest.calibration or getattr(merged, "examples", None)):
        given["template"] = text  # both depend on the one that the rows get
        merged = merged.override(given)
    merged.require_needed(task.name)
    if manifest.calibration:
        manifest.calibration.for_call(merged, None)
    if adapters:
        merged = merged.with_adapters()
        resolved = resolved.model_copy(update={"adapters": adapters})
    known = logged, logged.flavors[FLAVOR], bool(manifest.compatible)
    return Description(logged.uri, logged.uuid, task, merged, resolved, given, text, pins, *known)


def _resolve_prompt(
    task: type[Task],
    template: str | None,
    params: Mapping[str, object] | None,
    pins: dict[str, str],
) -> tuple[str | None, Mapping[str, object]]:
    """A registered prompt brings its system message and params, in either place that names it."""
    if not isinstance(params := {} if params is None else params, Mapping):
        return template, params
    if template is not None and params.get("template") is not None:
        raise SettingsError("Give `template` as an option or as a param, not both.")
    text = params.get("template") if template is None else template
    if not (isinstance(text, str) and text.startswith(REGISTRY)):
        return template, params
    found = dict(with_prompt_text({**params, "template": text}, task.Params.model_fields, pins))
    return None if template is None else str(found.pop("template")), found
