"""Every error that this package raises on purpose, each with its HTTP status."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class StokerError(Exception):
    """The base of all our errors. The message names the cause and, if there is one, the remedy."""

    status = 500
    code: str | None = None  # OpenAI's name for it, where clients act on one


class SettingsError(StokerError, ValueError):
    """A setting or argument is unknown, malformed, or cannot be obeyed on this host."""

    status = 400


class InputError(StokerError, ValueError):
    """A row, request or param cannot be scored as it stands."""

    status = 400


class TooLongError(InputError):
    """The input does not fit in the model's context."""

    code = "context_length_exceeded"


class CutShortError(InputError):
    """A reply reached its limit before it had the form that was asked for."""


class CheckpointError(StokerError):
    """A source or a logged model is absent, damaged or unsupported."""


class DoesNotFitError(StokerError):
    """The model, or a single request, needs more memory than there is."""

    status = 507


class OverloadedError(StokerError):
    """`max_queue` calls are already waiting."""

    status = 429


class DeadlineError(StokerError, TimeoutError):
    """A call ran past `timeout`, and its work was stopped."""

    status = 504


class ClosedError(StokerError):
    """The model is closed, or belongs to another process."""

    status = 503


class EngineError(StokerError):
    """The model failed while it computed a request."""


class DeploymentError(StokerError):
    """A deployment is absent, or could not be changed as asked."""


class CompanionError(StokerError, ImportError):
    """A package that is compiled against torch, and that transformers imports, cannot load."""


@contextmanager
def diagnose_companions() -> Iterator[None]:
    """An upgrade of torch leaves the old torchvision, and transformers blames a name of its own."""
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        while cause is not None:
            for frame, _ in traceback.walk_tb(cause.__traceback__):
                if (name := frame.f_globals.get("__name__")) in ("torchvision", "torchaudio"):
                    raise CompanionError(
                        f"{name} cannot be imported ({describe(cause)}), and transformers imports "
                        "it wherever it is installed. It must be built for the installed torch: "
                        f"run `pip install --upgrade torch {name}`, or `pip uninstall {name}`.",
                        name=name,
                    ) from error
            cause = cause.__cause__
        raise


def error_body(error: StokerError) -> dict[str, Any]:
    """An error in OpenAI's shape."""
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    return {"error": {"message": str(error), "type": kind, "param": None, "code": error.code}}


def describe(error: BaseException) -> str:
    """One line about another library's exception, for use inside one of our messages."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__
