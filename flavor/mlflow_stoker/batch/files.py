"""Scores a file in chunks, each of which is saved before the next begins.

A chunk is one call of the engine, and always the same rows. Rounding depends on which rows share
a step, so that is what makes a resumed job's numbers equal an unbroken one's to the last bit.
"""

from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from ..api.records import record_schema, score_records
from ..devices.memory import trim_heap
from ..errors import InputError, StokerError
from ..flavor.load import open_any
from ..logs import logger
from ..model_info.checkpoint import Head
from . import resuming
from .checkpoint import FORMAT_VERSION, ScoringCheckpoint
from .columns import Binding, Selection, free_names
from .description import Description, describe_job
from .io.formats import format_of, open_reader, open_writer
from .io.output import Output
from .io.readers import Reader, cells_of
from .meter import Meter


@dataclass
class Summary:
    error_column: str
    blank: int
    titles: int
    resumed: int
    scored: int = 0
    failed: int = 0
    first_failure: str | None = None
    truncated: int = 0
    escaped: int = 0
    tokens_per_second: float = 0

    def count(self, errors: list[str | None]) -> None:
        for error in errors:
            if error is not None and not self.failed:
                self.first_failure = f"Row {self.scored + 1}: {error}"
            self.scored += error is None
            self.failed += error is not None


class _TrimmingMeter(Meter):
    """An encoder's matrices change size at each step, and would spread over ever more heap."""

    def step(self, rows: int, tokens: int) -> None:
        trim_heap()
        super().step(rows, tokens)


def score_file(
    model_uri: str,
    source: Path,
    output: Path,
    *,
    column: str | None,
    template: str | None,
    column_map: Mapping[str, str | None],
    sheet: str | None,
    limit: int | None,
    encoding: str | None,
    checkpoint_rows: int,
    overwrite: bool,
    params: Mapping[str, Any],
    settings: Mapping[str, Any],
) -> Summary:
    format_of(output)
    checkpoint = ScoringCheckpoint(output)
    try:
        target, begun = Output(output, source, overwrite), checkpoint.begun()
        if not begun:
            target.require_free()
        version = begun.get("format_version", FORMAT_VERSION)
        legacy = version == 1
        job = describe_job(model_uri, params, settings, template, resuming.pins(begun))
        job, compared_params = resuming.params_of(job, begun, params)
        selection = Selection(
            job.task,
            column,
            job.template,
            resuming.options_read(job, begun) | dict(column_map),
            job.given,
            job.params,
            prefix="--",
            legacy=legacy,
        )
        reader = open_reader(
            source,
            job.task,
            encoding=encoding,
            sheet=sheet,
            limit=limit,
            needed=selection.needed,
            version=version,
        )
        binding, digest = _bind(selection, reader), reader.digest()
        next(reader.chunks(checkpoint_rows), None)  # what unpacks too far is refused before a load
        # With every chunk done, the output may be this job's own, if it died as it was ending.
        if not all(map(checkpoint.has, range(0, reader.rows, checkpoint_rows))):
            target.require_free()
        logger.info("Reading %s from %s rows.", binding, f"{reader.rows:,}")
        with checkpoint.held():
            checkpoint.begin(
                {
                    "format_version": version,
                    # A param that was logged yields to a column, and the same one given does not.
                    "columns": None if legacy else binding.columns,
                    "input": digest,
                    "model": job.model_uuid,
                    "params": compared_params,
                    "settings": resuming.compared_settings(job.settings, begun),
                    "adapters": job.settings.adapters,
                    "column": column,
                    "template": job.template if version > 3 else template,
                    "column_map": column_map or None,
                    "sheet": sheet,
                    "limit": limit,
                    "encoding": encoding,
                    "checkpoint_rows": checkpoint_rows,
                },
                notes={"model_uri": model_uri, "pins": job.pins},
            )
            summary = _run(job, settings, reader, binding, checkpoint, output, checkpoint_rows)
            if reader.digest() != digest:
                raise InputError(
                    f"{source} changed while it was being scored. Delete {checkpoint.folder}, "
                    "and run the command again."
                )
            target.publish(checkpoint.draft)
            checkpoint.end()
    except (OSError, pa.ArrowException) as error:
        raise StokerError(f"Cannot score {source} into {output}: {error}") from error
    return summary


def _bind(selection: Selection, reader: Reader) -> Binding:
    try:
        binding = selection.bind(reader.names, all_text=reader.all_text)
    except InputError as error:
        raise InputError(f"{error}{reader.advice}") from None
    return replace(binding, folder=reader.folder)


def _run(
    job: Description,
    settings: Mapping[str, Any],
    reader: Reader,
    binding: Binding,
    checkpoint: ScoringCheckpoint,
    output: Path,
    size: int,
) -> Summary:
    """Write the whole output as a draft, scoring the chunks that the checkpoint lacks."""
    schema = checkpoint.schema() or record_schema(job.task, job.params)
    names = free_names(schema.names, reader.names)
    for usual, name in zip(schema.names, names, strict=True):
        if name != usual:
            logger.warning("The input has a column %r, so that result is in %r.", usual, name)
    added = pa.schema([field.with_name(name) for field, name in zip(schema, names, strict=True)])
    starts = range(0, reader.rows, size)
    resumed = sum(min(size, reader.rows - start) for start in starts if checkpoint.has(start))
    summary = Summary(names[-1], reader.blank_rows, reader.title_rows, resumed)
    if resumed:
        logger.info("Resuming, with %s rows already done.", f"{resumed:,}")
    with ExitStack() as stack:
        writer = stack.enter_context(closing(open_writer(checkpoint.draft, output, reader, added)))
        if resumed < reader.rows:
            scorer = stack.enter_context(closing(open_any(job.uri, {**settings, **job.adapters})))
            checkpoint.confirm(resuming.as_loaded(scorer))
            params = scorer.params(job.params.given())
            observer = Meter if job.task.head is Head.GENERATE else _TrimmingMeter
            meter = stack.enter_context(closing(observer(reader.rows, resumed)))
            scorer.replicas.observe(meter)
        for start, chunk in zip(starts, reader.chunks(size), strict=False):
            if checkpoint.has(start):
                results, truncated = checkpoint.read(start)
            else:
                rows = [binding.row(cells) for cells in cells_of(chunk, binding.sources)]
                cut: list[int] = []
                results = score_records(
                    scorer,
                    rows,
                    params,
                    first_row=start + 1,
                    on_truncation=cut.append,
                    schema=schema,
                )
                checkpoint.write(start, results, truncated := sum(cut))
                meter.advance(len(rows))
                summary.tokens_per_second = meter.tokens_per_second
            summary.truncated += truncated
            summary.count(results["error"].to_pylist())
            # Scoring and writing have an allocator each, and neither reuses what the other freed.
            trim_heap()
            writer.write(chunk, results.rename_columns(names))
            pa.default_memory_pool().release_unused()
    summary.escaped = writer.escaped
    return summary
