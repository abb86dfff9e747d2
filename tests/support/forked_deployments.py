"""A deployment's processes as forks that have done their imports, for tests of something else."""

import atexit
import gc
import logging
import os
import runpy
import signal
import subprocess
import sys
import traceback
from fcntl import F_DUPFD, fcntl
from functools import partial
from itertools import pairwise
from multiprocessing.reduction import DupFd

from tests.support.processes import Forked

_run, _Popen = subprocess.run, subprocess.Popen


def fork_supervisors(monkeypatch):
    """From here on a supervisor is a fork, as is each process that it starts."""
    path = os.environ["PYTHONPATH"]

    def run(command, **options):
        # With another path it is another release of the package, which has to be imported.
        if not _module_call(command) or os.environ["PYTHONPATH"] != path:
            return _run(command, **options)
        descriptors = list(map(_Descriptor, options["pass_fds"]))
        job = (_supervise, command, options["cwd"], options["pass_fds"], descriptors)
        status = Forked(*job, log=options["stdout"].name, env=options["env"]).wait()
        return subprocess.CompletedProcess(command, status)

    monkeypatch.setattr(subprocess, "run", run)


def run_with_forks(function, *arguments):
    """The same for a `Forked` process that deploys, which its supervisor is then a fork of."""
    subprocess.Popen = _fork
    function(*arguments)


def _module_call(command):
    """The module and its arguments, if the command is `python -m` with one of a deployment's."""
    if isinstance(command, list) and command[0] == sys.executable and "-m" in command:
        call = command[command.index("-m") + 1 :]
        if call[0].startswith("mlflow_stoker.deploy."):
            return call
    return None


class _Descriptor:
    """An open file that a fork is sent. It arrives under another number."""

    def __init__(self, number):
        self._number = number

    def __reduce__(self):
        return _receive, (DupFd(self._number),)


def _receive(sent):
    number = sent.detach()
    spare = fcntl(number, F_DUPFD, 512)  # clear of the numbers that the command names
    os.close(number)
    return spare


def _supervise(command, folder, numbers, received):
    os.chdir(folder)
    for number, descriptor in zip(numbers, received, strict=True):
        os.dup2(descriptor, number)
    run_with_forks(_become, command, numbers)


def _fork(command, **options):
    if _module_call(command):
        options["preexec_fn"] = partial(_become, command, options["pass_fds"], options.get("env"))
    return _Popen(command, **options)


def _become(command, inherited, env=None):
    """Does what `exec` would, but keeps the imports. It never returns."""
    # What is left of the parent must not be collected, or it would close files of ours.
    gc.freeze()
    gc.enable()
    edges = [2, *sorted(inherited), os.sysconf("SC_OPEN_MAX")]
    for below, above in pairwise(edges):
        os.closerange(below + 1, above)
    if env is not None:
        os.environ.clear()
        os.environ.update(env)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    logging.root.handlers.clear()
    logging.root.setLevel(logging.WARNING)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    sys.argv = _module_call(command)
    sys.modules.pop(sys.argv[0], None)
    status = 0
    try:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    except SystemExit as ending:
        status = ending.code or 0
    except BaseException:
        traceback.print_exc()
        status = 1
    atexit._run_exitfuncs()
    os._exit(status)
