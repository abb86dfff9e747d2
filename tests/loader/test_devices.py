"""GPUs that are full, sliced or lost. torch's answers about them are made up."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from mlflow_stoker import ClosedError, EngineError
from mlflow_stoker.devices.host import inspect_host
from mlflow_stoker.devices.memory import memory_errors
from mlflow_stoker.engine.replicas import Stream
from mlflow_stoker.loader import cache_passes, decoder_passes
from mlflow_stoker.model_info.checkpoint import Checkpoint, Head
from mlflow_stoker.model_info.engine_config import create_engine_config
from mlflow_stoker.settings import Settings
from tests.support import faults, forked_deployments, planning
from tests.support.deployments import BODY
from tests.support.engine import answers, running, usage_of
from tests.support.planning import GIB
from tests.support.processes import Forked, stoker_command
from tests.support.servers import Server, server, stock_worker, wait_until

LOST = f"The CUDA context on cuda:1 is lost .RuntimeError: {faults.ILLEGAL}."
FATAL = {"inputs": {"prompt": faults.LOSES}}


@pytest.fixture
def asked(monkeypatch):
    """The cards that are asked for their memory, of two. Another process has filled the first."""
    indices = []

    def memory(index):
        indices.append(index)
        if index == 0:
            raise RuntimeError("CUDA error: out of memory")
        return 20 * GIB, 24 * GIB

    cards = {
        "is_available": lambda: True,
        "device_count": lambda: 2,
        "mem_get_info": memory,
        "memory_reserved": lambda _: 0,
        "memory_allocated": lambda _: 0,
        "get_device_capability": lambda _: (8, 6),
        "get_device_properties": lambda _: SimpleNamespace(total_memory=24 * GIB),
    }
    for name, answer in cards.items():
        monkeypatch.setattr(torch.cuda, name, answer)
    return indices


@pytest.mark.parametrize(
    ("settings", "cards", "device"),
    [
        ({"device_map": "cuda:1"}, [1], "cuda:1"),
        ({"device_map": {"": 1}}, [1], "cuda:1"),
        ({"max_memory": {1: "9GiB"}}, [1], "cuda:1"),
        ({"backend": "cpu"}, [], "cpu"),
        ({"device_map": "cpu"}, [], "cpu"),
        ({"max_memory": {"cpu": "9GiB"}}, [0, 1], "cuda:1"),
        ({"device_map": "sequential"}, [0, 1], "cuda:1"),
        ({}, [0, 1], "cuda:1"),
    ],
    ids=str,
)
def test_a_full_card_stops_no_load_that_can_do_without_it(tiny, asked, settings, cards, device):
    plan = create_engine_config(Checkpoint(tiny()), Head.GENERATE, Settings.of(settings)).plan
    assert (plan.fits, {*plan.device_map.values()}, asked) == (True, {device}, cards)


def test_a_full_card_that_is_named_does_not_fit(tiny, asked, logs):
    settings = Settings.of({"device_map": "cuda:0"})
    plan = create_engine_config(Checkpoint(tiny()), Head.GENERATE, settings).plan
    assert not plan.fits and plan.suggestions[0].settings == {"device_map": "auto"}
    assert "cuda:0 counts as full (RuntimeError: CUDA error: out of memory)" in logs[0]


def test_each_card_that_one_of_several_models_names_is_asked(asked):
    inspect_host(*(Settings.of({"device_map": name}) for name in ("cpu", "cuda:1", "cuda:0")))
    assert asked == [0, 1]


@pytest.mark.parametrize(
    ("words", "raised"),
    [
        ('NVML_SUCCESS == r INTERNAL ASSERT FAILED at "CUDACachingAllocator.cpp":1', MemoryError),
        ("CUDA driver error: CUDA_ERROR_OUT_OF_MEMORY", MemoryError),
        ("CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", MemoryError),
        ('NVML_SUCCESS == r INTERNAL ASSERT FAILED at "PeerToPeerAccess.cpp":1', RuntimeError),
    ],
)
def test_a_lack_of_memory_is_known_in_other_words(words, raised):
    with pytest.raises(raised), memory_errors():
        raise RuntimeError(words)


def test_ranks_on_gpus_leave_room_for_nccl(tiny):
    def overhead(ranks):
        settings, host = Settings.of({"tensor_parallel": ranks}), planning.host(15, 15)
        config = create_engine_config(Checkpoint(tiny()), Head.GENERATE, settings, host)
        return config.plan.devices[0].overhead

    assert overhead(2) - overhead(1) == GIB // 2


@pytest.mark.parametrize(
    ("kind", "task", "column"),
    [
        ("llama", "text-generation", "prompt"),
        ("bloom", "text-generation", "prompt"),
        ("bert", "feature-extraction", "text"),
    ],
)
def test_a_lost_context_stops_the_model_and_a_rows_failure_does_not(
    tiny, monkeypatch, kind, task, column
):
    faults.inject(monkeypatch.setattr)
    params = {"max_tokens": 2} if column == "prompt" else {}
    with running(tiny(kind), task) as scorer:
        faults.use_a_gpu(Mock(side_effect=[RuntimeError("once"), *[None] * 9]), monkeypatch.setattr)
        good, bad = answers(scorer, [{column: "a"}, {column: faults.RAISES}], **params)
        assert isinstance(good, dict) and isinstance(bad, EngineError)
        assert scorer.replicas.problem(60) is None
        retries = usage_of(scorer)["retries"]
        for text in (faults.LOSES, "a"):
            with pytest.raises(ClosedError, match=LOST):
                answers(scorer, [{column: "b"}, {column: text}], **params)
        assert "is lost" in scorer.replicas.problem(60) and usage_of(scorer)["retries"] == retries


def test_a_call_that_runs_beside_the_fatal_one_is_told(tiny, monkeypatch):
    faults.inject(monkeypatch.setattr)
    with running(tiny(), max_context=512) as scorer:
        params = scorer.params({"max_tokens": 400, "ignore_eos": True})
        with Stream(scorer.replicas, None) as other:
            other.submit(scorer.task.start({"prompt": "a"}, params).jobs * 300)
            with pytest.raises(ClosedError):
                answers(scorer, [{"prompt": faults.LOSES}])
            while not hasattr(event := other.next_event(), "error"):
                pass
            assert "is lost" in str(event.error)


@pytest.mark.parametrize(
    ("module", "name"), [(decoder_passes, "probe_logits"), (cache_passes, "TokenScheduler")]
)
def test_a_context_that_is_lost_at_load_is_no_finding(tiny, monkeypatch, module, name):
    monkeypatch.setattr(module, name, lambda *_: faults.lose_the_gpu(monkeypatch.setattr))
    with pytest.raises(ClosedError, match=LOST), running(tiny()):
        pass


@pytest.mark.parametrize("command", [(stock_worker,), (stoker_command, "serve")])
def test_either_servers_probes_fail(saved, tiny, command):
    with server(faults.watched(command[0]), *command[1:], saved(tiny())) as served:
        assert served.call("/invocations", BODY)[0] == served.status("/health") == 200
        for request in (("/invocations", FATAL), ("/invocations", BODY), ("/health",), ("/ping",)):
            status, body = served.call(*request)
            assert status == 503 and "is lost" in body["message"], request


def test_a_deployments_worker_is_replaced(saved, tiny, deployer, monkeypatch):
    def faulty(function, *arguments, **options):
        return Forked(faults.watched(function), *arguments, **options)

    monkeypatch.setattr(forked_deployments, "Forked", faulty)
    served = Server(deployer.create_deployment("lost", saved(tiny()))["url"], None, None)
    before = served.call("/invocations", BODY)
    status, body = served.call("/invocations", FATAL)
    assert status == 503 and "is lost" in body["message"]
    wait_until(lambda: deployer.get_deployment("lost")["restarts"] == 1)
    assert served.call("/invocations", BODY) == before
