"""The `stoker` command. Each subcommand imports torch and MLflow only when it runs."""

import os
import traceback
from typing import Any

import click

from ..errors import StokerError, describe, diagnose_companions
from ..version import __version__
from .deploy import container, deploy, logs, rollback, status, stop
from .doctor import doctor
from .evaluate import evaluate
from .models import log, plan, register
from .options import verbose_option
from .score import score
from .serve import serve

_INTERRUPTED = 130


class _Failure(click.ClickException):
    exit_code = 2  # 1 is kept for answers such as "it does not fit"


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            with diagnose_companions():
                return super().invoke(ctx)
        except StokerError as error:
            raise _Failure(str(error)) from error
        except KeyboardInterrupt:
            raise SystemExit(_INTERRUPTED) from None
        except (click.ClickException, click.Abort, click.exceptions.Exit, SystemExit):
            raise
        except BaseException as error:  # a panic in a library written in Rust is no Exception
            if type(error).__module__.startswith("mlflow."):
                raise _Failure(f"MLflow: {error}") from error
            if os.environ.get("MLFLOW_LOGGING_LEVEL", "").upper() == "DEBUG":
                traceback.print_exc()
            raise _Failure(
                f"Unexpected {describe(error)}\nSet MLFLOW_LOGGING_LEVEL=DEBUG to see where."
            ) from error


_ALL = [container, deploy, doctor, evaluate, log, logs, plan, register]
_ALL += [rollback, score, serve, status, stop]


@click.group(cls=_Commands, commands=[*map(verbose_option, _ALL)])
@verbose_option
@click.version_option(__version__, prog_name="stoker")
def main() -> None:
    """Log, plan, serve and deploy Hugging Face models with MLflow."""
