"""Prometheus metrics."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from ..engine.engine import Observer
from .service import Served, Service

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_GAUGES = {
    "waiting": ("rows_waiting", "Rows in the queue."),
    "running": ("rows_running", "Rows that are being computed."),
    "kv_tokens": ("kv_capacity_tokens", "The size of the KV cache."),
    "kv_tokens_used": ("kv_used_tokens", "The part of the KV cache that running rows hold."),
}
_COUNTERS = {
    "prompt_tokens": "Prompt tokens of the rows that finished.",
    "completion_tokens": "Tokens generated for the rows that finished.",
    "prefix_hit_tokens": "Tokens served from the prefix cache.",
    "draft_tokens": "Draft tokens that were checked, right or wrong.",
    "preemptions": "Rows that gave up their KV cache, to be recomputed.",
    "retries": "Steps that failed and were retried smaller.",
    "failed_rows": "Rows that were refused, failed or ran out of time.",
    "steps": "Engine steps.",
}
_INFO = ("model", "task", "registered_name", "version", "model_id")


@dataclass(frozen=True)
class _Observer:
    """Its methods run on the engines' threads."""

    rows: Histogram
    tokens: Histogram
    first_token: Histogram

    def step(self, rows: int, tokens: int) -> None:
        self.rows.observe(rows)
        self.tokens.observe(tokens)

    def first_output(self, seconds: float) -> None:
        self.first_token.observe(seconds)


class Metrics(Collector):
    """With `several` models, each series that belongs to one has the label `model`."""

    def __init__(self, service: Service, *, several: bool) -> None:
        self._service = service
        self._label = label = ["model"] * several
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(self)
        shared: dict[str, Any] = {"namespace": "stoker", "registry": registry}
        counted = "Requests; 499 is a client that left."
        self._requests = Counter("requests", counted, ["route", "status", *label], **shared)
        self._latency = Histogram(
            "request_seconds", "Whole requests.", ["route", *label], buckets=_SECONDS, **shared
        )
        shared["labelnames"] = label
        first = "From a call to its first output."
        self._observed = [
            Histogram("batch_rows", "Rows in a step.", buckets=[2**n for n in range(11)], **shared),
            Histogram(
                "batch_tokens", "Tokens in a step.", buckets=[4**n for n in range(8)], **shared
            ),
            Histogram("time_to_first_token_seconds", first, buckets=_SECONDS, **shared),
        ]

    def observer(self, model: str) -> Observer:
        return _Observer(*(each.labels(model) if self._label else each for each in self._observed))

    def request(self, route: str, target: Served | None, status: int, seconds: float) -> None:
        model = [target.name if target else ""] * len(self._label)
        self._requests.labels(route, status, *model).inc()
        self._latency.labels(route, *model).observe(seconds)

    def collect(self) -> Iterator[Any]:
        service = self._service
        ready = bool(service.models) and service.fault() is None
        yield GaugeMetricFamily("stoker_ready", "1 while every model can score.", ready)
        if service.models:
            yield self._collect_info()
            yield from self._collect_usage()
            yield from self._collect_memory()

    def _collect_info(self) -> GaugeMetricFamily:
        info = GaugeMetricFamily("stoker_model_info", "1 for each that is served.", labels=_INFO)
        for name, target in self._service.targets.items():
            facts = {"model": name, "task": target.scorer.task.name} | target.identity.known()
            info.add_metric([facts.get(label, "") for label in _INFO], 1)
        return info

    def _collect_usage(self) -> Iterable[Any]:
        label = self._label
        families: dict[str, Any] = {
            key: GaugeMetricFamily(f"stoker_{name}", text, labels=label)
            for key, (name, text) in _GAUGES.items()
        }
        for name, text in _COUNTERS.items():
            families[name] = CounterMetricFamily(f"stoker_{name}", text, labels=label)
        for model in self._service.models:
            usage = model.scorer.replicas.usage()
            for key, family in families.items():
                family.add_metric([model.name] * len(label), usage.get(key, 0))
        return families.values()

    def _collect_memory(self) -> Iterable[GaugeMetricFamily]:
        labels = ["device", *self._label]
        planned = GaugeMetricFamily("stoker_planned_bytes", "The plan's total.", labels=labels)
        reserved = GaugeMetricFamily("stoker_gpu_bytes", "What torch holds.", labels=["device"])
        placed = [
            (m.name, device) for m in self._service.models for device in m.scorer.plan.devices
        ]
        for model, device in placed:
            planned.add_metric([device.name, model][: len(labels)], device.total)
        for name in sorted({device.name for _, device in placed if device.name.startswith("cuda")}):
            reserved.add_metric([name], torch.cuda.memory_reserved(name))
        return planned, reserved
