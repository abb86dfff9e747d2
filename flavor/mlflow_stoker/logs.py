"""The log and the progress bars."""

import logging
import os
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any

from tqdm import std
from tqdm.auto import tqdm

# A child of MLflow's logger: it shares that handler, and obeys MLFLOW_LOGGING_LEVEL.
logger = logging.getLogger("mlflow.stoker")
PROGRESS_DELAY = 2  # seconds
SLOW_PHASE = 10  # seconds
VERBATIM = {"stoker_verbatim": True}  # the `extra` of a record of our own text, such as a plan
_START, _END = 600, 300  # characters that are kept of a value that is too long
# The least level that a quiet load lets through. We make our own checks of what these warn of.
_SHOWN_FROM = dict.fromkeys(("mlflow", "alembic", "httpx"), logging.WARNING) | dict.fromkeys(
    ("transformers", "huggingface_hub", "accelerate", "bitsandbytes", "peft", "torch"),
    logging.ERROR,
)


class _Phases:
    """Those that are under way, and the one line that a slow one may take."""

    def __init__(self) -> None:
        self.names, self._line = list[str](), threading.Semaphore()

    def name_innermost(self) -> None:
        if (innermost := self.names[-1:]) and self._line.acquire(blocking=False):
            logger.info("%s ...", *innermost)


_quiet: ContextVar[_Phases | None] = ContextVar("stoker_quiet", default=None)  # `quiet_libraries`


class _IfQuiet:
    """In a warnings filter, it stands for the pattern of modules."""

    pattern = "(?!)"  # for whoever copies the filters to another process, as scikit-learn does

    def match(self, _: str) -> bool:
        return bool(_quiet.get())


def keep_to_one_line(record: logging.LogRecord) -> bool:
    """A filter. Any value in a record may be a user's text, so each is escaped and cut."""
    if hasattr(record, "stoker_verbatim"):
        return True
    if record.args:
        values = record.args if isinstance(record.args, tuple) else (record.args,)
        record.args = tuple(map(_escape, values))
    else:
        record.msg = _escape(record.msg)
    if record.exc_info and (error := record.exc_info[1]):
        parts = (part.strip("\n") for part in traceback.format_exception(error))
        record.exc_text = "\n".join(p if p.startswith('  File "') else _escape(p) for p in parts)
    return True


def _escape(value: Any) -> Any:
    """A harmless value stays as it is, so that `%d` and `%r` still work."""
    text = str(value)
    if len(text) > _START + _END + 100:
        text = f"{text[:_START]} [{len(text) - _START - _END:,} characters cut] {text[-_END:]}"
    elif text.isprintable():
        return value
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


logger.addFilter(keep_to_one_line)


class _Stderr(logging.StreamHandler):
    def emit(self, record: logging.LogRecord) -> None:
        self.stream = sys.stderr
        super().emit(record)


def _configure_as_mlflow_would() -> None:
    """MLflow may never be imported. If it is, it replaces this handler with its own."""
    parent = logging.getLogger("mlflow")
    if parent.handlers or os.getenv("MLFLOW_CONFIGURE_LOGGING", "").lower() in ("false", "0"):
        return
    form = logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s", "%Y/%m/%d %H:%M:%S")
    (handler := _Stderr()).setFormatter(form)
    parent.handlers, parent.propagate = [handler], False
    parent.setLevel(parent.level or (os.getenv("MLFLOW_LOGGING_LEVEL") or "INFO").upper())


if "mlflow" not in sys.modules:
    _configure_as_mlflow_would()


def is_verbose() -> bool:
    return logger.isEnabledFor(logging.DEBUG)


@contextmanager
def verbose() -> Iterator[None]:
    """For a command. Older releases of MLflow reset this logger's level as they are imported."""
    level = logger.level
    logger.setLevel(logging.DEBUG)
    vars(logger)["setLevel"] = lambda _: None
    try:
        yield
    finally:
        vars(logger).pop("setLevel", None)
        logger.setLevel(level)


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Other libraries' advice, warnings and brief bars are held back, unless our log is verbose.
    That holds for this thread alone, and no level or setting of theirs changes."""
    if _quiet.get() or is_verbose():
        yield
        return
    _install_hooks()
    token = _quiet.set(_Phases())
    filters: Any = warnings.filters
    filters.insert(0, ignore := ("ignore", None, Warning, _IfQuiet(), 0))
    try:
        yield
    finally:
        _quiet.reset(token)
        with suppress(ValueError):
            filters.remove(ignore)


@cache
def _install_hooks() -> None:
    """A filter would miss the loggers and handlers of a library that is imported later."""
    make_record, make_bar = logging.getLogRecordFactory(), std.tqdm.__init__

    def record(*arguments: Any, **options: Any) -> logging.LogRecord:
        made = make_record(*arguments, **options)
        foreign = _quiet.get() and made.name and made.name != logger.name
        if foreign and made.levelno < _SHOWN_FROM.get(made.name.partition(".")[0], 0):
            made.levelno = logging.NOTSET - 1  # below every handler's
        return made

    @wraps(make_bar)
    def bar(*arguments: Any, **options: Any) -> None:
        if _quiet.get() and "delay" not in options:
            options |= {"delay": PROGRESS_DELAY, "leave": False}
            options["disable"] = options.get("disable") or not _is_watched()
        make_bar(*arguments, **options)

    logging.setLogRecordFactory(record)
    std.tqdm.__init__ = bar
    # This comes with a model's first answer, and concerns a setting that has no effect.
    logging.getLogger("transformers.tokenization_utils_tokenizers").addFilter(
        lambda record: not str(record.msg).startswith("Ignoring clean_up_tokenization_spaces")
    )


@contextmanager
def phase(what: str, *, shown: bool = False) -> Iterator[None]:
    """Log the start of a slow step, and how long it took. Unless it is `shown`, only a verbose log
    has those, and any other names the first step of a load that takes long."""
    level, start = logging.INFO if shown else logging.DEBUG, time.perf_counter()
    logger.log(level, "%s ...", what)
    with quiet_libraries(), ExitStack() as stack:
        if (phases := _quiet.get()) and not shown:
            phases.names.append(what)
            stack.callback(phases.names.remove, what)
            timer = threading.Timer(SLOW_PHASE, phases.name_innermost)
            timer.daemon = True
            timer.start()
            stack.callback(timer.join)
            stack.callback(timer.cancel)
        yield
    logger.log(level, "%s: done in %.2f s", what, time.perf_counter() - start)


def _is_watched() -> bool:
    """In a notebook or a terminal. Libraries import ipykernel outside notebooks too."""
    ipython = sys.modules.get("IPython")
    return hasattr(ipython and ipython.get_ipython(), "kernel") or sys.stderr.isatty()


def progress(
    total: int | None, description: str, unit: str, *, quiet: bool = False, **options: Any
) -> tqdm:
    """A bar that appears in terminals and notebooks once the work has lasted a while."""
    return tqdm(
        total=total,
        desc=description,
        unit=unit,
        delay=PROGRESS_DELAY,
        disable=quiet or not _is_watched(),
        **options,
    )
