"""Prometheus metrics."""

from collections.abc import Iterator
from typing import Any

import torch
from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from .service import Service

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
    "draft_tokens": "Guessed tokens that were checked, right or wrong.",
    "preemptions": "Rows that gave up their KV cache, to be recomputed.",
    "retries": "Steps that failed and were retried smaller.",
    "failed_rows": "Rows that were refused, failed or ran out of time.",
    "steps": "Engine steps.",
}


class Metrics(Collector):
    """Also the engines' observer, whose methods run on their threads."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(self)
        shared: dict[str, Any] = {"namespace": "stoker", "registry": registry}
        self._requests = Counter(
            "requests", "Requests; 499 is a client that left.", ["route", "status"], **shared
        )
        self._latency = Histogram(
            "request_seconds", "Whole requests.", ["route"], buckets=_SECONDS, **shared
        )
        self._first_token = Histogram(
            "time_to_first_token_seconds",
            "From a call to its first output.",
            buckets=_SECONDS,
            **shared,
        )
        self._rows = Histogram(
            "batch_rows", "Rows in a step.", buckets=[2**n for n in range(11)], **shared
        )
        self._tokens = Histogram(
            "batch_tokens", "Tokens in a step.", buckets=[4**n for n in range(8)], **shared
        )

    def request(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status).inc()
        self._latency.labels(route).observe(seconds)

    def step(self, rows: int, tokens: int) -> None:
        self._rows.observe(rows)
        self._tokens.observe(tokens)

    def first_output(self, seconds: float) -> None:
        self._first_token.observe(seconds)

    def collect(self) -> Iterator[Any]:
        service = self._service
        ready = service.loaded and service.fault() is None
        yield GaugeMetricFamily("stoker_ready", "1 while the model can score.", ready)
        if not service.loaded:
            return
        usage = service.scorer.replicas.usage()
        for key, (name, text) in _GAUGES.items():
            yield GaugeMetricFamily(f"stoker_{name}", text, usage.get(key, 0))
        for name, text in _COUNTERS.items():
            yield CounterMetricFamily(f"stoker_{name}", text, usage.get(name, 0))
        planned = GaugeMetricFamily("stoker_planned_bytes", "The plan's total.", labels=["device"])
        reserved = GaugeMetricFamily("stoker_gpu_bytes", "What torch holds.", labels=["device"])
        for device in service.scorer.plan.devices:
            planned.add_metric([device.name], device.total)
            if device.name.startswith("cuda"):
                reserved.add_metric([device.name], torch.cuda.memory_reserved(device.name))
        yield from (planned, reserved)
