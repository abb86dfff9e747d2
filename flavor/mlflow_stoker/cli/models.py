"""`stoker log`, `stoker register` and `stoker plan`."""

import json
from pathlib import Path
from typing import Any

import click

from ..imports import importing
from .options import params_option, repeatable, settings_options, source_options, switch


@click.command()
@source_options
@click.option("--name", default="model", show_default=True, help="The logged model's name.")
@click.option("--register", metavar="NAME", help="Register the model under this name.")
@click.option("--alias", help="Point this alias at the new version. Needs --register.")
@click.option("--base", help="A LoRA adapter's base, if not the one that it names.")
@click.option(
    "--merge/--no-merge", default=True, help="With --no-merge an adapter is stored alone."
)
@switch(
    "--compatible/--no-compatible",
    help="Keep the inputs and outputs of a model of mlflow.transformers or "
    "mlflow.sentence_transformers.",
)
@click.option("--label", "labels", multiple=True, help="A class's name. Repeat it, in order of id.")
@click.option("--pooling", help="An embedder's pooling, such as mean, cls or lasttoken.")
@repeatable("--drop", help="An old model's or a prompt's option to leave behind.")
@repeatable("--include", help="Another file of SOURCE to store, or a pattern.")
@click.option(
    "--calibration",
    metavar="FILE",
    type=click.Path(exists=True, path_type=Path),
    help="Labelled rows to fit the scores to, in any file that `stoker score` reads.",
)
@click.option("--targets", metavar="COLUMN", help="The column of --calibration with the labels.")
@click.option("--sheet", help="Its sheet, if it is a workbook and several have that column.")
@click.option("--encoding", help="Its encoding, if it is not UTF-8.")
@click.option("--entrypoint", is_flag=True, help="For Databricks' custom LLM serving.")
@params_option
@settings_options
def log(
    source: str, register: str | None, alias: str | None, params: dict[str, object], **options: Any
) -> None:
    """Log SOURCE to MLflow, and print the new model's URI.

    SOURCE is a Hub id, a folder or a model URI. MLFLOW_TRACKING_URI chooses the store.
    """
    if alias and register is None:
        raise click.UsageError("--alias needs --register NAME.")
    reading = {name: options.pop(name) for name in ("sheet", "encoding")}
    if (options["calibration"] or options["targets"] or any(reading.values())) and not (
        options["calibration"] and options["targets"]
    ):
        raise click.UsageError("To calibrate, give both --calibration FILE and --targets COLUMN.")
    import mlflow

    from ..flavor.save import log_model

    if path := options["calibration"]:
        from ..batch.io.formats import open_reader

        reader = open_reader(path, needed=[options["targets"]], **reading)
        frame = reader.to_frame()
        frame = frame.where(frame.notna(), "") if reader.all_text else frame
        frame.attrs["folder"] = reader.folder
        params = params | {"calibration": frame}
    options = {name: None if value == () else value for name, value in options.items()}
    options.update(params)
    info = log_model(source, registered_model_name=register, alias=alias, **options)
    if (store := mlflow.get_tracking_uri()).startswith("sqlite:"):  # by default, one in each folder
        click.echo(f"It is in {store}; MLFLOW_TRACKING_URI chooses the store.", err=True)
    version = info.registered_model_version
    click.echo(f"models:/{register}/{version}" if register else info.model_uri)


@click.command()
@click.argument("model_uri")
@click.option("--name", required=True, help="The registered model to add a version to.")
@click.option("--alias", help="Point this alias at the new version.")
@click.option("--gpus", metavar="4xT4", help="Attach the plan for these GPUs, not this host's.")
@switch(
    "--trust-remote-code/--no-trust-remote-code",
    help="Run the model's own Python code, to plan it.",
)
def register(model_uri: str, name: str, **options: Any) -> None:
    """Register a logged model with its tags and its memory plan, and print the version's URI."""
    from ..flavor.registry import register_model

    version = register_model(model_uri, name, **options)
    click.echo(f"models:/{name}/{version.version}")


@click.command()
@source_options
@click.option("--gpus", metavar="4xT4", help="Plan for these cards or sizes, not for this host.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with sizes in bytes.")
@settings_options
def plan(source: str, as_json: bool, **options: Any) -> None:
    """Say whether SOURCE fits, and where each layer goes, without reading its weights.

    SOURCE is a Hub id, a folder, a config.json or a model URI. The exit status is 0 if it fits,
    1 if it does not, and 2 on an error.
    """
    with importing(freeze=True):
        from rich.console import Console

        from ..flavor.plan import plan as make_plan

    result = make_plan(source, **options)
    if as_json:
        click.echo(json.dumps(result.to_dict(), indent=2))
    else:
        Console(soft_wrap=True).print(result)
    raise SystemExit(0 if result.fits else 1)
