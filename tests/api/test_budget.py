import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

import pytest

from mlflow_stoker.budget import run_within_budget
from mlflow_stoker.cancellation import CancelScope, Deadline, current_scope, raise_if_stopped
from mlflow_stoker.errors import ClosedError, DeadlineError

MIB = 2**20


@pytest.fixture
def spent():
    """While a test runs, one piece of work holds the whole budget."""
    began, ended = threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as callers:
        callers.submit(run_within_budget, 5000 * MIB, lambda: (began.set(), ended.wait()))
        assert began.wait(60)
        yield
        ended.set()


def test_large_work_waits_for_the_budget_until_its_deadline(spent):
    ran = []
    with pytest.raises(DeadlineError, match="timeout"):
        Deadline(0.1).run(lambda: run_within_budget(100 * MIB, lambda: ran.append(True)))
    assert not ran


def test_small_work_passes_large(spent):
    assert Deadline(60).run(lambda: run_within_budget(8 * MIB, lambda: "done")) == "done"


def test_work_learns_that_its_client_has_left_and_gives_its_share_back():
    scope, context = CancelScope(), copy_context()
    context.run(current_scope.set, scope)

    def work():
        scope.cancel()
        raise_if_stopped()

    with pytest.raises(ClosedError, match="cancelled"):
        context.run(run_within_budget, 5000 * MIB, work)
    assert Deadline(60).run(lambda: run_within_budget(5000 * MIB, lambda: 1)) == 1


def test_work_inside_work_does_not_wait_for_itself():
    def inner():
        return run_within_budget(5000 * MIB, lambda: 2)

    assert Deadline(60).run(lambda: run_within_budget(5000 * MIB, inner)) == 2


def test_a_forked_child_has_a_budget_of_its_own(spent):
    def work():
        Deadline(60).run(lambda: run_within_budget(100 * MIB, int))

    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join()
    assert child.exitcode == 0
