"""Prometheus metrics. With several workers they are summed through PROMETHEUS_MULTIPROC_DIR."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest, multiprocess
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

REGISTRY = CollectorRegistry()
QUERIES = Counter("gmlaas_queries", "Rows answered, retries included.", ["model"], registry=REGISTRY)
ALTERED = Counter(
    "gmlaas_altered_answers", "Rows that a defense altered, retries left out.", ["model"], registry=REGISTRY
)
REFUSALS = Counter("gmlaas_refusals", "Requests refused.", ["reason"], registry=REGISTRY)
SECONDS = Histogram(
    "gmlaas_request_seconds",
    "Time to answer a prediction request.",
    ["model"],
    buckets=[0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10],
    registry=REGISTRY,
)


def record(model: str, rows: int, seconds: float) -> None:
    queries, latency = _series(model)
    queries.inc(rows)
    latency.observe(seconds)


@cache
def _series(model: str) -> tuple[Counter, Histogram]:
    return QUERIES.labels(model), SECONDS.labels(model)


@dataclass(eq=False)
class _Flagged(Collector):
    """Read from the store at each scrape, so every worker and replica reports the same."""

    counts: Mapping[str, int]

    def collect(self) -> Iterator[GaugeMetricFamily]:
        gauge = GaugeMetricFamily("gmlaas_flagged_keys", "Keys flagged and not revoked.", labels=["model"])
        for model, count in self.counts.items():
            gauge.add_metric([model], count)
        yield gauge


def render(flagged: Mapping[str, int]) -> bytes:
    registry = CollectorRegistry()
    if "PROMETHEUS_MULTIPROC_DIR" in os.environ:
        multiprocess.MultiProcessCollector(registry)
    else:
        registry.register(REGISTRY)
    registry.register(_Flagged(flagged))
    return generate_latest(registry)
