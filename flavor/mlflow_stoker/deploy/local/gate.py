"""A deployment's check: a sample that each new version must answer well enough to take traffic."""

import hashlib
import json
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from ...api.columns import Names
from ...api.scorer import Scorer
from ...catalog import task_named
from ...errors import DeploymentError, SettingsError, StokerError
from ...evaluation.bounds import find_misses, format_metrics
from ...evaluation.evaluate import default_params, require_extra
from ...evaluation.sample import Sample
from ...flavor.load import Planned
from ...flavor.multi_model import Lineup
from ...logs import logger, phase
from ...preprocess.media_cells import resolve_paths, serialize_cell
from ...resolve.manifest import Manifest
from ...server.options import parse_sources, select_settings
from .config import DeploymentOptions
from .staging import plan_release
from .state import Check, Copy, Folder, Release, write_json

if TYPE_CHECKING:  # it imports scikit-learn, which a deployment with no check may lack
    from ...evaluation.answers import Answers, Exam


def apply_check(folder: Folder, release: Release, options: DeploymentOptions) -> Release:
    """The release, with the check that a command gives or takes away."""
    if options.check is None:
        return replace(release, checks={}) if options.no_check else release
    ((name, file),) = parse_sources([str(options.check)]).items()
    models = {model.name: model for model in release.models}
    if name not in models and (name or len(models) > 1):
        raise SettingsError(
            f"Say which model to check, as NAME={file}. The deployment's named models are: "
            f"{', '.join(filter(None, models)) or 'none'}."
        )
    model, checks = models.get(name, release.models[0]), dict(release.checks)
    checks.pop(model.name or "", None)
    if file:
        checks[model.name or ""] = _stage_check(folder, model, Path(file), options)
    return replace(release, checks=checks)


def _stage_check(folder: Folder, model: Copy, file: Path, options: DeploymentOptions) -> Check:
    """The copy holds its images and audio, so it needs nothing outside the deployment."""
    require_extra()
    if not (bounds := options.bounds()):
        raise SettingsError("A check needs a bound, such as --min agreement=0.95.")
    task = task_named(model.task)
    params = task.Params.pick_from(Manifest.read(folder.releases / model.id).params)
    sample = Sample.read(file, options.targets, task, params)
    columns = {name: sample.column(name, "") for name in sample.frame}
    for name in filter(None, map(Names(columns).find, task.columns.media)):
        rows = (resolve_paths({name: cell}, [name], sample.folder) for cell in columns[name])
        columns[name] = [serialize_cell(row[name], name) for row in rows]
    content = json.dumps({"all_text": sample.all_text, "columns": columns}, default=str)
    id = hashlib.sha256(content.encode()).hexdigest()[:12]
    check = Check(id, file.name, len(sample.frame), sample.targets, tuple(bounds))
    folder.sample(check).parent.mkdir(exist_ok=True)
    write_json(folder.sample(check), json.loads(content))
    return check


def open_gates(folder: Folder, release: Release, lineup: Lineup) -> dict[str, "Gate"]:
    """For each model that has a check, unless it is serving already under that very check."""
    current, gates = folder.read().current, {}

    def describe(release: Release, model: Copy) -> object:
        copies = [copy.origin for copy in release.narrow_to(model).copies]
        return copies, select_settings(model.name, release.settings), release.check_of(model)

    for (name, planned), model in zip(lineup.items(), release.models, strict=True):
        old = current and current.find_replaced(model)
        if current and old and describe(current, old) == describe(release, model):
            continue
        if check := release.check_of(model):
            live = current.narrow_to(old) if current and old else None
            gates[name] = Gate(folder, check, model, planned, live)
    return gates


class Gate:
    """Making one refuses a sample that does not suit the model, before any weight is read."""

    def __init__(
        self, folder: Folder, check: Check, model: Copy, planned: Planned, live: Release | None
    ) -> None:
        require_extra()
        self._folder, self._check, self._model = folder, check, model
        self._live = live if any(bound.compares for bound in check.bounds) else None
        try:
            stored = json.loads(folder.sample(check).read_bytes())
            frame = pd.DataFrame(stored["columns"], range(1, check.rows + 1), dtype=object)
        except (OSError, ValueError, LookupError):
            raise DeploymentError(
                f"The copy of {check.file} is lost or damaged. Give --check again, or --no-check."
            ) from None
        self._sample = Sample(frame, check.targets, stored["all_text"])
        self._exam = self._prepare(planned)
        self._baseline: Answers | None = None

    def _prepare(self, planned: Planned) -> "Exam":
        from ...evaluation.answers import Exam

        return Exam(
            self._sample,
            planned.kind,
            default_params(planned.kind, planned.model),
            planned.model.checkpoint,
        )

    def score_live(self, find_room: Callable[[Lineup], Lineup]) -> None:
        """With a copy of the live version, which is closed before the new one loads."""
        if not self._live:
            return
        try:
            (planned,) = find_room(plan_release(self._folder, self._live)).values()
            self._exam.require_comparable(exam := self._prepare(planned))
            with phase(f"Scoring with {self._live}", shown=True), closing(planned.load()) as scorer:
                self._baseline = exam.take(scorer, is_baseline=True)
        except StokerError as error:
            raise DeploymentError(
                f"It cannot be compared with {self._live} on {self._check.file}. {error} Give "
                "another --check, or --no-check."
            ) from None

    def judge(self, scorer: Scorer) -> None:
        """A first version has nothing to be compared with, and need meet only the other bounds."""
        from ...evaluation.report import Report

        check, baseline = self._check, self._baseline
        with phase(f"Checking it on {check.file}", shown=True):
            answers = self._exam.take(scorer, after=baseline)
        report, known = (
            Report.of(self._sample, answers, baseline),
            self._exam.list_comparisons(answers),
        )
        for bound in (each for each in check.bounds if each.compares and each.metric not in known):
            raise SettingsError(
                f"Two versions of this model give no `{bound.metric}`, only {', '.join(known)}."
            )
        misses = find_misses(
            [b for b in check.bounds if baseline or not b.compares], report.metrics
        )
        if report.metrics["failed_rows"] == check.rows:
            misses.append("every row failed")
        logger.info("Its figures: %s", format_metrics(report.metrics))
        for line in report.describe_changes().splitlines() if len(report.changed) else ():
            logger.info("%s", line)
        verdict = {
            "model_uri": self._model.model_uri,
            "baseline_uri": self._live and self._live.models[0].model_uri,
            "metrics": report.metrics,
            "misses": misses,
        }
        with suppress(OSError):  # the disk is full, and the message has what was missed
            write_json(self._folder.verdict(check, self._model), verdict)
        if misses:
            raise DeploymentError(f"It failed its check on {check.file}: {'; '.join(misses)}.")
