"""The `stoker` command. Each subcommand imports torch and MLflow only when it runs."""

from typing import Any

import click

from .. import __version__
from ..errors import StokerError
from .deploy import deploy, rollback
from .doctor import doctor
from .log import log
from .plan import plan
from .register import register
from .score import score
from .serve import serve


class _Failure(click.ClickException):
    exit_code = 2  # 1 is kept for answers such as "it does not fit"


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except StokerError as error:
            raise _Failure(str(error)) from error
        except Exception as error:
            if type(error).__module__.startswith("mlflow."):
                raise _Failure(f"MLflow: {error}") from error
            raise


@click.group(cls=_Commands, commands=[deploy, doctor, log, plan, register, rollback, score, serve])
@click.version_option(__version__, prog_name="stoker")
def main() -> None:
    """Log, plan, serve and deploy Hugging Face models with MLflow."""
