"""Compiles a grammar in a small process of its own, before it is compiled in ours.

A few kilobytes of schema or regex can overflow llguidance's native stack, or take it gigabytes,
and nothing can stop a thread. The process takes about 10 ms to start.
"""

import signal
import sys
from contextlib import suppress
from functools import lru_cache, partial
from multiprocessing.connection import wait
from subprocess import PIPE

import psutil
from llguidance import LLMatcher, regex_to_lark

from ..budget import run_within_budget
from ..cancellation import raise_if_stopped
from ..errors import EngineError

MAX_SECONDS = 0.5  # of processor time, so a busy host refuses nothing more
MAX_BYTES = 128 * 2**20
_POLL = 0.01
# The stack is smaller than that of any thread of ours. A tokenizer of bytes lacks the tokens that
# a grammar may name by their ids, and such a grammar is compiled without one.
_TRIAL = """
import sys, threading
from importlib.util import module_from_spec, spec_from_file_location
lib = module_from_spec(spec_from_file_location(*sys.argv[1:]))
lib.__spec__.loader.exec_module(lib)
def attempt(grammar):
    matcher = lib.LLMatcher(lib.LLTokenizer("byte"), grammar, log_level=0)
    problem = lib.LLMatcher.validate_grammar(grammar) if matcher.is_error() else ""
    matcher.compute_bitmask()
    sys.stdout.buffer.write(b"." + problem[:2000].encode() + b"\\n" + problem[-2000:].encode())
threading.stack_size(3 * 2**19)
threading.Thread(target=attempt, args=[sys.stdin.buffer.read().decode()]).start()
"""


@lru_cache(maxsize=16)
def problem_with(lark: str) -> str:
    """Why this grammar cannot be enforced, or nothing."""
    return run_within_budget(MAX_BYTES, partial(_try, LLMatcher.grammar_from_lark(lark).encode()))


def _try(grammar: bytes) -> str:
    native = sys.modules[regex_to_lark.__module__]  # the package takes five times as long to import
    command = [sys.executable, "-I", "-S", "-c", _TRIAL, native.__name__, str(native.__file__)]
    with psutil.Popen(command, stdin=PIPE, stdout=PIPE, stderr=PIPE) as trial:
        try:
            with suppress(BrokenPipeError), trial.stdin:  # it reads all before it does anything
                trial.stdin.write(grammar)
            while True:
                if wait([trial.stdout], _POLL):
                    return _verdict(trial.stdout.read(), trial.stderr.read(), trial.wait())
                raise_if_stopped()
                if sum(trial.cpu_times()[:2]) > MAX_SECONDS or trial.memory_info().rss > MAX_BYTES:
                    return (
                        f"compiling it passed the limit of {MAX_SECONDS} s or "
                        f"{MAX_BYTES >> 20} MiB. Use smaller counts, and fewer optional parts."
                    )
        finally:
            with suppress(psutil.NoSuchProcess):
                trial.kill()


def _verdict(output: bytes, errors: bytes, status: int) -> str:
    if status in (-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGABRT):
        return "its parts or `$ref`s are nested past the limit of about 150 in one chain."
    if not output:
        raise EngineError(f"A grammar could not be tried (status {status}): {errors[-300:]!r}")
    lines = output[1:].decode(errors="replace").splitlines()
    reason = next((line for line in lines if line.startswith("error: ")), lines[0])
    return reason.removeprefix("error: ")[:300]
