"""Ranks start by themselves, keep to loopback, fail aloud, and end with their parent."""

import os
import signal
import time
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path

import psutil
import pytest
import torch

import mlflow_stoker as stoker
from mlflow_stoker import ClosedError, EngineError
from mlflow_stoker.backends.cpu.backend import CpuBackend
from mlflow_stoker.engine.request import Sampling
from mlflow_stoker.loader.tensor_parallel import group, worker
from mlflow_stoker.packaging import entry
from tests.support.engine import Reference, generated, greedy, random_prompts, running, usage_of
from tests.support.faults import lose_the_gpu
from tests.support.ranks import ForkedRanks
from tests.support.servers import server, stock_worker, stoker_serve, wait_until

PROMPTS = random_prompts([3, 9, 5])
PARAMS = {"max_tokens": 8, "ignore_eos": True, "temperature": 0.9, "seed": 3}
BODY = {"inputs": [{"prompt": "Hello"}, {"prompt": "Hello there"}], "params": PARAMS}
AS_ON_GPUS = {"max_batch_tokens": 8, "max_draft_tokens": 0}  # with prompts in several chunks


@pytest.fixture
def ranks(monkeypatch, tmp_path):
    return ForkedRanks(monkeypatch, tmp_path)


def in_the_third_step(fault, faulty, runner, peers):
    """Between two layers, and so between two collectives."""
    steps = []

    def hook(*_):
        steps.append(None)
        if len(steps) == 3 and peers.rank in faulty:
            fault()

    runner.model.model.layers[0].mlp.down_proj._sum.register_forward_hook(hook)


def signalled(number):
    os.kill(os.getpid(), number)


def out_of_memory():
    raise RuntimeError("CUDA out of memory")


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (partial(signalled, signal.SIGKILL), "was killed"),
        (partial(signalled, signal.SIGSTOP), "has hung, with no sign of life"),
        (partial(time.sleep, 600), "has hung, with no progress"),
        (out_of_memory, "failed in the middle of a step .*out of memory"),
    ],
    ids=["killed", "stopped", "stuck", "failed"],
)
def test_a_lost_rank_fails_the_waiting_rows_before_their_timeout(
    tiny, ranks, monkeypatch, fault, words
):
    ranks.prepare = partial(in_the_third_step, fault, [1])
    if "progress" in words:
        monkeypatch.setattr(group, "_STUCK", 3)
    with running(tiny(), tensor_parallel=2, timeout=12) as scorer:
        with pytest.raises(ClosedError, match=f"Rank 1 of 2, on cpu, {words}"):
            list(scorer.score([{"prompt": "a"}, {"prompt": "b"}], scorer.params(PARAMS)))
        assert "Rank 1 of 2" in scorer.replicas.problem(600)
        with pytest.raises(ClosedError, match="Rank 1 of 2"):
            greedy(scorer, PROMPTS, 1)
        wait_until(lambda: not any(psutil.pid_exists(rank.pid) for rank in ranks.processes))


def test_a_step_that_fails_on_every_rank_is_retried(tiny, ranks):
    ranks.prepare = partial(in_the_third_step, out_of_memory, [0, 1])
    with running(tiny(), tensor_parallel=2) as scorer:
        Reference(tiny()).check(PROMPTS, greedy(scorer, PROMPTS, 8))
        assert usage_of(scorer)["retries"] == 1


def test_a_context_that_is_lost_on_every_rank_is_not_retried(tiny, ranks):
    ranks.prepare = partial(in_the_third_step, lose_the_gpu, [0, 1])
    with running(tiny(), tensor_parallel=2) as scorer:
        with pytest.raises(ClosedError, match=r"Rank . of 2.*CUDA context on cuda:1 is lost"):
            greedy(scorer, PROMPTS, 8)
        assert "is lost" in scorer.replicas.problem(600) and not usage_of(scorer)["retries"]
        wait_until(lambda: not any(psutil.pid_exists(rank.pid) for rank in ranks.processes))


def overlap_as_on_gpus():
    CpuBackend.passes = (*CpuBackend.passes, "overlap_steps")


@pytest.mark.parametrize("faulty", [[], [0, 1]], ids=["sound", "a step fails"])
def test_steps_that_overlap_change_no_token(tiny, ranks, monkeypatch, faulty):
    """A penalty reads the token that the step before has yet to yield."""
    ranks.first = overlap_as_on_gpus
    ranks.prepare = partial(in_the_third_step, out_of_memory, faulty)
    start, awaited = group.RankGroup.start, []
    monkeypatch.setattr(
        group.RankGroup, "start", lambda own, step: awaited.append(step.awaits) or start(own, step)
    )
    sampling, answers = Sampling(temperature=0.9, seed=7, repetition_penalty=1.5), []
    for size in (1, 2):
        with running(tiny(), tensor_parallel=size, **AS_ON_GPUS) as scorer:
            answers.append([[t.id for t in row] for row in generated(scorer, PROMPTS, 8, sampling)])
            retries = usage_of(scorer)["retries"]
    assert answers[0] == answers[1] and sum(awaited) >= 7 and retries == bool(faulty)


def refuse():
    raise RuntimeError("a kernel refuses")


def test_the_step_behind_one_that_fails_is_not_taken_for_a_hang(tiny, ranks, monkeypatch):
    """The engine drops it, and with no other row nothing would ever read its replies."""
    ranks.first, ranks.prepare = overlap_as_on_gpus, partial(in_the_third_step, refuse, [0, 1])
    with running(tiny(), tensor_parallel=2, **AS_ON_GPUS) as scorer:
        with pytest.raises(EngineError, match="a kernel refuses"):
            greedy(scorer, random_prompts([40]), 2)
        with monkeypatch.context() as patch:
            patch.setattr(group, "_STUCK", group.PULSE)
            time.sleep(8 * group.PULSE)
        Reference(tiny()).check(PROMPTS[:1], greedy(scorer, PROMPTS[:1], 2))


def hang_in(name, after):
    """One of torch's collectives never ends, once it has been called so many times."""
    stock, calls = getattr(torch.distributed, name), count()
    hanging = lambda *a, **k: stock(*a, **k) if next(calls) < after else time.sleep(600)  # noqa: E731
    setattr(torch.distributed, name, hanging)


@pytest.mark.parametrize(("name", "after"), [("init_process_group", 0), ("all_gather", 1)])
def test_a_collective_that_hangs_while_ranks_load_ends_the_load_with_advice(
    tiny, ranks, monkeypatch, name, after
):
    ranks.first, begin = partial(hang_in, name, after), group.RankGroup.begin

    def as_if_on_gpus(self, config):
        begin(self, config)
        self._devices = ["cuda:0", "cuda:1"]

    monkeypatch.setattr(group, "_STUCK", 2)
    monkeypatch.setattr(group.RankGroup, "begin", as_if_on_gpus)
    words = "an exchange that every rank has entered.*NCCL_P2P_DISABLE=1"
    with pytest.raises(ClosedError, match=words), running(tiny(), tensor_parallel=2):
        pass
    assert all(rank.poll() is not None for rank in ranks.processes)


def read_slowly_as_the_second():
    shard = worker.shard_weights

    def slowly(load, groups, peers):
        time.sleep(4 * peers.rank)
        return shard(load, groups, peers)

    worker.shard_weights = slowly


def test_a_rank_that_reads_slowly_is_waited_for(tiny, ranks, monkeypatch):
    ranks.first = read_slowly_as_the_second
    monkeypatch.setattr(group, "_STUCK", 2)
    with running(tiny(), tensor_parallel=2) as scorer:
        Reference(tiny()).check(PROMPTS, greedy(scorer, PROMPTS, 2))


def test_a_rank_that_dies_while_it_loads_fails_the_load(tiny, ranks):
    ranks.prepare = die_as_the_second
    with (
        pytest.raises(ClosedError, match="Rank 1 of 2, on cpu, ended with status 3"),
        running(tiny(), tensor_parallel=2),
    ):
        pass
    assert all(rank.poll() is not None for rank in ranks.processes)


def die_as_the_second(_, peers):
    if peers.rank:
        os._exit(3)


@pytest.fixture(scope="module")
def uri(saved, tiny):
    return saved(tiny(), tensor_parallel=2)


@pytest.fixture(scope="module")
def expected(uri):
    with stoker.load_model(uri, tensor_parallel=1) as model:
        return model.predict(BODY["inputs"], PARAMS).text.tolist()


def ranks_of(served, expected):
    status, body = served.call("/invocations", BODY)
    assert (status, [row["text"] for row in body["predictions"]]) == (200, expected)
    children = psutil.Process(served.process.pid).children()
    found = [child for child in children if "loader.tensor_parallel" in " ".join(child.cmdline())]
    assert len(found) == 2
    for rank in found:
        assert {connection.laddr.ip for connection in rank.net_connections()} == {"127.0.0.1"}
    return found


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def with_the_carried_code(*arguments):
    entry.FORMAT_VERSION = 0  # so that the model passes over the installed package
    stock_worker(*arguments)


def test_the_stock_servers_ranks_run_the_carried_code_and_die_with_it(uri, expected):
    (carried,) = Path(uri, "code").iterdir()
    with server(with_the_carried_code, uri) as served:
        found = ranks_of(served, expected)
        assert f"{carried.stem}.loader.tensor_parallel" in found[0].cmdline()
        assert not any("/pandas/" in each.path for each in found[0].memory_maps())
        found[0].suspend()
        served.process.send_signal(signal.SIGKILL)
        wait_until(lambda: all(map(has_ended, found)), 30)


def test_the_servers_health_says_that_an_idle_rank_was_killed(uri, expected):
    with stoker_serve(uri) as served:
        first, second = ranks_of(served, expected)
        first.kill()
        wait_until(lambda: served.status("/health") == 503, 30)
        assert "was killed" in str(served.call("/health")[1])
        assert served.call("/invocations", BODY)[0] == 503
        wait_until(lambda: has_ended(second), 30)
