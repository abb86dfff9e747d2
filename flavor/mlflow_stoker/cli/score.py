"""`stoker score`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ..imports import importing
from ..settings import Settings
from .options import named_values, params_option, settings_options

if TYPE_CHECKING:
    from ..batch.files import Summary


def _parse_map(
    _: click.Context, __: click.Parameter, pairs: tuple[str, ...]
) -> dict[str, str | None]:
    columns: dict[str, str | None] = {}
    for name, column in named_values(pairs, "NAME=COLUMN, such as max_tokens=Budget, or NAME="):
        if name in columns:
            raise click.BadParameter(f"{name!r} is given twice.")
        columns[name] = column or None
    return columns


@click.command()
@click.argument("model_uri")
@click.argument("source", metavar="INPUT", type=click.Path(exists=True, path_type=Path))
@click.argument("output", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--column", help="The column to score, if not the task's own, such as `prompt`.")
@click.option("--template", help="Text to score, made from columns: 'Summarise {title}: {body}'.")
@click.option(
    "--column-map",
    multiple=True,
    metavar="NAME=COLUMN",
    callback=_parse_map,
    help="Read one of the task's inputs from this column, such as max_tokens=Budget, or from none: "
    "temperature=. Repeat it for more.",
)
@click.option("--sheet", help="The sheet of a workbook to read, if several have the columns.")
@click.option(
    "--limit",
    type=click.IntRange(min=1),
    help="Score only this many of the first rows, and say how long all would take.",
)
@click.option(
    "--reuse",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    metavar="EARLIER_OUTPUT",
    help="Take the good rows of an output of the same model and params, which may be OUTPUT. Only "
    "new, changed and failed rows are scored.",
)
@click.option("--encoding", help="The input's encoding, if it is not UTF-8.")
@click.option(
    "--checkpoint-rows",
    type=click.IntRange(min=1),
    default=1024,
    show_default=True,
    help="Rows that are scored together and then saved. A crash loses at most this many.",
)
@click.option("--overwrite", is_flag=True, help="Replace OUTPUT if it exists.")
@params_option
@settings_options
def score(model_uri: str, source: Path, output: Path, **options: Any) -> None:
    """Score the rows of INPUT, and write them with their results to OUTPUT.

    Each file is .csv, .tsv or .jsonl, which may end in .gz, or else .parquet or .xlsx. INPUT may be
    a folder of Parquet parts, images or audio. After a crash or Ctrl-C, the same command resumes.
    The exit status is 0 if every row was scored, 1 if some failed, and 2 on an error.
    """
    settings = {name: options.pop(name) for name in Settings.model_fields}
    Settings.resolve({}, settings)
    try:
        with importing(freeze=True):
            from ..batch.files import score_file

        summary = score_file(model_uri, source, output, settings=settings, **options)
    except KeyboardInterrupt:
        click.echo("Interrupted. Run the same command to resume.", err=True)
        raise
    _report(summary, output)
    raise SystemExit(1 if summary.failed else 0)


def _report(summary: "Summary", output: Path) -> None:
    notes = (
        (summary.resumed, f"{summary.resumed:,} row(s) came from an earlier run."),
        (summary.reused, f"{summary.reused:,} row(s) were reused."),
        (summary.titles, f"{summary.titles:,} row(s) above the header were skipped."),
        (summary.blank, f"{summary.blank:,} blank row(s) were skipped."),
        (
            summary.truncated,
            f"{summary.truncated:,} row(s) were truncated to fit the model's context. Pass "
            "--truncation error to refuse such rows.",
        ),
        (
            summary.escaped,
            f"{summary.escaped:,} cell(s) were given a leading ' so that a spreadsheet does not "
            "run them as formulas. Write .xlsx, .jsonl or .parquet for the exact text.",
        ),
        (summary.failed, f"See the column {summary.error_column!r}. {summary.first_failure}"),
    )
    for count, note in notes:
        if count:
            click.echo(note, err=True)
    rate = f" at {summary.tokens_per_second:,.0f} tokens/s" if summary.tokens_per_second else ""
    click.echo(f"Wrote {output}{rate}. {summary.forecast}".rstrip(), err=True)
    click.echo(f"{summary.scored:,} rows scored, {summary.failed:,} failed.")
