"""`stoker container`."""

from pathlib import Path
from typing import Any

import click

from .options import settings_options


@click.command()
@click.argument("model_uri")
@click.argument("folder", type=click.Path(path_type=Path))
@click.option("--name", required=True, help="The name of the Kubernetes Deployment and Service.")
@click.option("--image", help="The image that the manifest runs; by default, the name.")
@click.option("--gpus", metavar="1x21GiB", help="The GPUs at hand. Left out, it runs on a CPU.")
@click.option("--no-api-key", is_flag=True, help="Let anyone who can reach it use the model.")
@settings_options
def container(model_uri: str, folder: Path, **options: Any) -> None:
    """Write FOLDER: a Dockerfile that serves MODEL_URI, all that it copies, and kubernetes.yaml.

    The manifest's memory, GPUs and probes come from the model's plan. Nothing is built.
    """
    from ..deploy.targets.container import write_container

    write_container(model_uri, folder, **options)
    click.echo(folder)
