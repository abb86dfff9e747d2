"""`stoker register`."""

from typing import Any

import click


@click.command()
@click.argument("model_uri")
@click.option("--name", required=True, help="The registered model to add a version to.")
@click.option("--alias", help="Point this alias at the new version.")
@click.option("--gpus", metavar="4x15GiB", help="Attach the plan for these GPUs, not this host's.")
@click.option(
    "--trust-remote-code/--no-trust-remote-code",
    default=None,
    help="Run the model's own Python code, to plan it.",
)
def register(model_uri: str, name: str, **options: Any) -> None:
    """Register a logged model with its tags and its memory plan, and print the version's URI."""
    from ..flavor.registry import register_model

    version = register_model(model_uri, name, **options)
    click.echo(f"models:/{name}/{version.version}")
