"""Ranks that cost a fork, and that say what they hold."""

import json
import os
import signal
from contextlib import suppress

from mlflow_stoker.loader.tensor_parallel import group
from mlflow_stoker.model_info.moe import held_experts
from tests.support.processes import Forked


class ForkedRank(Forked):
    def kill(self):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                self.send_signal(signal.SIGKILL)


class ForkedRanks:
    """Stands in for `spawn`. `prepare` runs in each rank first."""

    def __init__(self, monkeypatch, folder):
        self.processes, self.prepare, self._folder = [], None, folder
        monkeypatch.setattr(group, "spawn", self)

    def __call__(self, orders, pulse):
        self.processes.append(ForkedRank(_work, orders, pulse, self._folder, self.prepare))
        return self.processes[-1]

    def holdings(self, count):
        """The bytes of weights, and of cache for each token, in the latest ranks."""
        latest = self.processes[-count:]
        return [json.loads((self._folder / str(rank.pid)).read_text()) for rank in latest]


def _work(orders, pulse, folder, prepare):
    from mlflow_stoker.loader.tensor_parallel import worker

    pack, start, held = worker.pack_weights, worker.start_rank, {}

    def weighed(load):
        model = load.model
        experts = (s for each in held_experts(model).values() for s in each.sources.values())
        parts = (part for sources in experts for source in sources for part in source)
        storages = (tensor.untyped_storage() for tensor in (*model.parameters(), *parts))
        held["weights"] = sum({each.data_ptr(): each.nbytes() for each in storages}.values())
        pack(load)

    def measured(engine_config, peers):
        started = start(engine_config, peers)
        if isinstance(started, worker.Finding):
            return started
        layers = started.runner.cache.layers
        held["cache"] = sum(layer.keys[0].nbytes + layer.values[0].nbytes for layer in layers)
        (folder / str(os.getpid())).write_text(json.dumps(held))
        if prepare:
            prepare(started.runner, peers)
        return started

    worker.pack_weights, worker.start_rank = weighed, measured
    worker.work(orders, pulse)
