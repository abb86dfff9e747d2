"""`stoker status`, `stoker logs` and `stoker stop`."""

import json
from collections.abc import Iterator
from typing import Any

import click

_COLUMNS = ("MODEL", "TASK", "SERVES", "MODEL ID", "ALIAS")


@click.command()
@click.argument("name", required=False)
@click.option("--json", "as_json", is_flag=True, help="Print what `mlflow deployments get` gives.")
def status(name: str | None, as_json: bool) -> None:
    """Show what the deployment NAME serves, or what each one on this host does."""
    from ..deploy.local.state import home
    from ..deploy.local.status import describe, describe_all

    found = [describe(name)] if name else describe_all()
    if as_json:
        click.echo(json.dumps(found[0] if name else found, indent=2))
    else:
        blocks = ["\n".join(_lines(deployment)) for deployment in found]
        click.echo("\n\n".join(blocks) or f"There are no deployments in {home()}.")


def _lines(deployment: dict[str, Any]) -> Iterator[str]:
    facts = [deployment["status"], deployment.get("url")]
    if restarts := deployment.get("restarts"):
        facts.append(f"{restarts} restart(s)")
    yield f"{deployment['name']}: {', '.join(filter(None, facts))}"
    if models := deployment.get("models", []):
        rows = [_COLUMNS, *(_row(model, deployment["follow_alias"]) for model in models)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        yield from ("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    for problem in (deployment["error"], *(model["alias_error"] for model in models)):
        if problem:
            yield "  ! " + problem.replace("\n", "\n    ")


def _row(model: dict[str, Any], following: bool) -> tuple[str, ...]:
    requested = model["requested_uri"]
    resolved = "@" in requested and requested != model["model_uri"]
    alias = requested[requested.rfind("@") :] if resolved else None
    task = f"adapter of {model['parent']}" if model["parent"] else model["task"]
    cells = model["name"], task, model["model_uri"], model["model_id"]
    return tuple(cell or "-" for cell in (*cells, alias and alias + " (followed)" * following))


@click.command()
@click.argument("name")
@click.option("-f", "--follow", is_flag=True, help="Go on printing lines as they are written.")
@click.option("-n", "--tail", type=click.IntRange(0), help="Begin with only the last N lines.")
def logs(name: str, follow: bool, tail: int | None) -> None:
    """Print the log of the deployment NAME, even if that was deleted."""
    from ..deploy.local import log_file
    from ..deploy.local.state import Folder

    folder = Folder.named(name)
    if not folder.log.exists():
        folder.read()  # raises if there is no such deployment
    for piece in log_file.read(folder.log, tail, follow=follow):
        click.echo(piece, nl=False)


@click.command()
@click.argument("name")
def stop(name: str) -> None:
    """Stop the deployment NAME, once it has answered the requests in progress.

    It keeps its models, settings and keys, and `stoker deploy --name NAME` starts it again.
    """
    from ..deploy.local import lifecycle

    lifecycle.stop(name)
    click.echo(f"{name} has stopped. To start it again: stoker deploy --name {name}")
