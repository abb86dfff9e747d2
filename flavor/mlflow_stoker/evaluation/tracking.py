"""Logs an evaluation in a run, and to the logged model that it is about."""

import hashlib
import tempfile
import uuid
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd

from ..batch.io.writers import FORMULA
from ..errors import describe
from ..logs import logger
from .report import Report
from .sample import Sample

_LONGEST_CELL = 2000


def log_report(
    report: Report, sample: Sample, model_id: str | None, facts: Mapping[str, object], variant: str
) -> None:
    """MLflow keeps a model's metrics by dataset. So the dataset's name has the `variant`, and a
    figure from other settings is never shown as the version's own."""
    try:
        model = None
        with suppress(mlflow.MlflowException):  # a folder may hold a model of another store
            model = model_id and mlflow.get_logged_model(model_id)
        if not ((active := mlflow.active_run()) or model):
            return
        name = f"{sample.name} ({variant})"[:500] if variant else sample.name
        opening = {"experiment_id": model and model.experiment_id, "run_name": f"evaluate {name}"}
        with nullcontext(active) if active else mlflow.start_run(**opening) as run:
            shown = _as_text(report.rows)
            rows = shown.iloc[:, : sample.frame.shape[1]].to_csv(index=False)
            digest = hashlib.sha256(ascii((name, rows)).encode()).hexdigest()[:8]
            dataset = mlflow.data.from_pandas(shown.head(), name=name, digest=digest)
            owner = model.model_id if model else None
            mlflow.log_metrics(report.metrics, model_id=owner, dataset=dataset, synchronous=True)
            place = f"evaluations/{uuid.uuid4().hex[:8] if active else run.info.run_id[:8]}"
            with tempfile.TemporaryDirectory(prefix="stoker-") as folder:
                # An old MLflow takes no path among a model's artifacts, so the folder has it.
                (inner := Path(folder, place)).mkdir(parents=True)
                _write_files(report, shown, {**facts, "data": sample.name}, inner)
                mlflow.log_artifacts(folder)
                if owner:
                    mlflow.MlflowClient().log_model_artifacts(owner, folder)
            report.run_id = run.info.run_id
    except (mlflow.MlflowException, OSError) as error:  # the caller still gets the report
        logger.warning("The evaluation was not logged in full. %s", describe(error))


def _write_files(
    report: Report, shown: pd.DataFrame, facts: Mapping[str, object], folder: Path
) -> None:
    lines = (f"{name}: {value}\n" for name, value in facts.items() if value)
    (folder / "summary.txt").write_text(f"{''.join(lines)}\n{report}\n", "utf-8")
    shown.to_csv(folder / "rows.csv", index=False)
    if len(report.changed):
        _as_text(report.changed).to_csv(folder / "changed.csv", index=False)
    for name, figure in report.figures.items():
        figure.savefig(folder / f"{name}.png", dpi=120)


def _as_text(rows: pd.DataFrame) -> pd.DataFrame:
    """For a table to read: with no vectors or media, and nothing that a spreadsheet would run."""

    def show(cell: object) -> str:
        if isinstance(cell, bytes | np.ndarray) or hasattr(cell, "getbands"):
            return f"<{type(cell).__name__}>"
        if pd.isna(cell) is True:
            return ""
        text = str(cell)[:_LONGEST_CELL].encode(errors="backslashreplace").decode()
        return f"'{text}" if isinstance(cell, str) and FORMULA.match(text) else text

    return rows.astype(object).map(show).rename(columns=show)
